"""What a process keeps between runs: directories on disk, and the trees that it has loaded."""

import asyncio
import itertools
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TypeVar

from delphi_agent.capacity.disk import Disk
from delphi_agent.capacity.file_work import in_thread
from delphi_agent.folders import claim_folder, sweep_folders
from delphi_agent.tasks import cancel_all
from delphi_agent.workspace.capture import Known
from delphi_agent.workspace.cursor import remove_tree
from delphi_agent.workspace.objects import Objects
from delphi_agent.workspace.packs import Packs
from delphi_agent.workspace.restore import FileOwner
from delphi_agent.workspace.tree import FileInfo, Tree

T = TypeVar("T")
log = logging.getLogger(__name__)

MAX_KEPT = 256
MAX_KEPT_BYTES = 8 << 30
MAX_KEPT_WEIGHT = 100_000  # about 100 MB of memory
MAX_BUILDING = 4  # trees and listings at once; more threads than this starve the event loop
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
        self._loading: dict[tuple[str, str], asyncio.Task[Tree]] = {}
        self._building = asyncio.Semaphore(MAX_BUILDING)

    def packs(self, key: str) -> Packs:
        return Packs(self._objects, key)

    async def get(self, key: str, snapshot: str | None) -> Tree:
        if snapshot is None:
            return Tree()
        tree = self._kept.get((key, snapshot)) or await asyncio.shield(self._load(key, snapshot))
        self.keep(key, tree)
        return tree

    async def listing(self, key: str, snapshot: str | None, after: str) -> Iterator[FileInfo]:
        tree = await self.get(key, snapshot)
        return await self._build(lambda: tree.listing(after))

    def keep(self, key: str, tree: Tree) -> None:
        self._kept.pop((key, tree.id), None)
        self._kept[key, tree.id] = tree
        weight = sum(tree.weight for tree in self._kept.values())
        while len(self._kept) > MAX_KEPT or (weight > MAX_KEPT_WEIGHT and len(self._kept) > 1):
            weight -= self._kept.pop(next(iter(self._kept))).weight

    def forget(self, key: str) -> None:
        self._kept = {name: tree for name, tree in self._kept.items() if name[0] != key}

    def _load(self, key: str, snapshot: str) -> asyncio.Task[Tree]:
        """All who ask meanwhile share one load, which goes on if some of them leave."""

        def done(task: asyncio.Task[Tree]) -> None:
            del self._loading[key, snapshot]
            if not task.cancelled():
                task.exception()  # not worth a log line if all have left

        if (key, snapshot) not in self._loading:
            task = asyncio.create_task(self._build(lambda: self.packs(key).load(snapshot)))
            task.add_done_callback(done)
            self._loading[key, snapshot] = task
        return self._loading[key, snapshot]

    async def _build(self, job: Callable[[], T]) -> T:
        async with self._building:
            return await in_thread(job)


class Directories:
    """This process's own folder under the root.

    It is never shared, since the sandbox of a frozen or killed process may still be writing to that one's
    directories.
    """

    def __init__(self, root: Path, owner: FileOwner) -> None:
        self.owner = owner
        self._root = root.absolute()
        self._lock: int | None = None
        self._numbers = itertools.count()
        self._idle: dict[str, Directory] = {}
        self._removals: set[asyncio.Task[None]] = set()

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
        size, weight = sum(tree.size for tree in trees), sum(tree.weight for tree in trees)
        for oldest, tree in zip(list(self._idle)[:-1], trees, strict=False):
            if len(self._idle) <= MAX_KEPT and size <= MAX_KEPT_BYTES and weight <= MAX_KEPT_WEIGHT:
                break
            size, weight = size - tree.size, weight - tree.weight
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
        self._folder, self._lock = claim_folder(self._root, _PREFIX)
        self.disk = Disk("workspace_disk", self._folder)
        self.empty = self._folder / "empty"  # stands in for every workspace that has no files yet
        self.empty.mkdir(0o555)


def _remove(path: Path) -> None:
    try:
        remove_tree(path)
    except OSError as error:
        log.warning("Could not remove %s: %s", path, error)
