import pytest

from delphi_agent.catalog.skills import load_skill
from tests.support.toolbench import put

CLEAN = """---
name: pdf
description: Reads PDFs 文档
license: MIT
allowed-tools: Bash(git:*) Read
metadata:
  version: 1.10
entrypoint: run.sh
timeout_ms: 5000
args_schema:
  type: object
  properties:
    pages: {type: integer, minimum: 1}
---

# PDF

Above

---
Below
"""


def load(tmp_path, content):
    put(tmp_path / "folder/run.sh", "#!/bin/sh\n")
    put(tmp_path / "folder/notes.txt", "notes")
    put(tmp_path / "outside.sh", "#!/bin/sh\n")
    return load_skill(put(tmp_path / "folder/SKILL.md", content))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(": ", ":\xa0").replace("  ", "\xa0\xa0"),
        "\n \n" + CLEAN.replace("---\n", "---  \n", 2),
        CLEAN.replace("name:", "Name:")
        .replace("timeout_ms", "timeout-ms")
        .replace("args_schema", "argsSchema"),
        CLEAN.replace("license:", "when: one: two\nargument-hint: [a] [b]\nlicense:"),
    ],
)
def test_a_skill_loads_however_it_was_saved(tmp_path, content):
    assert load(tmp_path, content).model_dump() == {
        "name": "pdf",
        "description": "Reads PDFs 文档",
        "content": "# PDF\n\nAbove\n\n---\nBelow",
        "entrypoint": "run.sh",
        "argsSchema": {"type": "object", "properties": {"pages": {"type": "integer", "minimum": 1}}},
        "timeoutMs": 5000,
        "license": "MIT",
        "compatibility": None,
        "metadata": {"version": "1.10"},
        "allowedTools": "Bash(git:*) Read",
        "disableModelInvocation": False,
    }


@pytest.mark.parametrize(
    ("content", "description"),
    [
        ("\n# Plain\nNo frontmatter", "Plain"),
        ("---\n---\nEmpty frontmatter", "Empty frontmatter"),
        ("---\ndescription:\nentrypoint: null\n---\nBlank", "Blank"),
        ("---\ndescription: no\nunknown: [1]\n---", "no"),
        ('---\ndescription: Use when: "x"\n  or when: y\n---', 'Use when: "x" or when: y'),
        ("---\ndescription: `code` first\n---", "`code` first"),
        ("---\ndescription: >\n  Folded: one\n  two\nname: ../up\n---", "Folded: one two"),
        ("---\nname: Two Words\nentrypoint: run.sh\n---", "Runs the folder skill."),
    ],
)
def test_what_is_missing_is_filled_in(tmp_path, content, description):
    skill = load(tmp_path, content)
    assert (skill.name, skill.description, skill.timeout_ms) == ("folder", description, 30_000)


@pytest.mark.parametrize(
    ("frontmatter", "cause"),
    [
        ("name: x\ndescription: [open", "not valid YAML at line 3"),
        ("- a list", "key: value"),
        ("description: {a: b}", "description must be text"),
        ("description: a\x01", "control character"),
        ("timeout_ms: 5s", "timeout_ms must be"),
        ("timeout_ms: 0", "timeout_ms must be"),
        ("args_schema: '{oops'", "args_schema is not a usable"),
        ("args_schema: {properties: {a: {type: text}}}", "args_schema is not a usable"),
        ("args_schema: &a {not: *a}", "args_schema is not a usable|not valid YAML"),
        ("args_schema: {a: !!python/name:os.getpid ''}", "args_schema is not a usable"),
        ("args_schema: {type: array}", "type object"),
        ("entrypoint: gone.sh", "gone.sh is not a file"),
        ("entrypoint: python3 gone.py", "gone.py is not a file"),
        ("entrypoint: ../outside.sh", "not a file in the skill's folder"),
        ("entrypoint: notes.txt", "needs a first line"),
        ("entrypoint: run.sh | sort", "no shell reads it"),
        pytest.param("a: " + "[" * 100 + "]" * 100, "more than 40 levels", id="deep"),
        pytest.param("a: &a [1]\nb: [" + "*a, " * 20 + "]", "10 aliases", id="aliases"),
        pytest.param("a: " + "x" * 70_000, "larger than 64 KB", id="large"),
    ],
)
def test_bad_frontmatter_names_its_cause(tmp_path, frontmatter, cause):
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, f"---\n{frontmatter}\n---\nBody")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "neither a description nor any text"),
        ("---\nname: x\nBody", "never closed"),
        ("Text".encode("utf-16"), "Save it as UTF-8"),
        ("Text".encode("utf-16-le"), "Save it as UTF-8"),
        pytest.param("x" * 2_000_000, "larger than 1 MB", id="large"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, content)
