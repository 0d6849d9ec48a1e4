"""Receiving an upload into a temporary file, so that a slow client holds no thread."""

import errno
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import IO

from delphi_agent.capacity.file_work import in_thread
from delphi_agent.errors import DiskFull, Unavailable
from delphi_agent.tasks import uninterrupted
from delphi_agent.workspace.directories import Directories
from delphi_agent.workspace.tree import BLOCK


@asynccontextmanager
async def received(
    directories: Directories, body: AsyncIterator[bytes], count: Callable[[int], None]
) -> AsyncIterator[IO[bytes]]:
    """The body, in a file that counts against its tenant's share of the disk. `count` may raise to refuse."""
    disk, pending = directories.disk, bytearray()
    file: IO[bytes] | None = None

    def write() -> None:
        nonlocal file
        with _translated():
            file = file or directories.temporary_file()
            file.write(pending)
            file.flush()
            disk.measure()

    async def flush() -> None:
        if len(pending) > share.room:
            await directories.make_room(share.amount + len(pending))
        if not share.try_resize(share.amount + len(pending)):
            raise _disk_full()
        await in_thread(write)
        pending.clear()

    def close() -> None:
        with suppress(OSError):  # after a failed write, closing tries that write again
            if file:
                file.close()
        disk.measure()

    with disk.share() as share:
        try:
            async for data in body:
                count(len(data))
                pending += data
                if len(pending) >= BLOCK:
                    await flush()
            await flush()
            assert file
            yield file
        finally:
            await uninterrupted(in_thread(close))  # freeing a large file takes a while


def _disk_full() -> DiskFull:
    return DiskFull("The server's disk has no room for this upload now. Nothing was changed.")


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise _disk_full() from error
        raise Unavailable(f"The upload could not be kept: {error.strerror}") from error
