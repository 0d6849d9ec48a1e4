"""What a snapshot holds: an entry for each path. Names that aren't UTF-8 are surrogate-escaped."""

import os
import re
import time
from bisect import bisect_right
from collections.abc import Collection, Iterator
from itertools import chain
from operator import attrgetter
from typing import Literal, NamedTuple

from delphi_agent.data import Record, iso
from delphi_agent.errors import BadRequest, NotFound, TooLarge
from delphi_agent.workspace.paced import paced, paced_sorted, untracked

BLOCK = 1 << 19  # files are read in blocks of this size, and no chunk of any format is longer
PAGE = 4096  # the least that data between two holes takes on a disk
# A tree is held in memory, so empty files, long paths and holes have limits too.
MAX_HOLES = 250_000
MAX_PATHS = 250_000
MAX_PATH_BYTES = 4096
MAX_PATH_TEXT = 64 << 20
LATEST_TIME = 1 << 33  # in seconds; every common file system can hold it
# Bytes of memory, as measured. An entry's figure includes the stamp that a working copy keeps for it.
_ENTRY_MEMORY, _CHUNK_MEMORY, _LAYER_PATH_MEMORY = 700, 300, 60


class Chunk(NamedTuple):
    """One piece of a file, and where it is stored. A hole in a sparse file has none."""

    position: int
    length: int
    digest: str
    pack: str
    offset: int
    stored: int  # the bytes that it takes in the pack; fewer than `length` if it is compressed

    @property
    def end(self) -> int:
        return self.position + self.length

    def place(self) -> tuple[str, int]:
        return self.pack, self.offset

    def at(self, position: int) -> "Chunk":
        """The same data at another position, or in another file."""
        return self if position == self.position else untracked(Chunk(position, *self[1:]))


class FileEntry(NamedTuple):
    kind: Literal["file", "directory", "link", "hardlink"]
    mode: int = 0
    mtime_ns: int = 0
    size: int = 0
    target: str = ""  # a link's text, or the path of the file that a hard link is another name for
    chunks: tuple[Chunk, ...] = ()


Entries = dict[str, FileEntry]


def untracked_entry(entry: FileEntry) -> FileEntry:
    untracked(entry.chunks)
    return untracked(entry)


class Layer(NamedTuple):
    """A stored index, which overrides those before it for its paths."""

    id: str
    paths: list[str]


class Snapshot(NamedTuple):
    id: str | None  # None is the empty workspace
    changed: list[str]  # the first 100 changed paths
    edited: bool = False  # whether more has changed than times and caches
    stored: int = 0  # the bytes of the objects that this snapshot wrote


class FileInfo(Record):
    path: str
    type: Literal["file", "directory", "link"]
    size: int
    modified_at: str


