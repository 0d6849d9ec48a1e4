import json
import os
import random
import re
import unicodedata

import pytest

from delphi_agent.agent.tools import ToolError
from delphi_agent.tools.edit import EDIT
from tests.support.toolbench import open_bench, put


@pytest.fixture
async def bench(tmp_path):
    async with open_bench(tmp_path) as opened:
        yield opened


async def edit(bench, content, *pairs):
    """The file after the edits, and the diff."""
    file = put(bench.root / "f", content)
    output = await bench.call(EDIT, path="f", edits=[{"oldText": old, "newText": new} for old, new in pairs])
    return file.read_bytes().decode(errors="surrogateescape"), output.details["diff"]


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        ("a - b\n", "-", "+", "a + b\n"),
        ("a\nb\nc\n", "b\n", "", "a\nc\n"),
        ("all", "all", "", ""),
        ("a b", " ", r"\1$&", r"a\1$&b"),
        ("a\t\nb\n", "\t", "", "a\nb\n"),
        # Line endings and the BOM
        ("\ufeffa\r\nb\r\nc\nd\n", "a\nb", "1\n2\n3", "\ufeff1\r\n2\r\n3\r\nc\nd\n"),
        ("\ufeffa\r\nb\r\nc\nd\n", "c", "1\r\n2", "\ufeffa\r\nb\r\n1\n2\nd\n"),
        ("a\r\nb\nc\r\nd\n", "a\nb\nc\nd\n", "a\nB\nc\nd\n", "a\r\nB\nc\r\nd\n"),
        ("a\r\nb", "b", "b\nc", "a\r\nb\r\nc"),
        ("a\r\nb\r\n", "\nb", "", "a\r\n"),
        # Look-alikes: only what was matched changes
        ("“x”  \nit’s – so \n“y”\t\n", "it's - so", "it is", "“x”  \nit is \n“y”\t\n"),
        ("他说：你好，世界！（完）\n", "你好,世界!", "再见", "他说：再见（完）\n"),
        ("a = 1   \nb = 2\n", "a = 1\nb = 2", "a = 1\nb = 3", "a = 1   \nb = 3\n"),
        ("x\u00a0=\u30001", "x = 1", "y", "y"),
        ("… ﬁrst cafe\u0301 …", "first café", "tea", "… tea …"),
        ("one\nonerous\n", "one  ", "two", "two\nonerous\n"),
        ("cafe café", "cafe", "tea", "tea café"),
        (b"\xff a \xfe", "a", "b", "\udcff b \udcfe"),
    ],
)
async def test_replacing(bench, before, old, new, after):
    edited, diff = await edit(bench, before, (old, new))
    assert edited == after
    assert diff.encode().startswith(b"--- a/f\n+++ b/f\n@@")


async def test_every_edit_is_matched_against_the_original(bench):
    assert (await edit(bench, "a b c", ("c", "a"), ("a", "b"), ("b", "c")))[0] == "b c a"


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([("one", "1"), ("four", "4")], r"edits\[1\].oldText was not found"),
        ([("", "x")], "is empty"),
        ([("o", "x")], "more than one place"),
        ([("aa", "x")], "more than one place"),
        ([("it's", "x")], "more than one place"),
        ([("wait..", "x")], "not found"),
        ([("tw ", "x")], "not found"),
        ([("one two", "x"), ("two", "y")], r"edits\[0\] and edits\[1\] overlap"),
        ([("one", "one")], "the same as the old"),
        ([], "edits"),
    ],
)
async def test_a_refused_edit_changes_nothing(bench, pairs, message):
    content = "one two aaa it's it’s wait…\n"
    with pytest.raises(ToolError, match=message):
        await edit(bench, content, *pairs)
    assert (bench.root / "f").read_text() == content


