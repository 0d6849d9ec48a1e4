import random

import pytest

from delphi_agent.tools.output import MAX_BYTES, MAX_LINES, head, tail


def numbered(start, end):
    return "\n".join(map(str, range(start, end)))


@pytest.mark.parametrize("text", ["", "short", numbered(0, MAX_LINES), "x\n" * MAX_LINES, "x" * MAX_BYTES])
def test_what_fits_is_untouched(text):
    assert head(text) == tail(text) == (text, False)


def test_too_many_lines():
    text = numbered(0, MAX_LINES + 1)
    assert head(text) == (numbered(0, MAX_LINES), True)
    assert tail(text) == (numbered(1, MAX_LINES + 1), True)
    assert tail(text + "\n") == (numbered(1, MAX_LINES + 1) + "\n", True)


def test_too_many_bytes_are_cut_on_whole_lines():
    line = "字" * 333 + "\n"
    assert head(line * 100) == ((line * 51)[:-1], True)
    assert tail(line * 100) == (line * 51, True)


def test_an_overlong_line_is_cut_between_characters():
    assert head("字" * 20_000 + "\nmore") == ("字" * (MAX_BYTES // 3), True)
    assert tail("start\n" + "字" * 20_000 + "\n\n\n") == ("字" * ((MAX_BYTES - 3) // 3) + "\n\n\n", True)


def test_the_kept_part_always_fits():
    rng = random.Random(1)
    for _ in range(100):
        width = rng.choice([0, 3, 30, 30_000])
        lines = rng.choice([2, 5]) if width > 30 else rng.choice([1999, 2000, 2001, 4000])
        text = "\n".join(rng.choice("aé字😀") * rng.randint(0, width) for _ in range(lines))
        for cap, has in ((head, text.startswith), (tail, text.endswith)):
            kept, cut = cap(text)
            assert has(kept)
            assert cut == (kept != text)
            assert len(kept.encode()) <= MAX_BYTES
            assert len(kept.splitlines()) <= MAX_LINES
