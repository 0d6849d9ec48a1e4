"""What a process keeps between runs: directories on disk, and the trees that it has loaded."""

import asyncio
import fcntl
import itertools
import logging
import os
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from delphi_agent.tasks import cancel_all
from delphi_agent.workspace.capture import Known
from delphi_agent.workspace.cursor import remove_tree
from delphi_agent.workspace.objects import Objects
from delphi_agent.workspace.packs import Packs
from delphi_agent.workspace.restore import Owner
from delphi_agent.workspace.threads import in_thread
from delphi_agent.workspace.tree import Tree

log = logging.getLogger(__name__)

MAX_KEPT = 256
MAX_KEPT_BYTES = 8 << 30
MAX_KEPT_PATHS = 100_000  # each takes about 1 KB of memory
_PREFIX = "delphi-process-"


@dataclass
class Directory:
    path: Path
    known: Known = field(default_factory=lambda: Known(Tree(), {}))


class Trees:
    """Recently used snapshots. The latest stays whatever its size, so that paging through it is cheap."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._kept: dict[tuple[str, str | None], Tree] = {}

    def packs(self, key: str) -> Packs:
        return Packs(self._objects, key)

    async def get(self, key: str, snapshot: str | None) -> Tree:
        if snapshot is None:
            return Tree()
        tree = self._kept.get((key, snapshot)) or await in_thread(lambda: self.packs(key).load(snapshot))
        self.keep(key, tree)
        return tree

    def keep(self, key: str, tree: Tree) -> None:
        self._kept.pop((key, tree.id), None)
        self._kept[key, tree.id] = tree
        paths = sum(len(tree.entries) for tree in self._kept.values())
        while len(self._kept) > MAX_KEPT or (paths > MAX_KEPT_PATHS and len(self._kept) > 1):
            paths -= len(self._kept.pop(next(iter(self._kept))).entries)

    def forget(self, key: str) -> None:
        self._kept = {name: tree for name, tree in self._kept.items() if name[0] != key}


class Directories:
    """This process's own folder under the root.

    It is never shared, since the sandbox of a frozen or killed process may still be writing to that one's
    directories. A lock on the folder says that its process lives.
    """

    def __init__(self, root: Path, owner: Owner) -> None:
        self.owner = owner
        self._root = root.absolute()
        self._lock: int | None = None
        self._numbers = itertools.count()
        self._idle: dict[str, Directory] = {}
        self._removals: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        await in_thread(self._claim_folder)
        self._sweeping = asyncio.create_task(in_thread(self._sweep))

    async def close(self) -> None:
        if self._lock is None:
            return
        lock, self._lock = self._lock, None
        self._idle.clear()
        try:
            await cancel_all([self._sweeping, *self._removals])
            await in_thread(lambda: _remove(self._folder))
        finally:
            os.close(lock)

    def temporary_file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self._folder)

    def create(self) -> Directory:
        """Runs on the event loop, since these two calls cost far less than the trip to a thread."""
        path = self._folder / str(next(self._numbers))
        os.mkdir(path, 0o755)
        if self.owner:
            os.chown(path, *self.owner)
        return Directory(path)

    def take(self, key: str) -> Directory | None:
        """The directory that the key's last run left, which no one else gets until it is given back."""
        return self._idle.pop(key, None)

    def give_back(self, key: str, directory: Directory) -> None:
        self.forget(key)
        self._idle[key] = directory
        trees = [idle.known.tree for idle in self._idle.values()]
        size, paths = sum(tree.size for tree in trees), sum(len(tree.entries) for tree in trees)
        for oldest, tree in zip(list(self._idle)[:-1], trees, strict=False):
            if len(self._idle) <= MAX_KEPT and size <= MAX_KEPT_BYTES and paths <= MAX_KEPT_PATHS:
                break
            size, paths = size - tree.size, paths - len(tree.entries)
            self.forget(oldest)

    def forget(self, key: str) -> None:
        if directory := self.take(key):
            self.discard(directory)

    def discard(self, directory: Directory) -> None:
        try:
            os.rmdir(directory.path)  # most are empty, and need no thread
        except OSError:
            task = asyncio.create_task(in_thread(lambda: _remove(directory.path)))
            self._removals.add(task)
            task.add_done_callback(self._removals.discard)

    def _claim_folder(self) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        while self._lock is None:  # another process's sweep may take the folder before it is locked
            self._folder = self._root / f"{_PREFIX}{secrets.token_hex(6)}"
            self._folder.mkdir(0o700)
            self._lock = _try_lock(self._folder)

    def _sweep(self) -> None:
        for folder in self._root.glob(f"{_PREFIX}*"):
            with suppress(OSError):  # another user's
                if (lock := _try_lock(folder)) is not None:
                    try:
                        _remove(folder)
                    finally:
                        os.close(lock)


def _try_lock(folder: Path) -> int | None:
    """A descriptor that holds the folder's lock, or None if another has it or the folder is gone."""
    fd = None
    with suppress(BlockingIOError, FileNotFoundError):
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        folder.stat()
        return fd
    if fd is not None:
        os.close(fd)
    return None


def _remove(path: Path) -> None:
    try:
        remove_tree(path)
    except OSError as error:
        log.warning("Could not remove %s: %s", path, error)
