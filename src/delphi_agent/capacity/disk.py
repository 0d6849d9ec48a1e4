"""The budget of a file system. Others write to it too, so its free space is measured, not counted."""

import os
from pathlib import Path

from delphi_agent.capacity.budget import HELD_PER_FREE, Budget

PLENTY = 10 << 30  # a tenant may always write while this much is free, so that a large disk can be used up
MOST_KEPT_FREE = 1 << 30
INODE_BYTES = 4096  # the least that a file counts for


class Disk(Budget):
    """A tenant's shares are the files that it has on this file system."""

    def __init__(self, name: str, path: Path) -> None:
        """Blocks, as `measure` does."""
        super().__init__(name, 0, "disk space")
        self._path = path
        self._free = 0
        self.measure()

    def measure(self) -> None:
        """Reads the free space. It may wait for the disk, so call it in a thread."""
        stats = os.statvfs(self._path)
        self.size, free = stats.f_blocks * stats.f_frsize, stats.f_bavail * stats.f_frsize
        if stats.f_files:  # some file systems have no fixed number of inodes
            free = min(free, self.size * stats.f_favail // stats.f_files)
        # Files never get the last of it, so that the store can still commit.
        self._free = free - min(self.size // 20, MOST_KEPT_FREE)

    @property
    def free(self) -> int:
        return self._free

    def room(self, tenant: str) -> int:
        fair = (HELD_PER_FREE * self._free - self.held.get(tenant, 0)) // (HELD_PER_FREE + 1)
        return max(fair, self._free - PLENTY)
