"""Space that is kept for a full disk. SQLite writes before it deletes, so even freeing space needs some."""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

MOST_BYTES = 32 << 20
PORTIONS = 8  # another program that fills the disk takes what is given up, so it is given up bit by bit


class Reserve:
    """A file without a name, which goes with its process and is in no backup. Its calls block."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._whole = min(shutil.disk_usage(folder).total // 20, MOST_BYTES)
        self._size = 0
        self.refill()

    @property
    def is_whole(self) -> bool:
        return self._size == self._whole

    def refill(self) -> None:
        """Takes the space back, once the disk has enough of it."""
        with suppress(OSError):
            if sys.platform != "darwin" and shutil.disk_usage(self._folder).free > 2 * self._whole:
                os.posix_fallocate(self._file.fileno(), 0, self._whole)
                self._size = self._whole

    def give_up_some(self) -> bool:
        """False if nothing is left."""
        if not self._size:
            return False
        self._size = max(0, self._size - self._whole // PORTIONS)
        self._file.truncate(self._size)
        os.fsync(self._file.fileno())  # ext4 hands out freed blocks only once its journal has them
        return True

    def close(self) -> None:
        self._file.close()
