"""The objects seam, and its adapter for a directory."""

import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from delphi_agent.errors import Unavailable


class Objects(Protocol):
    """Immutable objects of a few MB, in flat folders. Calls block, and raise `Unavailable` when they fail."""

    def put(self, folder: str, name: str, data: bytes | bytearray) -> None:
        """Durable when it returns. No name is written twice."""

    def get(self, folder: str, name: str, start: int, end: int) -> memoryview: ...

    def names(self, folder: str) -> list[str]: ...

    def copy(self, source: str, target: str, names: Collection[str]) -> None:
        """Copies objects between folders. Each copy appears whole, and is durable when this returns."""

    def delete(self, folder: str, names: Collection[str]) -> None:
        """Names that don't exist are passed over."""


class DirectoryObjects:
    """Uses the file system directly, since obstore's local store never syncs what it writes."""

    def __init__(self, root: Path) -> None:
        self._root = root.absolute()

    def put(self, folder: str, name: str, data: bytes | bytearray) -> None:
        with self._writing(folder) as path, open(f"{path}/{name}", "xb") as file:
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

    def copy(self, source: str, target: str, names: Collection[str]) -> None:
        with self._writing(target) as path:
            for name in names:
                original = f"{self._root}/{source}/{name}"
                try:
                    os.link(original, f"{path}/{name}")
                except OSError:  # some network file systems have no hard links
                    partial = shutil.copyfile(original, f"{path}/partial-{secrets.token_hex(8)}")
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
        with _translated():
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
