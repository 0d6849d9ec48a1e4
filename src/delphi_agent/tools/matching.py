"""Finds the text that an edit means, though the model may have retyped it with small differences."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

from delphi_agent.capacity.file_work import checkpoint

# Working in blocks lets other threads run in between. A block ends with a line, if one ends within reach.
_BLOCK = re.compile(r".{1,2048}[^\n]{0,2048}\n?", re.DOTALL)
# Normalising takes quadratic time in a run of accents, so a run longer than any language's is done in pieces.
_ACCENTS = re.compile(r"((?:[^\w\0-\x7f]|[\uff9e\uff9f]){30})")
_TO_ASCII = str.maketrans("‘’‚‛“”„‟‐‒–—―−\u1680", "''''\"\"\"\"------ ")


def unix_endings(text: str) -> str:
    return text.replace("\r\n", "\n")


def _fold(text: str) -> str:
    if not text.isascii():
        pieces = (unicodedata.normalize("NFKC", piece) for piece in _ACCENTS.split(text))
        text = "".join(pieces).translate(_TO_ASCII)
    *lines, unfinished = text.split("\n")
    return "\n".join([*(line.rstrip(" \t\r") for line in lines), unfinished])


class _View:
    """A text with some differences levelled out, which can tell where its positions lie in the original.

    `level` must keep every line break, and may shorten a line only in front of one.
    """

    def __init__(self, blocks: list[str], level: Callable[[str], str]) -> None:
        levelled = []
        for block in blocks:
            checkpoint()
            levelled.append(level(block))
        self.text = "".join(levelled)
        self._level = level
        self._blocks = [*blocks, ""]
        self._starts = [0, *accumulate(map(len, levelled))]
        self._original_starts = [0, *accumulate(map(len, blocks))]

    def original(self, position: int) -> int | None:
        """None if the position falls inside one character of the original, such as between the dots of …"""
        index = bisect_right(self._starts, position) - 1
        *passed, reached = self.text[self._starts[index] : position].split("\n")
        *before, line = self._blocks[index].split("\n")[: len(passed) + 1]

        def width(column: int) -> int:
            return len(self._level(line[:column]))

        column = bisect_right(range(len(line) + 1), len(reached), key=width) - 1
        if width(column) != len(reached):
            return None
        return self._original_starts[index] + sum(len(earlier) + 1 for earlier in before) + column


class Matcher:
    def __init__(self, text: str) -> None:
        blocks = [found[0] for found in _BLOCK.finditer(text)]
        self._exact = _View(blocks, unix_endings)
        self._folded = _View(blocks, _fold)

    def span(self, wanted: str) -> tuple[int, int]:
        """The one place of `wanted`, which has LF endings. Raises ValueError with advice for the model."""
        folded = _fold(wanted)
        exact, loose = _find(self._exact.text, wanted), _find(self._folded.text, folded)
        if not exact and not loose and folded.strip() and folded[-1] in " \t":
            # Spaces at its very end do not count either, provided that the line ends there.
            folded = folded.rstrip(" \t")
            loose = _find(self._folded.text + "\n", folded + "\n")
        if len(exact) > 1 or (len(loose) > 1 and folded.strip()):
            raise ValueError("matches more than one place. Include more of the lines around it")
        for view, starts, length in ((self._exact, exact, len(wanted)), (self._folded, loose, len(folded))):
            if len(starts) == 1:
                start, end = view.original(starts[0]), view.original(starts[0] + length)
                if start is not None and end is not None:
                    return start, end
        raise ValueError("was not found. Read the file, and copy the text exactly, with its indentation")


def _find(text: str, wanted: str) -> list[int]:
    """Where `wanted` starts: the first two places at most, which may overlap."""
    first = text.find(wanted)
    if first < 0:
        return []
    second = text.find(wanted, first + 1)
    return [first] if second < 0 else [first, second]
