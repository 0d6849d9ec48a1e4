"""Looks into a sandbox from the host. `root` is /proc/<its first process>/root. Call these in a thread."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from delphi_agent.capacity.file_work import checkpoint
from delphi_agent.sandbox.base import WORKSPACE

PAGE = os.sysconf("SC_PAGE_SIZE")


def unlinked_bytes(root: Path) -> int:
    """The size of the workspace's files that are deleted but still open, and so still on the disk."""
    sizes = {}
    with suppress(OSError):
        device = os.stat(f"{root}{WORKSPACE}").st_dev
        for process in _processes(root):
            with suppress(OSError), os.scandir(f"{process}/fd") as descriptors:
                for descriptor in descriptors:
                    checkpoint()
                    with suppress(OSError):
                        file = descriptor.stat()
                        if file.st_dev == device and not file.st_nlink and stat.S_ISREG(file.st_mode):
                            sizes[file.st_ino] = file.st_blocks * 512
    return sum(sizes.values())


def memory_used(root: Path) -> int:
    """What the processes hold apart from files, and the files that are kept in memory."""
    used = 0
    for process in _processes(root):
        with suppress(OSError), open(f"{process}/statm", "rb", 0) as file:
            _, resident, shared, *_ = map(int, file.read().split())
            used += (resident - shared) * PAGE
    for folder in ("tmp", "dev/shm"):
        with suppress(OSError):
            stats = os.statvfs(root / folder)
            used += (stats.f_blocks - stats.f_bfree) * stats.f_frsize
    return used


def _processes(root: Path) -> list[str]:
    with suppress(OSError):
        return [f"{root}/proc/{name}" for name in os.listdir(root / "proc") if name.isdigit()]
    return []
