"""Reads and writes a snapshot's index. `packs.py` describes the format."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from sys import intern
from typing import Any, NamedTuple

from delphi_agent.capacity.file_work import checkpoint
from delphi_agent.errors import NotFound, Unavailable
from delphi_agent.workspace.chunks import damaged
from delphi_agent.workspace.objects import Objects
from delphi_agent.workspace.paced import untracked
from delphi_agent.workspace.tree import Chunk, Entries, FileEntry

FORMAT = 2
LINE_SIZE = 100_000  # roughly, in characters. The JSON codec holds the GIL for a whole line.
_ROW_SIZE = 100
_READ_SIZE, _INFLATE_SIZE = 1 << 20, 256 << 10

Change = tuple[str, FileEntry | None]  # None means that the path was removed


class Place(NamedTuple):
    """Where an index is. As text, this is the id of its snapshot."""

    pack: str
    start: int
    end: int

    @classmethod
    def of(cls, snapshot: str) -> "Place":
        found = re.fullmatch(r"([0-9a-f]+)-([0-9a-f]+)-([0-9a-f]+)", snapshot)
        if not found:
            raise NotFound(f"No such snapshot: {snapshot}")
        return cls(found[1], int(found[2], 16), int(found[3], 16))

    def __str__(self) -> str:
        return f"{self.pack}-{self.start:x}-{self.end:x}"


class Index:
    """A stored index. Making one reads only its header."""

    def __init__(self, objects: Objects, folder: str, snapshot: str) -> None:
        self._lines = _read_lines(objects, folder, Place.of(snapshot))
        header = next(self._lines)
        self._format = header["format"]
        if self._format > FORMAT:
            raise Unavailable(
                f"The snapshot has format {self._format}, and this version reads up to {FORMAT}"
            )
        self.bases: list[str] = header["bases"]
        self.packs: list[str] = header["packs"]

    def verify(self) -> None:
        """Reads to the end, where the checksum is."""
        for _ in self._lines:
            pass

    def changes(self) -> Iterator[Change]:
        rows = (row for line in self._lines for row in line)
        return _from_format_1(rows) if self._format == 1 else _from_rows(rows)


def encode(bases: list[str], packs: list[str], paths: Iterable[str], entries: Entries) -> Iterator[bytes]:
    compressor = zlib.compressobj(1)
    yield compressor.compress(json.dumps({"format": FORMAT, "bases": bases, "packs": packs}).encode())
    for rows in _lines_of(paths, entries):
        checkpoint()
        yield compressor.compress(b"\n" + json.dumps(rows, separators=(",", ":")).encode())
    yield compressor.flush()


def _lines_of(paths: Iterable[str], entries: Entries) -> Iterator[list[tuple[Any, ...]]]:
    rows: list[tuple[Any, ...]] = []
    size = 0
    for path in paths:
        entry = entries.get(path)
        size += len(path) + (len(entry.target) if entry else 0)
        for row in ((path, *entry[:-1]), *entry.chunks) if entry else [(path,)]:
            rows.append(row)
            size += _ROW_SIZE
            if size >= LINE_SIZE:
                yield rows
                rows, size = [], 0
    yield rows


def _from_rows(rows: Iterator[list[Any]]) -> Iterator[Change]:
    row = next(rows, None)
    while row:
        head, chunks = row, []
        while (row := next(rows, None)) and isinstance(row[0], int):
            row[3] = intern(row[3])  # many chunks share a pack, and so can share its name
            chunks.append(untracked(Chunk._make(row)))
        yield head[0], FileEntry._make((intern(head[1]), *head[2:], tuple(chunks))) if head[1:] else None


def _from_format_1(rows: Iterator[list[Any]]) -> Iterator[Change]:
    for path, row in rows:
        if row:
            chunks = tuple(
                untracked(Chunk(at, size, digest, intern(pack), offset, size))
                for at, size, digest, pack, offset in row[-1]
            )
            yield path, FileEntry._make((intern(row[0]), *row[1:-1], chunks))
        else:
            yield path, None


def _read_lines(objects: Objects, folder: str, place: Place) -> Iterator[Any]:
    inflater, unfinished = zlib.decompressobj(), b""
    try:
        for start in range(place.start, place.end, _READ_SIZE):
            stored: bytes | memoryview = objects.get(
                folder, place.pack, start, min(start + _READ_SIZE, place.end)
            )
            while text := inflater.decompress(stored, _INFLATE_SIZE):
                stored = inflater.unconsumed_tail
                *lines, unfinished = (unfinished + text).split(b"\n")
                for line in lines:
                    checkpoint()
                    yield json.loads(line)
        if not inflater.eof:
            raise damaged(place.pack)
        yield json.loads(unfinished)
    except (zlib.error, ValueError):
        raise damaged(place.pack) from None
