"""The snapshots that a process has in memory."""

import asyncio
from collections.abc import Iterator

from delphi_agent.capacity.budget import Budget, Share
from delphi_agent.capacity.file_work import in_thread
from delphi_agent.workspace.objects import Objects
from delphi_agent.workspace.packs import Packs
from delphi_agent.workspace.tree import FileInfo, Tree

MAX_KEPT = 256
UNCOUNTED_BYTES = 256 << 10  # a tree this small never waits for memory


def memory_of(tree: Tree) -> int:
    """What holding on to the tree takes of the memory budget."""
    return size if (size := tree.weight * 1000) > UNCOUNTED_BYTES else 0


class Trees:
    """Recently used snapshots. The latest stays whatever its size, so that paging through it is cheap."""

    def __init__(self, objects: Objects, memory: Budget, cache_bytes: int) -> None:
        self.memory = memory
        self._objects, self._most_weight = objects, cache_bytes // 1000
        self._kept: dict[tuple[str, str | None], Tree] = {}
        self._loading: dict[tuple[str, str], asyncio.Task[Tree]] = {}

    def packs(self, key: str) -> Packs:
        return Packs(self._objects, key)

    async def get(self, key: str, snapshot: str | None) -> Tree:
        """For a quick look. Whoever keeps the tree while waiting for something uses `hold`."""
        if snapshot is None:
            return Tree()
        tree = self._kept.get((key, snapshot)) or await asyncio.shield(self._load(key, snapshot))
        self.keep(key, tree)
        return tree

    async def hold(self, key: str, snapshot: str | None, share: Share, timeout: float | None) -> Tree:
        """Like `get`, but first waits until `share`, of the memory budget, covers the tree."""
        tree = await self.get(key, snapshot)
        if share.try_resize(size := memory_of(tree)):
            return tree
        del tree  # those who wait must not each keep one
        await share.wait_for(size, timeout)
        return await self.get(key, snapshot)

    async def listing(self, key: str, snapshot: str | None, after: str) -> Iterator[FileInfo]:
        tree = await self.get(key, snapshot)
        return await in_thread(lambda: tree.listing(after))

    def keep(self, key: str, tree: Tree) -> None:
        self._kept.pop((key, tree.id), None)
        self._kept[key, tree.id] = tree
        weight = sum(tree.weight for tree in self._kept.values())
        if weight > self._most_weight:
            # Large trees go first, so that one tenant's do not push out the many small ones of others.
            for name in sorted(list(self._kept)[:-1], key=lambda name: not memory_of(self._kept[name])):
                if weight > self._most_weight:
                    weight -= self._kept.pop(name).weight
        if len(self._kept) > MAX_KEPT:
            del self._kept[next(iter(self._kept))]

    def forget(self, key: str) -> None:
        self._kept = {name: tree for name, tree in self._kept.items() if name[0] != key}

    def _load(self, key: str, snapshot: str) -> asyncio.Task[Tree]:
        """All who ask meanwhile share one load, which goes on if some of them leave."""

        def done(task: asyncio.Task[Tree]) -> None:
            del self._loading[key, snapshot]
            if not task.cancelled():
                task.exception()  # not worth a log line if all have left

        if (key, snapshot) not in self._loading:
            task = asyncio.create_task(in_thread(lambda: self.packs(key).load(snapshot)))
            task.add_done_callback(done)
            self._loading[key, snapshot] = task
        return self._loading[key, snapshot]