class Tree:
    """A snapshot in memory. Its entries are never changed, so threads can share it."""

    def __init__(self, entries: Entries | None = None, layers: tuple[Layer, ...] = ()) -> None:
        self.entries = entries or {}
        self.layers = layers
        self.id = layers[-1].id if layers else None
        self.size = size_of(self.entries)
        self.weight = _memory_of(self.entries, layers) // 1000  # roughly the KB of memory that it takes
        # Not `cached_property`: before Python 3.12, one lock would make every tree wait for a paused sort.
        self._listing_order: list[str] | None = None
        self._archive_order: list[str] | None = None

    def listing(self, after: str = "") -> Iterator[FileInfo]:
        """Describes each file only when it is asked for, since a caller takes a page."""
        if self._listing_order is None:
            self._listing_order = paced_sorted(self.entries, shown)
        paths = self._listing_order
        return (self._describe(paths[n]) for n in range(bisect_right(paths, after, key=shown), len(paths)))

    def archive_order(self) -> list[str]:
        """Each folder comes just before what it holds, and hard links after the files that they name."""
        if self._archive_order is None:
            entries = self.entries
            self._archive_order = paced_sorted(entries, lambda p: (entries[p].kind == "hardlink", f"{p}/"))
        return self._archive_order

    def content(self, path: str) -> FileEntry:
        """The entry at `path`, seen through a hard link."""
        entry = self.entries[path]
        return self.entries[entry.target] if entry.kind == "hardlink" else entry

    def resolve(self, path: str, follow_last: bool) -> str:
        """The entry's path for a path that a caller gave. Links are followed while they stay inside."""
        pending, here, links = clean(path.removeprefix("/workspace/")).split("/")[::-1], "", 0
        while pending:
            name = pending.pop()
            if name == ".." and here:
                here = parent(here)
            elif name == ".." or links > 40:
                raise BadRequest(f"{shown(path)} leads outside the workspace, or round in a circle")
            elif name not in ("", "."):
                step = join(here, name if join(here, name) in self.entries else _unshown(name))
                entry = self.entries.get(step)
                if entry and entry.kind == "link" and (pending or follow_last):
                    links += 1
                    target = entry.target
                    if target.startswith("/"):
                        inside = f"{target}/".startswith("/workspace/")
                        here, target = "", target.removeprefix("/workspace") if inside else ".."
                    pending += target.split("/")[::-1]
                else:
                    here = step if entry else join(here, name)
        if not here:
            raise BadRequest("The path must name something inside the workspace")
        return here

    def find(self, path: str, follow_last: bool) -> str:
        found = self.resolve(path, follow_last)
        if found not in self.entries:
            raise NotFound(f"No such file in the workspace: {shown(path)}")
        return found

    def without(self, paths: Collection[str]) -> Entries:
        """A file that has other names lives on under the first of them."""
        entries = {path: entry for path, entry in paced(self.entries.items()) if path not in paths}
        heirs: dict[str, str] = {}
        for path, entry in paced(entries.items()):
            if entry.kind == "hardlink" and entry.target in paths:
                heir = heirs.setdefault(entry.target, path)
                entries[path] = self.content(path) if heir == path else entry._replace(target=heir)
        return entries

    def _describe(self, path: str) -> FileInfo:
        entry = self.content(path)
        return FileInfo(
            path=shown(path),
            type="file" if entry.kind == "hardlink" else entry.kind,
            size=entry.size,
            modified_at=iso(min(max(entry.mtime_ns // 1_000_000, 0), LATEST_TIME * 1000)),
        )


class SizeCheck:
    """Counts a workspace as it is gathered, and raises `TooLarge` as soon as it passes a limit."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.size = self._paths = self._text = self._holes = 0

    def add_bytes(self, size: int) -> None:
        self.size += size
        if self.size > self._limit:
            raise TooLarge(f"The workspace would pass its limit of {self._limit:,} bytes")

    def add_file(self, entry: FileEntry) -> None:
        end = 0
        for chunk in paced(entry.chunks):
            self.add_chunk(chunk, end)
            end = chunk.position + chunk.length

    def add_chunk(self, chunk: Chunk, previous_end: int) -> None:
        self.add_bytes(chunk.length)
        if chunk.position > previous_end:
            self._holes += 1
            check_holes(self._holes)

    def add_path(self, path: str, target: str = "") -> None:
        if _is_longer(path, MAX_PATH_BYTES):
            raise TooLarge(f"A path may have at most {MAX_PATH_BYTES:,} bytes: {shown(path)[:100]}...")
        self._paths += 1
        self._text += len(path) + len(target)
        if self._paths > MAX_PATHS:
            raise TooLarge(f"The workspace would pass its limit of {MAX_PATHS:,} files and folders")
        if self._text > MAX_PATH_TEXT:
            raise TooLarge(f"The workspace's paths would pass their limit of {MAX_PATH_TEXT:,} characters")


def check_holes(count: int) -> None:
    if count > MAX_HOLES:
        raise TooLarge(f"The workspace's sparse files would pass their limit of {MAX_HOLES:,} holes")


def _is_longer(text: str, size: int) -> bool:
    return len(text if text.isascii() else os.fsencode(text)) > size


def chunks_of(entries: Entries) -> Iterator[Chunk]:
    return chain.from_iterable(map(attrgetter("chunks"), paced(entries.values())))


def size_of(entries: Entries) -> int:
    """What counts against the limit: holes don't, and a file with several names counts once."""
    return sum(map(attrgetter("length"), paced(chunks_of(entries))))


def _memory_of(entries: Entries, layers: tuple[Layer, ...]) -> int:
    total = _ENTRY_MEMORY * len(entries)
    for path, entry in paced(entries.items()):
        total += _CHUNK_MEMORY * len(entry.chunks) + _text_memory(path + entry.target)
    for layer in layers:  # which also remember the paths that were removed
        total += sum(_LAYER_PATH_MEMORY + _text_memory(p) for p in paced(layer.paths) if p not in entries)
    return total


def _text_memory(text: str) -> int:
    return len(text) if text.isascii() else 4 * len(text)


def differences(old: Entries, new: Entries) -> list[str]:
    changed = [path for path, entry in paced(new.items()) if old.get(path) != entry]
    return changed + [path for path in paced(old) if path not in new]


def is_edit(path: str, old: FileEntry | None, new: FileEntry | None) -> bool:
    """False for what merely looking at files leaves behind: `git status` rewrites its index, for example."""
    names = path.split("/")
    if names[-2:] == [".git", "index"] or "__pycache__" in names:
        return False
    if not old or not new or old._replace(mtime_ns=0, chunks=()) != new._replace(mtime_ns=0, chunks=()):
        return True
    return len(old.chunks) != len(new.chunks) or any(
        (a.position, a.digest) != (b.position, b.digest)
        for a, b in paced(zip(old.chunks, new.chunks, strict=True))
    )


def add_folders(entries: Entries, path: str, check: SizeCheck) -> None:
    """Makes the folders that lead to `path`."""
    while (path := parent(path)) and path not in entries:
        check.add_path(path)
        entries[path] = FileEntry("directory", 0o755, time.time_ns())
    if path and entries[path].kind != "directory":
        raise BadRequest(f"{shown(path)} is not a folder, so nothing can be put below it")


def safe_mode(mode: int, is_folder: bool) -> int:
    """No stored file runs as its owner or group. On a folder, setgid only hands the group down."""
    return mode & (0o3777 if is_folder else 0o1777)


def clean(path: str) -> str:
    """A path from outside, in the form that entries have. The workspace itself is ""."""
    names = [name for name in path.split("/") if name not in ("", ".")]
    if path.startswith("/") or ".." in names:
        raise BadRequest(f"{shown(path)[:200]} leads outside the workspace")
    if "\0" in path or (_is_longer(path, 255) and any(_is_longer(name, 255) for name in names)):
        raise BadRequest("A file's name may have at most 255 bytes, none of them NUL")
    return "/".join(names)


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def shown(path: str) -> str:
    r"""A path as valid text: a byte that isn't UTF-8 is written as \xff."""
    return path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")


def _unshown(name: str) -> str:
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda found: chr(0xDC00 + int(found[1], 16)), name)
