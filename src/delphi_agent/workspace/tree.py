"""What a snapshot holds: an entry for each path. Names that aren't UTF-8 are surrogate-escaped."""

import os
import re
import time
from bisect import bisect_right
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from delphi_agent.data import Record, iso
from delphi_agent.errors import BadRequest, NotFound, TooLarge

BLOCK = 1 << 19  # files are stored in blocks, so that a small change to a large file stores little
# A tree is held in memory, so empty files and long paths have limits too.
MAX_PATHS = 250_000
MAX_PATH_BYTES = 4096
MAX_PATH_TEXT = 64 << 20
LATEST_TIME = 1 << 33  # in seconds; every common file system can hold it


class Chunk(NamedTuple):
    """One block of a file, and where it is stored. A hole in a sparse file has none."""

    position: int
    length: int
    digest: str
    pack: str
    offset: int


class FileEntry(NamedTuple):
    kind: Literal["file", "directory", "link", "hardlink"]
    mode: int = 0
    mtime_ns: int = 0
    size: int = 0
    target: str = ""  # a link's text, or the path of the file that a hard link is another name for
    chunks: tuple[Chunk, ...] = ()


Entries = dict[str, FileEntry]


class Layer(NamedTuple):
    """A stored index, which overrides those before it for its paths."""

    id: str
    paths: frozenset[str]


class Snapshot(NamedTuple):
    id: str | None  # None is the empty workspace
    changed: list[str]  # the first 100 changed paths
    edited: bool = False  # whether more has changed than times and caches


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
        text = sum(len(path) + len(entry.target) for path, entry in self.entries.items())
        self.weight = len(self.entries) + text // 1000  # roughly the KB of memory that it takes

    @cached_property
    def _sorted_paths(self) -> list[str]:
        return sorted(self.entries, key=shown)

    def listing(self, after: str = "") -> Iterator[FileInfo]:
        """Describes each file only when it is asked for, since a caller takes a page."""
        paths = self._sorted_paths
        return map(self._describe, paths[bisect_right(paths, after, key=shown) :])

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
        entries = {path: entry for path, entry in self.entries.items() if path not in paths}
        heirs: dict[str, str] = {}
        for path, entry in entries.items():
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
        self._size = self._paths = self._text = 0

    def add_bytes(self, size: int) -> None:
        self._size += size
        if self._size > self._limit:
            raise TooLarge(f"The workspace would pass its limit of {self._limit:,} bytes")

    def add_path(self, path: str, target: str = "") -> None:
        if len(os.fsencode(path)) > MAX_PATH_BYTES:
            raise TooLarge(f"A path may have at most {MAX_PATH_BYTES:,} bytes: {shown(path)[:100]}...")
        self._paths += 1
        self._text += len(path) + len(target)
        if self._paths > MAX_PATHS:
            raise TooLarge(f"The workspace would pass its limit of {MAX_PATHS:,} files and folders")
        if self._text > MAX_PATH_TEXT:
            raise TooLarge(f"The workspace's paths would pass their limit of {MAX_PATH_TEXT:,} characters")


def size_of(entries: Entries) -> int:
    """What counts against the limit: holes don't, and a file with several names counts once."""
    return sum(chunk.length for entry in entries.values() for chunk in entry.chunks)


def differences(old: Entries, new: Entries) -> list[str]:
    return [path for path, entry in new.items() if old.get(path) != entry] + list(old.keys() - new.keys())


def is_edit(path: str, old: FileEntry | None, new: FileEntry | None) -> bool:
    """False for what merely looking at files leaves behind: `git status` rewrites its index, for example."""
    names = path.split("/")
    if names[-2:] == [".git", "index"] or "__pycache__" in names:
        return False
    return not old or not new or _content(old) != _content(new)


def _content(entry: FileEntry) -> object:
    blocks = [(chunk.position, chunk.digest) for chunk in entry.chunks]
    return entry.kind, entry.mode, entry.size, entry.target, blocks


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
    if "\0" in path or any(len(os.fsencode(name)) > 255 for name in names):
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
