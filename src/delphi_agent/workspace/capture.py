"""From a directory to a snapshot."""

import errno
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from delphi_agent.workspace.cursor import READ, Cursor, unless_gone
from delphi_agent.workspace.paced import paced, paced_sorted, untracked
from delphi_agent.workspace.packs import Packs, Room, SnapshotWriter
from delphi_agent.workspace.tree import (
    BLOCK,
    PAGE,
    Entries,
    FileEntry,
    SizeCheck,
    Snapshot,
    Tree,
    join,
    safe_mode,
    untracked_entry,
)


class Stamp(NamedTuple):
    """A write moves `ctime_ns`, and no user can set it, so an equal stamp means an unchanged file.

    Through a memory map only the first write does, so no new stamp is kept while a process may hold one.
    """

    mode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int
    names: int
    blocks: int

    @classmethod
    def of(cls, s: os.stat_result, earlier: "Stamp | None" = None) -> "Stamp":
        """Gives back `earlier` if it still holds, since comparing costs less than making a stamp."""
        values = s.st_mode, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino, s.st_nlink, s.st_blocks
        return earlier if earlier and earlier == values else untracked(cls._make(values))


class Known(NamedTuple):
    """What is known of a directory: a path that still has its stamp holds what the tree says."""

    tree: Tree
    stamps: dict[str, Stamp]

    def covers(self, found: dict[str, Stamp]) -> bool:
        """Whether a directory with these stamps holds just the tree."""
        if not len(found) == len(self.stamps) == len(self.tree.entries):
            return False
        return all(map(self.stamps.items().__contains__, paced(found.items())))


def scan(cursor: Cursor, earlier: dict[str, Stamp]) -> dict[str, Stamp]:
    """Everything in the directory, each folder before what it holds. Raises `TooLarge` on too many paths."""
    found: dict[str, Stamp] = {}
    folders, check = [""], SizeCheck(0)
    while folders:
        folder = folders.pop()
        here = []
        with unless_gone():
            cursor.enter(folder)
            with os.scandir(cursor.fd) as listing:
                for item in paced(listing):
                    path = join(folder, item.name)
                    check.add_path(path)
                    try:
                        here.append((path, Stamp.of(item.stat(follow_symlinks=False), earlier.get(path))))
                    except FileNotFoundError:
                        continue
        below = []
        for path, stamp in paced(paced_sorted(here)):
            found[path] = stamp
            if stat.S_ISDIR(stamp.mode):
                below.append(path)
        folders += reversed(below)
    return found


def settled(stamps: dict[str, Stamp], now_ns: int) -> dict[str, Stamp]:
    """Drops stamps so fresh that another write could fall in the same tick of the file system's clock."""
    fine, whole_seconds = now_ns - 25_000_000, now_ns - 2_000_000_000
    return {
        path: stamp
        for path, stamp in paced(stamps.items())
        if stamp.ctime_ns < (fine if stamp.ctime_ns % 1_000_000_000 else whole_seconds)
    }


def blocks(fd: int, size: int) -> Iterator[tuple[int, bytes]]:
    """The position and data of all that is not a hole. It ends even if the file keeps growing."""
    for start, end in _extents(fd, size):
        for position in range(start, end, BLOCK):
            length = min(BLOCK, end - position)
            yield position, os.pread(fd, length, position).ljust(length, b"\0")


def _extents(fd: int, size: int) -> Iterator[tuple[int, int]]:
    """The start and end of the data between holes, in whole pages."""
    end = 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
            hole = size if size <= PAGE else os.lseek(fd, start, os.SEEK_HOLE)
        except OSError as error:
            if error.errno == errno.ENXIO:  # only a hole is left
                return
            raise
        end = max(hole, start + 1)  # the hole may have been made just now
        end = min(end + -end % PAGE, size)
        yield start - start % PAGE, end


def capture(
    root: Path, known: Known, packs: Packs, limit: int, in_use: bool, room: Room | None = None
) -> tuple[Known, Snapshot]:
    """Stores what differs from `known`. FIFOs and sockets are left out. Raises `TooLarge` over the limit."""
    started = time.time_ns()
    with Cursor(root, READ) as cursor, SnapshotWriter(packs, known.tree, room) as writer:
        stamps = scan(cursor, known.stamps)
        if known.covers(stamps):
            return known, Snapshot(known.tree.id, [])
        limit = max(limit, known.tree.size)  # a workspace whose limit was lowered can still be tidied
        on_disk = {
            s.inode: min(s.size, s.blocks * 512) for s in paced(stamps.values()) if stat.S_ISREG(s.mode)
        }
        SizeCheck(limit).add_bytes(sum(on_disk.values()))  # refuses before anything is read

        check = SizeCheck(limit)
        entries: Entries = {}
        first_names: dict[int, str] = {}
        for path, stamp in paced(stamps.items()):
            entry = known.tree.entries.get(path) if known.stamps.get(path) == stamp else None
            if stamp.names > 1 and stamp.inode in first_names:
                entry = FileEntry("hardlink", target=first_names[stamp.inode])
            elif entry and entry.kind != "hardlink":
                check.add_file(entry)
            elif entry := _read(cursor, path, stamp, writer, check):
                untracked_entry(entry)
            if entry:
                check.add_path(path, entry.target)
                entries[path] = entry
                if stamp.names > 1 and entry.kind == "file":
                    first_names[stamp.inode] = path
        tree, snapshot = writer.commit(entries)
    kept = {
        path: stamps[path] for path in paced(entries) if not in_use or known.stamps.get(path) == stamps[path]
    }
    return Known(tree, settled(kept, started)), snapshot


def _read(
    cursor: Cursor, path: str, stamp: Stamp, writer: SnapshotWriter, check: SizeCheck
) -> FileEntry | None:
    if stat.S_ISDIR(stamp.mode):
        return FileEntry("directory", safe_mode(stamp.mode, True), stamp.mtime_ns)
    with unless_gone():
        if stat.S_ISLNK(stamp.mode):
            name = cursor.beside(path)
            return FileEntry("link", 0o777, stamp.mtime_ns, target=os.readlink(name, dir_fd=cursor.fd))
        if stat.S_ISREG(stamp.mode):
            with cursor.open(path) as fd:
                now = os.fstat(fd)
                if stat.S_ISREG(now.st_mode):
                    chunks = writer.add_file(blocks(fd, now.st_size), check, path, now.st_size)
                    return FileEntry(
                        "file", safe_mode(now.st_mode, False), now.st_mtime_ns, now.st_size, "", chunks
                    )
    return None
