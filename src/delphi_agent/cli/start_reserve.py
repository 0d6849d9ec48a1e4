"""Space that is kept for the next start. Only a server that runs can delete sessions from a full disk."""

import asyncio
import os
import shutil
from contextlib import suppress
from pathlib import Path

NAME = "start.reserve"
SIZE = 2 << 20
REFILL_SECONDS = 30


def use_if_needed(data_dir: Path) -> None:
    with suppress(OSError):
        if shutil.disk_usage(data_dir).free < SIZE:
            with (data_dir / NAME).open("r+b") as file:
                file.truncate(0)
                os.fsync(file.fileno())  # ext4 hands out freed blocks only once its journal has them


async def keep(data_dir: Path) -> None:
    """One round of a background loop."""
    await asyncio.to_thread(_refill, data_dir)
    await asyncio.sleep(REFILL_SECONDS)


def _refill(data_dir: Path) -> None:
    path = data_dir / NAME
    with suppress(OSError):
        is_whole = path.exists() and path.stat().st_size == SIZE
        if not is_whole and shutil.disk_usage(data_dir).free > 4 * SIZE:
            path.write_bytes(os.urandom(SIZE))  # zeros would take no space on a file system that compresses