async def test_missing_and_oversized_files(bench):
    os.truncate(put(bench.root / "large", "a"), 1 << 30)
    for path, message in {"none": "does not exist", "large": "larger than 16 MB"}.items():
        with pytest.raises(ToolError, match=message):
            await bench.call(EDIT, path=path, oldText="a", newText="b")


ONE = {"oldText": "a", "newText": "b"}


@pytest.mark.parametrize(
    "shape",
    [
        {"edits": json.dumps([ONE])},
        {"edits": json.dumps(ONE)},
        {"edits": ONE},
        ONE,
        {**ONE, "edits": [ONE]},
        {"edits": [{**ONE, "why": "extra"}], "note": "extra", "oldText": None},
    ],
)
async def test_misshapen_arguments_are_accepted(bench, shape):
    file = put(bench.root / "f", "a")
    await bench.call(EDIT, path="f", **shape)
    assert file.read_text() == "b"


async def test_the_diff(bench):
    text = "".join(f"line {number}.\n" for number in range(1, 30)) + "end"
    _, diff = await edit(bench, text, ("line 5.", "five\nmore"), ("end", "END"))
    assert diff == (
        "--- a/f\n+++ b/f\n"
        "@@ -2,7 +2,8 @@\n line 2.\n line 3.\n line 4.\n"
        "-line 5.\n+five\n+more\n line 6.\n line 7.\n line 8.\n"
        "@@ -27,4 +28,4 @@\n line 27.\n line 28.\n line 29.\n"
        "-end\n\\ No newline at end of file\n+END\n\\ No newline at end of file\n"
    )


async def test_a_long_diff_is_cut(bench):
    edited, diff = await edit(bench, "a\n", ("a", "new line\n" * 50_000))
    assert len(edited) == 450_001
    assert len(diff) < 52_000
    assert diff.endswith("[The rest of the diff is left out.]\n")


def patched(text, diff):
    lines, result, done = text.splitlines(keepends=True), [], 0
    for old_start, new_start, body in re.findall(
        r"^@@ -(\d+),\d+ \+(\d+),\d+ @@\n([^@]*)", diff, re.MULTILINE
    ):
        result += lines[done : int(old_start) - 1]
        done = int(old_start) - 1
        assert len(result) == int(new_start) - 1
        for line in body.splitlines(keepends=True):
            if line[0] != "+":
                assert lines[done] == line[1:]
                done += 1
            if line[0] != "-":
                result.append(line[1:])
    return "".join(result + lines[done:])


async def test_random_fuzzy_edits_touch_only_their_span_and_the_diff_applies(bench):
    rng = random.Random(1)
    noise = ["…", "ﬁ", "e\u0301", "，", " ", "x", "\n", "  \n", "\r\n", "字", "y" * 700]
    for _ in range(60):
        parts = ["".join(rng.choices(noise, k=rng.randint(0, 30))) for _ in range(8)]
        marks = [f"（{number}’）" for number in range(7)]
        before = "".join(part + mark for part, mark in zip(parts, [*marks, "\n"], strict=True))
        chosen = rng.sample(range(7), rng.randint(1, 4))
        expected = before
        for number in chosen:
            expected = expected.replace(marks[number], f"<{number}>")
        edited, diff = await edit(bench, before, *((f"({number}')", f"<{number}>") for number in chosen))
        assert edited == expected
        assert patched(before, diff) == expected


@pytest.mark.parametrize("accents", ["\u0301\u0316", "\u0301\uff9e"])
async def test_a_long_run_of_accents_is_normalised_in_pieces(bench, monkeypatch, accents):
    counts, normalize = [], unicodedata.normalize

    def counting(form, text):
        counts.append(text.count("\u0301"))
        return normalize(form, text)

    monkeypatch.setattr(unicodedata, "normalize", counting)
    line = "a" + accents * 1000
    assert (await edit(bench, f"{line} “b”\nc\n", (f'{line} "b"', "d")))[0] == "d\nc\n"
    assert max(counts) == 15
