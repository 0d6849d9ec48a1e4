"""Checks the docs' links, and runs each Python example offline, in a process and a folder of its own."""

import json
import re
import subprocess
import sys
import textwrap

import pytest

from tests.support.servers import ROOT, clean_environment

PAGES = sorted(
    page for pattern in ("*.md", "docs/*.md", "samples/**/README.md") for page in ROOT.glob(pattern)
)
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


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# One, `two`\n```\n# code\n```\n[a](a.md#one-two) [b](#code) [c](b.md) [d](https://a.example)"
    )
    assert broken_links(page) == ["#code", "b.md"]
