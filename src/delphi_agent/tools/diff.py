"""Applies replacements to a text, and shows them as a unified diff."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice
from typing import NamedTuple

from delphi_agent.tools.output import MAX_LINES, head

CONTEXT_LINES = 3
MAX_COMPARED_LINES = 200  # difflib is quadratic or worse, so larger hunks are compared only at their ends


class Change(NamedTuple):
    start: int
    end: int
    text: str


def apply(text: str, changes: Sequence[Change], start: int = 0, end: int | None = None) -> str:
    """`text[start:end]` after the changes, which are in order and do not overlap."""
    pieces = []
    for change in changes:
        pieces += [text[start : change.start], change.text]
        start = change.end
    return "".join([*pieces, text[start:end]])


def split_lines(text: str) -> list[str]:
    """Lines with their endings. Unlike str.splitlines, only LF ends one."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def common_ends(old: Sequence[str], new: Sequence[str]) -> tuple[int, int]:
    """How many lines are the same at the start, and how many others at the end."""
    most = min(len(old), len(new))
    front = next((i for i in range(most) if old[i] != new[i]), most)
    back = next((i for i in range(most - front) if old[-1 - i] != new[-1 - i]), most - front)
    return front, back


def unified_diff(path: str, text: str, changes: Sequence[Change]) -> str:
    """Compares only the lines around the changes, and cuts the result like any tool output."""
    lines = islice(_diff_lines(text, changes), MAX_LINES)
    diff, cut = head(f"--- a/{path}\n+++ b/{path}\n{''.join(lines)}")
    return diff.encode(errors="replace").decode() + "\n[The rest of the diff is left out.]\n" * cut


def _diff_lines(text: str, changes: Sequence[Change]) -> Iterator[str]:
    line, counted, grown = 1, 0, 0
    for start, end, group in _hunks(text, changes):
        old, new = split_lines(text[start:end]), split_lines(apply(text, group, start, end))
        line += text.count("\n", counted, start)
        yield f"@@ -{line},{len(old)} +{line + grown - (not new)},{len(new)} @@\n"
        counted, grown = start, grown + len(new) - len(old)
        for sign, lines in _compare(old, new):
            for shown in lines:
                yield sign + shown + ("" if shown.endswith("\n") else "\n\\ No newline at end of file\n")


def _hunks(text: str, changes: Sequence[Change]) -> list[tuple[int, int, list[Change]]]:
    """Stretches of whole lines, each with the changes in it."""
    hunks: list[tuple[int, int, list[Change]]] = []
    for change in changes:
        start, end = change.start + 1, change.end
        for _ in range(CONTEXT_LINES + 1):
            start = text.rfind("\n", 0, max(start - 1, 0)) + 1
            end = text.find("\n", end) + 1 or len(text)
        group = [change]
        if hunks and start <= hunks[-1][1]:
            start, _, earlier = hunks.pop()
            group = earlier + group
        hunks.append((start, end, group))
    return hunks


def _compare(old: list[str], new: list[str]) -> Iterator[tuple[str, list[str]]]:
    front, back = common_ends(old, new)
    removed, added = old[front : len(old) - back], new[front : len(new) - back]
    yield " ", old[:front]
    if max(len(removed), len(added)) > MAX_COMPARED_LINES:
        yield from (("-", removed), ("+", added))
    else:
        for tag, a, b, c, d in SequenceMatcher(None, removed, added).get_opcodes():
            yield from [(" ", removed[a:b])] if tag == "equal" else [("-", removed[a:b]), ("+", added[c:d])]
    yield " ", old[len(old) - back :]
