"""The budget of a file system. Others write to it too, so its free space is measured, not counted."""

import os
from pathlib import Path

from delphi_agent.capacity.budget import Budget, Share, current_tenant, room_to_grow
from delphi_agent.errors import DelphiError, DiskFull

PLENTY = 10 << 30  # a tenant may always write while this much is free, so that a large disk can be used up
MOST_KEPT_FREE = 1 << 30
INODE_BYTES = 4096  # the least that a file counts for
FREE_SPACE = "To free space, delete sessions or send them `prune`, which gives up their old file versions."


def disk_full() -> DiskFull:
    return DiskFull(f"This does not fit into the tenant's share of the server's disk. {FREE_SPACE}")


class Disk(Budget):
    """A tenant's shares are the files that it has on this file system."""

    def __init__(self, name: str, path: Path) -> None:
        """Blocks, as `measure` does."""
        super().__init__(name, 0, "disk space")
        self.promised = 0
        self._path = path
        self._unused = 0
        self.measure()

    def measure(self) -> None:
        """Reads the free space. It may wait for the disk, so call it in a thread."""
        stats = os.statvfs(self._path)
        self.size, unused = stats.f_blocks * stats.f_frsize, stats.f_bavail * stats.f_frsize
        if stats.f_files:  # some file systems have no fixed number of inodes
            unused = min(unused, self.size * stats.f_favail // stats.f_files)
        self._unused = unused

    @property
    def free(self) -> int:
        """What files may take. They never get the last of the disk, so that the store can still commit."""
        return self._unused - self.promised - min(self.size // 20, MOST_KEPT_FREE)

    def room(self, tenant: str, also_held: int = 0) -> int:
        """`also_held` is what the tenant has just written, and no share counts yet."""
        return _room(self.free, self.held.get(tenant, 0) + also_held)

    def room_for_text(self, tenant: str) -> int:
        """Messages may use the space that is kept from files."""
        return _room(self._unused, self.held.get(tenant, 0))

    def refusal(self, tenant: str) -> DelphiError:
        self.refusals += 1
        return disk_full()

    async def promise(self, size: int, timeout: float) -> Share:
        """Waits for room for files that are about to be written. Give it back once they are."""
        promise = _Promise(self, current_tenant.get())
        await promise.wait_for(size, timeout)
        return promise


class _Promise(Share):
    """Space that `measure` still sees as free."""

    budget: Disk

    def resize(self, amount: int) -> None:
        self.budget.promised += amount - self.amount
        super().resize(amount)


def _room(free: int, held: int) -> int:
    return max(room_to_grow(free, held), free - PLENTY)
