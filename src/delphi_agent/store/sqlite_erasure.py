"""What follows a deletion in SQLite: the file shrinks, and at shutdown the last traces are removed.

`secure_delete` overwrites a row when it is deleted. That leaves two kinds of copy: earlier versions of pages
in the write-ahead log, and now and then a fragment in a page from which SQLite once moved the row.
"""

import asyncio
import logging
import sqlite3
import time
from contextlib import suppress

from delphi_agent.errors import Unavailable
from delphi_agent.store import sqlite_queries as sql
from delphi_agent.store.sqlite_file import Connection, is_busy
from delphi_agent.store.sqlite_writer import Writer

log = logging.getLogger(__name__)

EMPTY_LOG_TIMEOUT = 1.0  # seconds to wait for other processes to finish with the log
LARGEST_VACUUM = 256 << 20  # bytes; a larger file would hold up the shutdown for more than a few seconds
KEPT_FREE_PAGES = 64  # the next writes use these again, so they are not worth giving back
PAGES_AT_ONCE = 128


async def shrink(writer: Writer, other: Connection) -> None:
    """Gives the file's free pages back to the disk. What a failure leaves goes with the next deletion."""

    def give_back_some(connection: Connection) -> int:
        free = int(connection.value("PRAGMA freelist_count"))
        for _ in range(min(free, PAGES_AT_ONCE)):  # through sqlite3, each call frees only one page
            connection.change("PRAGMA incremental_vacuum(1)")
        return free - int(connection.value("PRAGMA freelist_count"))

    with suppress(Unavailable, sqlite3.Error):
        if await other.read("PRAGMA freelist_count") > KEPT_FREE_PAGES:
            while await writer.run(give_back_some, sql.DROPPED_AT_ONCE, frees_space=True) == PAGES_AT_ONCE:
                pass
            await _empty_log(other)  # the file is cut when the log is copied into it


async def erase_traces(connection: Connection) -> None:
    """Call it just before closing the process's last connection. A failure loses no data."""
    try:
        await _empty_log(connection)
        await connection.in_thread(_vacuum, connection)
    except sqlite3.Error as error:
        if not is_busy(error):  # another process has the file open, and does this when it shuts down
            log.warning("Traces of deleted sessions may stay in the SQLite store for now: %s.", error)


async def _empty_log(connection: Connection) -> None:
    """SQLite removes the log by itself only when no other process has the file open."""
    deadline = time.monotonic() + EMPTY_LOG_TIMEOUT
    while time.monotonic() < deadline:
        busy = await connection.in_thread(connection.value, "PRAGMA wal_checkpoint(TRUNCATE)")
        if not busy:
            return
        await asyncio.sleep(0.01)


def _vacuum(connection: Connection) -> None:
    if not connection.value(sql.NEEDS_VACUUM) or connection.value(sql.BYTES_IN_USE) > LARGEST_VACUUM:
        return
    # In this mode VACUUM fails at once if another process has the file open, rather than stall its commits.
    connection.value("PRAGMA locking_mode = EXCLUSIVE")
    connection.value("PRAGMA cache_spill = ON")  # or the whole file would be held in memory
    connection.value("VACUUM")
    connection.change(sql.SET_NEEDS_VACUUM, (False,))
