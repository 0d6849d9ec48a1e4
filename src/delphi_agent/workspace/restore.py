"""From a snapshot to a directory, changing only what differs."""

import os
import stat
import time
from itertools import chain, groupby, zip_longest
from pathlib import Path

from delphi_agent.errors import TooLarge
from delphi_agent.workspace.capture import Known, Stamp, blocks, scan, settled
from delphi_agent.workspace.chunks import cut
from delphi_agent.workspace.cursor import WRITE, Cursor, unless_gone
from delphi_agent.workspace.paced import paced, paced_sorted
from delphi_agent.workspace.packs import Packs
from delphi_agent.workspace.tree import Entries, FileEntry, Tree, parent

FileOwner = tuple[int, int] | None  # the uid and gid that the sandbox needs, if not the server's
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def restore(root: Path, known: Known, tree: Tree, packs: Packs, owner: FileOwner) -> Known:
    """Whatever the directory holds, and wherever an earlier attempt stopped, it ends up as `tree`."""
    os.chmod(root, 0o755)
    with Cursor(root, WRITE) as cursor:
        kept, disturbed = _prune(cursor, known, tree.entries)
        missing = paced_sorted(path for path in paced(tree.entries) if path not in kept)
        new = {path: tree.entries[path] for path in paced(missing)}
        for path, entry in new.items():
            _create(cursor, path, entry)
        _fill(cursor, new, packs)
        _link(cursor, root, new)
        disturbed.update(paced(map(parent, new)))
        folders = (path for path in paced(disturbed) if path in kept)
        for path in paced_sorted(chain(new, folders)):
            kept[path] = _finish(cursor, path, tree.content(path), owner)
    return Known(tree, settled(kept, time.time_ns()))


def _prune(cursor: Cursor, known: Known, wanted: Entries) -> tuple[dict[str, Stamp], set[str]]:
    """Removes what is wrong. Returns what stays, and the folders whose mode or time needs setting."""
    try:
        found = scan(cursor, known.stamps)
    except TooLarge:  # too many paths to compare, so start afresh
        cursor.enter("")
        for name in os.listdir(cursor.fd):
            cursor.remove(name)
        return {}, set()
    if wanted is known.tree.entries and known.covers(found):  # as at the start of nearly every run
        return found, set()
    kept, disturbed, files = {}, set(), {}
    for path, stamp in paced(found.items()):
        entry = wanted.get(path)
        if not entry or entry.kind == "hardlink":
            continue
        if entry.kind == "directory":
            if stat.S_ISDIR(stamp.mode):
                kept[path] = stamp
                if (stat.S_IMODE(stamp.mode), stamp.mtime_ns) != (entry.mode, entry.mtime_ns):
                    disturbed.add(path)
        elif stamp.inode not in files and _matches(cursor, path, stamp, entry, known):
            kept[path], files[stamp.inode] = stamp, path
    for path, stamp in paced(found.items()):
        if path in kept:
            continue
        if stamp.inode in files and wanted.get(path) == FileEntry("hardlink", target=files[stamp.inode]):
            kept[path] = stamp
        elif not parent(path) or parent(path) in kept:
            with unless_gone():
                cursor.remove(path)
            disturbed.add(parent(path))
    return kept, disturbed


def _matches(cursor: Cursor, path: str, stamp: Stamp, entry: FileEntry, known: Known) -> bool:
    if stamp.mtime_ns != entry.mtime_ns:
        return False
    if entry.kind == "file" and (stamp.mode, stamp.size) != (stat.S_IFREG | entry.mode, entry.size):
        return False
    if known.stamps.get(path) == stamp and known.tree.entries[path] == entry:
        return True
    with unless_gone():
        if entry.kind == "link":
            name = cursor.beside(path)
            return os.readlink(name, dir_fd=cursor.fd) == entry.target
        with cursor.open(path) as fd:
            found = cut(blocks(fd, entry.size), entry.chunks)
            return all(piece is chunk for piece, chunk in zip_longest(found, entry.chunks))
    return False


def _create(cursor: Cursor, path: str, entry: FileEntry) -> None:
    name = cursor.beside(path)
    if entry.kind == "directory":
        os.mkdir(name, 0o700, dir_fd=cursor.fd)
    elif entry.kind == "link":
        os.symlink(entry.target, name, dir_fd=cursor.fd)
    elif entry.kind == "file" and not _is_one_chunk(entry):
        with cursor.open(path, _CREATE) as fd:
            os.ftruncate(fd, entry.size)


def _is_one_chunk(entry: FileEntry) -> bool:
    """Most files are, and `_fill` creates those, which saves opening them twice."""
    return len(entry.chunks) == 1 and entry.chunks[0].length == entry.size


def _fill(cursor: Cursor, new: Entries, packs: Packs) -> None:
    """Writes the chunks in the order that they are stored, so that each pack is read once."""
    unordered = ((path, chunk) for path, entry in paced(new.items()) for chunk in entry.chunks)
    pieces = paced_sorted(unordered, lambda piece: piece[1].place())
    data = packs.read(chunk for _, chunk in pieces)
    for path, run in groupby(pieces, lambda piece: piece[0]):
        with cursor.open(path, _CREATE if _is_one_chunk(new[path]) else os.O_WRONLY) as fd:
            for _, chunk in run:
                block, written = next(data), 0
                while written < len(block):
                    written += os.pwrite(fd, block[written:], chunk.position + written)


def _link(cursor: Cursor, root: Path, new: Entries) -> None:
    for path, entry in paced(new.items()):
        if entry.kind == "hardlink":
            name = cursor.beside(path)
            with Cursor(root, WRITE) as source:
                original = source.beside(entry.target)
                os.link(original, name, src_dir_fd=source.fd, dst_dir_fd=cursor.fd, follow_symlinks=False)


def _finish(cursor: Cursor, path: str, entry: FileEntry, owner: FileOwner) -> Stamp:
    """Sets the owner, mode and time. This comes last, since filling a file or a folder moves its time."""
    name = cursor.beside(path)
    if owner:
        os.chown(name, *owner, dir_fd=cursor.fd, follow_symlinks=False)
    if entry.kind != "link":
        with cursor.open(path) as fd:
            os.fchmod(fd, entry.mode)
    os.utime(name, ns=(entry.mtime_ns, entry.mtime_ns), dir_fd=cursor.fd, follow_symlinks=False)
    return Stamp.of(os.lstat(name, dir_fd=cursor.fd))
