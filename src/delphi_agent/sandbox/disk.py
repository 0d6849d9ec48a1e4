"""The disk limits. Few hosts have quotas for a folder, so workspaces are watched instead."""

import asyncio
import contextvars
import os
import stat
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from delphi_agent.capacity.budget import Share, current_tenant
from delphi_agent.capacity.disk import INODE_BYTES, PLENTY, Disk
from delphi_agent.capacity.file_work import checkpoint, in_thread
from delphi_agent.sandbox.base import in_megabytes, sandbox_threads
from delphi_agent.sandbox.inside import unlinked_bytes

FASTEST_WRITES = (os.cpu_count() or 1) * (8 << 30)  # bytes per second, with a wide margin
SHORTEST_PAUSE, LONGEST_PAUSE = 0.005, 0.1
SMALL_GROWTH = 1 << 20  # of a workspace, which is allowed however short the disk is
FEW_FILES = 2000  # that a walk goes through in a moment
SHARE_USED = "The server's disk is short, and this tenant has its full share of it."
DISK_SHORT = f"Stopped. {SHARE_USED} Delete some files, or run less at a time."


def over_limit(limit: int) -> str:
    return f"Stopped at the workspace's disk limit of {in_megabytes(limit)}. Delete some files."


def file_too_long(most: int) -> str:
    return f"Stopped. The server's disk is short, so no file may be longer than {in_megabytes(most)} for now."


class _Gauge:
    """Reads a disk's free space for all its meters, more often as it gets short."""

    def __init__(self, disk: Disk) -> None:
        self.meters: dict[DiskMeter, asyncio.Event] = {}  # each with the event that wakes its sandbox
        self._written = 0
        self._free = disk.free
        self._task: asyncio.Task[None] | None = None

    def written(self, disk: Disk) -> int:
        """The sum of all falls in the free space. No workspace has grown by much more."""
        free = disk.free
        self._written += max(self._free - free, 0)
        self._free = free
        return self._written

    def start(self, disk: Disk) -> None:
        if not self._task:
            self._task = asyncio.create_task(self._run(disk), context=contextvars.Context())

    def stop_if_unused(self) -> None:
        if self._task and not self.meters:
            self._task.cancel()
            self._task = None

    async def _run(self, disk: Disk) -> None:
        while True:
            await asyncio.sleep(min(max(disk.free / FASTEST_WRITES, SHORTEST_PAUSE), LONGEST_PAUSE))
            before = disk.free
            with suppress(OSError):
                await sandbox_threads.run(disk.measure)
            if disk.free != before:
                for meter, wake in self.meters.items():
                    if meter.worth_a_walk():
                        wake.set()


_gauges: WeakKeyDictionary[Disk, _Gauge] = WeakKeyDictionary()


class _Walk(NamedTuple):
    size: int
    new: int  # the part of it that has changed since the sandbox started
    whole: bool  # whether every folder could be read
    files: int


