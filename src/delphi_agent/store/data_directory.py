"""The locks on a data directory that holds a SQLite store. The kernel frees them when a process dies."""

import asyncio
import fcntl
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import IO

from delphi_agent.errors import ConfigError

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.02
QUIET_RETRIES = 50  # an ordinary start holds the lock for far less than this many


@contextmanager
def lock_for_use(directory: Path, shared: bool, refusal: str) -> Iterator[None]:
    """The lock that a node of any version holds while it runs. Raises ConfigError(refusal) if it is taken."""
    with _open(directory, "lock") as file:
        if not _try_lock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX):
            raise ConfigError(refusal)
        yield


@asynccontextmanager
async def lock_for_start(directory: Path) -> AsyncIterator[None]:
    """Lets nodes start one at a time, so that the others wait while the first one migrates the store."""
    with _open(directory, "start.lock") as file:
        retries = 0
        while not _try_lock(file, fcntl.LOCK_EX):
            retries += 1
            if retries == QUIET_RETRIES:
                log.warning("Waiting for another node, which is migrating the store in %s.", directory)
            await asyncio.sleep(RETRY_SECONDS)
        yield


def _open(directory: Path, name: str) -> IO[str]:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return (directory / name).open("w")
    except OSError as error:
        raise ConfigError(f"PI_DATA_DIR: {directory} cannot be used: {error.strerror}.") from None


def _try_lock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
