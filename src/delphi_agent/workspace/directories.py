"""The directories in which runs work, and the cache of those that are idle."""

import asyncio
import itertools
import logging
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from delphi_agent.capacity.disk import INODE_BYTES, Disk
from delphi_agent.capacity.file_work import in_thread
from delphi_agent.folders import claim_folder, sweep_folders
from delphi_agent.tasks import cancel_all
from delphi_agent.workspace.capture import Known
from delphi_agent.workspace.cursor import remove_tree
from delphi_agent.workspace.restore import FileOwner
from delphi_agent.workspace.tree import Tree

log = logging.getLogger(__name__)

MAX_KEPT = 256
MAX_KEPT_BYTES = 8 << 30
FREE_PER_IDLE = 8  # free bytes for each idle one, so that the cache hardly narrows any tenant's share
_PREFIX = "delphi-process-"


def disk_bytes(tree: Tree) -> int:
    """About what the tree's files take on a disk."""
    return tree.size + INODE_BYTES * len(tree.entries)


@dataclass
class Directory:
    path: Path
    known: Known = field(default_factory=lambda: Known(Tree(), {}))


class Directories:
    """This process's own folder under the root.

    It is never shared, since the sandbox of a frozen or killed process may still be writing to that one's
    directories.
    """

    def __init__(self, root: Path, owner: FileOwner, cache_bytes: int) -> None:
        """`cache_bytes` is the memory for what is known of the idle directories."""
        self.owner = owner
        self._root, self._most_weight = root.absolute(), cache_bytes // 1000
        self._lock: int | None = None
        self._numbers = itertools.count()
        self._idle: dict[str, Directory] = {}  # the one that was used longest ago first
        self._removals: dict[asyncio.Task[None], int] = {}  # with the bytes that each will free

    async def open(self) -> None:
        await in_thread(self._claim_folder)
        self._sweeping = asyncio.create_task(in_thread(lambda: sweep_folders(self._root, _PREFIX, _remove)))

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
        """Blocks."""
        return tempfile.TemporaryFile(dir=self._folder)

    def new(self) -> Directory:
        """Only names it. `create` puts it on the disk."""
        return Directory(self._folder / str(next(self._numbers)))

    def create(self, directory: Directory) -> None:
        """Blocks. The directory may exist already."""
        directory.path.mkdir(0o755, exist_ok=True)
        if self.owner:
            os.chown(directory.path, *self.owner)

    def take(self, key: str) -> Directory | None:
        """The directory that the key's last run left, which no one else gets until it is given back."""
        return self._idle.pop(key, None)

    def give_back(self, key: str, directory: Directory) -> None:
        self.forget(key)
        self._idle[key] = directory
        trees = [idle.known.tree for idle in self._idle.values()]
        size, weight = sum(tree.size for tree in trees), sum(tree.weight for tree in trees)
        for oldest, tree in zip(list(self._idle)[:-1], trees, strict=False):
            if len(self._idle) <= MAX_KEPT and size <= MAX_KEPT_BYTES and weight <= self._most_weight:
                break
            size, weight = size - tree.size, weight - tree.weight
            self.forget(oldest)

    async def make_room(self, size: int = 0) -> None:
        """Measures the disk, and removes idle directories until they are small beside its free space.

        `size` is about to be written, and of that only a part of the free space may be used.
        """
        await in_thread(self.disk.measure)
        idle = sum(disk_bytes(directory.known.tree) for directory in self._idle.values())
        free = self.disk.free + sum(self._removals.values()) - 2 * size
        while self._idle and idle * FREE_PER_IDLE > free:
            oldest = next(iter(self._idle))
            freed = disk_bytes(self._idle[oldest].known.tree)
            idle, free = idle - freed, free + freed
            self.forget(oldest)
        if size > self.disk.free // 2 and self._removals:
            await asyncio.wait(self._removals)
            await in_thread(self.disk.measure)
        self.disk.serve_lines()

    def forget(self, key: str) -> asyncio.Task[None] | None:
        directory = self.take(key)
        return self.discard(directory) if directory else None

    def discard(self, directory: Directory) -> asyncio.Task[None]:
        """Removes it in the background."""
        path = directory.path
        task = asyncio.create_task(in_thread(lambda: _remove(path)))
        self._removals[task] = disk_bytes(directory.known.tree)
        task.add_done_callback(self._removals.pop)
        return task

    def _claim_folder(self) -> None:
        self._folder, self._lock = claim_folder(self._root, _PREFIX)
        self.disk = Disk("workspace_disk", self._folder)
        self.empty = self._folder / "empty"  # stands in for every workspace that has no files yet
        self.empty.mkdir(0o555)


def _remove(path: Path) -> None:
    try:
        remove_tree(path)
    except OSError as error:
        log.warning("Could not remove %s: %s", path, error)