class DiskMeter:
    """Walks a workspace only now and then, or when its file system has grown by enough to matter."""

    def __init__(self, workspace: Path, limit: int, share: Share) -> None:
        assert isinstance(share.budget, Disk)
        self._workspace, self._limit, self._share, self._disk = workspace, limit, share, share.budget
        self._gauge = _gauges.get(self._disk) or _gauges.setdefault(self._disk, _Gauge(self._disk))
        self._small = min(SMALL_GROWTH, self._disk.size // 1000)
        self._size: int | None = None  # at the last walk
        self._written = self._gauge.written(self._disk)  # at the last walk
        self._grown_while_short = 0
        self._began = time.time()
        self._due = time.monotonic() + 1
        self._lock = asyncio.Lock()
        self._overdrawn = False
        self._worth_a_pause = True

    @property
    def overdrawn(self) -> bool:
        """Whether commands took more of the disk than their tenant may have, and it has not come back."""
        return self._overdrawn and self._share.room < 0

    @property
    def largest_file(self) -> int:
        """The size that no file of a new command may pass."""
        return min(self._limit, self._share.amount + max(self._share.room, self._small))

    @property
    def should_pause(self) -> bool:
        """Whether commands could fill the disk during a walk.

        A workspace that takes long to walk and was not growing is spared: the writes are probably another's.
        """
        return self._near_the_end and self._worth_a_pause

    def watch(self, wake: asyncio.Event) -> None:
        self._gauge.meters[self] = wake
        self._gauge.start(self._disk)

    def unwatch(self) -> None:
        self._gauge.meters.pop(self, None)
        self._gauge.stop_if_unused()

    def worth_a_walk(self) -> bool:
        growth = self._growth
        may_be_over = growth > 0 and (self._size or self._share.amount) + growth > self._limit
        return may_be_over or self._near_the_end or time.monotonic() > self._due

    async def read_free_space(self) -> None:
        """Goes after a command. Where there is plenty, the gauge's last reading will do."""
        if self._disk.free < PLENTY + self._limit:
            await sandbox_threads.run(self._disk.measure)

    async def reason_to_stop(self, find_root: Callable[[], Awaitable[Path | None]]) -> str | None:
        """None for a workspace that is too large but not growing, so that a command can tidy it."""
        async with self._lock:
            if not self.worth_a_walk():
                return None
            root, began, before = await find_root(), time.monotonic(), self._size or self._share.amount
            written = self._gauge.written(self._disk)
            size, new, whole, files = await self._walk(root)
            if not whole:
                size = new = max(size, before + self._growth)  # a command has hidden a folder from us
            # The share of a workspace that was never walked is counted in another way.
            grown = size - before if self._size is not None else min(size - before, new)
            self._size, self._written = size, written
            self._due = began + max(1, 20 * (time.monotonic() - began))
            self._share.resize(size)
            self._worth_a_pause = files <= FEW_FILES or grown > self._small
            self._grown_while_short = max(self._grown_while_short + grown, 0) if self._share.room < 0 else 0
            self._overdrawn = self._grown_while_short > self._small
            if grown > 0 and size > self._limit:
                return over_limit(self._limit)
            return DISK_SHORT if grown > 0 and self._overdrawn else None

    @property
    def _near_the_end(self) -> bool:
        """Whether as much has been written since the last walk as the tenant has room for."""
        return self._growth > max(self._share.room, self._small)

    @property
    def _growth(self) -> int:
        return self._gauge.written(self._disk) - self._written

    async def _walk(self, root: Path | None) -> _Walk:
        def walk() -> _Walk:
            size, new, whole, files = _measure(self._workspace, self._began)
            unlinked = unlinked_bytes(root) if root else 0
            self._disk.measure()
            return _Walk(size + unlinked, new + unlinked, whole, files)

        # Under a name of its own, or a tenant could hold up its meters with other file work.
        token = current_tenant.set(f"{self._share.tenant} (disk meter)")
        try:
            return await in_thread(walk)
        finally:
            current_tenant.reset(token)


def _measure(root: Path, since: float) -> _Walk:
    size, new, whole, files, folders = 0, 0, True, 0, [str(root)]
    while folders:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    checkpoint()
                    files += 1
                    with suppress(FileNotFoundError):
                        stats = entry.stat(follow_symlinks=False)
                        size += (taken := _size_of(stats))
                        new += taken if stats.st_ctime >= since else 0
                        if stat.S_ISDIR(stats.st_mode):
                            folders.append(entry.path)
        except FileNotFoundError:
            continue
        except OSError:
            whole = False
    return _Walk(size, new, whole, files)


def _size_of(stats: os.stat_result) -> int:
    """Holes don't count, empty files do, and a file with several names counts once."""
    names = 1 if stat.S_ISDIR(stats.st_mode) else max(stats.st_nlink, 1)
    return max(stats.st_blocks * 512, INODE_BYTES) // names
