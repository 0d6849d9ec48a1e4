"""The disk limit. Few hosts have quotas for a folder, so the workspace is watched instead."""

import asyncio
import os
import time
from pathlib import Path

from delphi_agent.sandbox.base import sandbox_threads

BLOCK = 4096  # the least that a file counts for, so that empty files add up too


class DiskMeter:
    """Walks the workspace only now and then, or when its file system has grown by enough to matter."""

    def __init__(self, workspace: Path, limit: int) -> None:
        self._workspace = workspace
        self._limit = limit
        self._size: int | None = None  # at the last walk
        self._used = self._file_system_use()  # at the last walk
        self._due = time.monotonic() + 1
        self._lock = asyncio.Lock()

    async def grew_past_limit(self) -> bool:
        """False for a workspace that is too large but not growing, so that a command can tidy it."""
        async with self._lock:
            used, began = self._file_system_use(), time.monotonic()
            growth = used - self._used
            expected = (self._size or 0) + growth
            if began < self._due and (growth <= 0 or expected <= self._limit):
                return False
            size, whole = await sandbox_threads.run(_measure, self._workspace)
            if not whole:
                size = max(size, expected)  # a command has hidden a folder from us
            grew = growth > 0 if self._size is None else size > self._size
            self._size, self._used = size, used
            self._due = began + max(1, 20 * (time.monotonic() - began))
            return grew and size > self._limit

    def _file_system_use(self) -> int:
        stats = os.statvfs(self._workspace)
        return (stats.f_blocks - stats.f_bfree) * stats.f_frsize + (stats.f_files - stats.f_ffree) * BLOCK


def _measure(root: Path) -> tuple[int, bool]:
    """The bytes under `root`, and whether every folder could be read."""
    size, whole, folders = 0, True, [str(root)]
    while folders:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    size += _size_of(entry)
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
        except FileNotFoundError:
            continue
        except OSError:
            whole = False
    return size, whole


def _size_of(entry: os.DirEntry[str]) -> int:
    """Holes don't count, and a file with several names counts once."""
    try:
        stats = entry.stat(follow_symlinks=False)
    except FileNotFoundError:
        return 0
    names = 1 if entry.is_dir(follow_symlinks=False) else max(stats.st_nlink, 1)
    return max(stats.st_blocks * 512, BLOCK) // names
