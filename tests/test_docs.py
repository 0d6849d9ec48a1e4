"""Runs each Python example of the docs, offline, in a process and a folder of its own."""

import json
import re
import subprocess
import sys
import textwrap

import pytest

from tests.support.servers import ROOT, clean_environment

EXAMPLES = {
    f"{page.name}:{text.count(chr(10), 0, found.start()) + 1}": textwrap.dedent(found[1])
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for text in [page.read_text()]
    for found in re.finditer(r"^ *```python\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)
}
# As `python -m asyncio` does, this allows `await` outside a function.
RUNNER = """
import ast, asyncio, sys
code = compile(sys.stdin.read(), "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if waiting := eval(code, globals()):
    asyncio.run(waiting)
"""


def run_example(code, folder, llm, node):
    model = {"id": "test", "provider": "test", "api": "anthropic-messages", "api-key-env": "none"}
    (folder / "delphi.yaml").write_text(json.dumps({"pi": {"models": [{**model, "base-url": llm.url}]}}))
    code = re.sub(r"http://(127\.0\.0\.1|localhost):8080", node.url, code)
    argv = [sys.executable, "-c", RUNNER]
    return subprocess.run(
        argv, input=code, cwd=folder, env=clean_environment(), text=True, capture_output=True
    )


@pytest.mark.parametrize("place", EXAMPLES)
def test_example(place, tmp_path, llm, node):
    done = run_example(EXAMPLES[place], tmp_path, llm, node)
    assert (done.returncode, done.stderr) == (0, "")


def test_examples_are_found_and_a_wrong_one_fails(tmp_path, llm, node):
    assert sum(place.startswith("python.md") for place in EXAMPLES) > 3
    assert "KeyError" in run_example("await asyncio.sleep(0)\nraise KeyError", tmp_path, llm, node).stderr
