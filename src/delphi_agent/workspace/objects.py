"""The objects seam, and its adapter for a directory."""

import errno
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from delphi_agent.capacity.file_work import checkpoint
from delphi_agent.errors import DiskFull, Unavailable
from delphi_agent.workspace.paced import paced

PARALLEL_REQUESTS = 4  # for one job, each of which takes a thread


class Objects(Protocol):
    """Immutable objects of a few MB, in flat folders. Calls block, and raise `Unavailable` when they fail.

    A write raises `DiskFull` if there is no space, and then leaves no part of the object.
    """

    is_remote: bool  # whether each request is slow, so that few and large ones pay

    def put(self, folder: str, name: str, data: bytes | bytearray) -> None:
        """Durable when it returns. No name is written twice."""

    def get(self, folder: str, name: str, start: int, end: int) -> memoryview: ...

    def names(self, folder: str) -> list[str]: ...

    def sizes(self, folder: str) -> dict[str, int]: ...

    def copy(self, source: str, target: str, names: Collection[str]) -> None:
        """Copies objects between folders. Each copy appears whole, and is durable when this returns."""

    def delete(self, folder: str, names: Collection[str]) -> None:
        """Names that don't exist are passed over."""


class DirectoryObjects:
    """Uses the file system directly, since obstore's local store never syncs what it writes."""

    is_remote = False

    def __init__(self, root: Path) -> None:
        self._root = root.absolute()

    def put(self, folder: str, name: str, data: bytes | bytearray) -> None:
        with self._writing(folder) as path, open(f"{path}/{name}", "xb") as file, _whole(file.name):
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def get(self, folder: str, name: str, start: int, end: int) -> memoryview:
        with _translated(), open(f"{self._root}/{folder}/{name}", "rb", buffering=0) as file:
            return memoryview(os.pread(file.fileno(), end - start, start))

    def names(self, folder: str) -> list[str]:
        with _translated():
            try:
                return os.listdir(self._root / folder)
            except FileNotFoundError:
                self._root.stat()  # an unused folder is empty, but a lost root is an outage
                return []

    def sizes(self, folder: str) -> dict[str, int]:
        found = {}
        for name in paced(self.names(folder)):
            with _translated(), suppress(FileNotFoundError):
                found[name] = os.stat(f"{self._root}/{folder}/{name}").st_size
        return found

    def copy(self, source: str, target: str, names: Collection[str]) -> None:
        with self._writing(target) as path:
            for name in names:
                checkpoint()
                original = f"{self._root}/{source}/{name}"
                try:
                    os.link(original, f"{path}/{name}")
                except OSError:  # some network file systems have no hard links
                    partial = f"{path}/partial-{secrets.token_hex(8)}"
                    with _whole(partial):
                        shutil.copyfile(original, partial)
                        _sync(partial)
                        os.replace(partial, f"{path}/{name}")

    def delete(self, folder: str, names: Collection[str]) -> None:
        with _translated():
            for name in names:
                (self._root / folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            (self._root / folder).rmdir()

    @contextmanager
    def _writing(self, folder: str) -> Iterator[str]:
        """A new file survives a power cut only once the directories that lead to it are synced too."""
        path = f"{self._root}/{folder}"
        with _translated(), _unless_full():
            is_new = not os.path.isdir(path)
            if is_new:
                with suppress(FileExistsError):
                    os.mkdir(path, 0o700)
            try:
                yield path
                _sync(path)
            finally:
                if is_new:
                    _sync(self._root)


@contextmanager
def _whole(path: str) -> Iterator[None]:
    """Removes the file if writing it fails."""
    try:
        yield
    except OSError:
        with suppress(OSError):
            os.unlink(path)
        raise


@contextmanager
def _unless_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        message = "The disk that holds the snapshots is full. Prune or delete sessions to free space."
        raise DiskFull(message) from error


def _sync(path: str | Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(f"The snapshot directory failed: {error.strerror}") from error
