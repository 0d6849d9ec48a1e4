"""Folders that belong to one process each. A lock on a folder says that its process lives."""

import fcntl
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def claim_folder(root: Path, prefix: str) -> tuple[Path, int]:
    """A new folder, and the descriptor that holds its lock."""
    root.mkdir(parents=True, exist_ok=True)
    while True:  # another process's sweep may take the folder before it is locked
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=root))
        if (lock := _try_lock(folder)) is not None:
            return folder, lock


def sweep_folders(root: Path, prefix: str, remove: Callable[[Path], None]) -> None:
    """Removes the folders of processes that died."""
    for folder in root.glob(f"{prefix}*"):
        with suppress(OSError):  # another user's
            if (lock := _try_lock(folder)) is not None:
                try:
                    remove(folder)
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
