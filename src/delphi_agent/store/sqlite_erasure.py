"""Removes the last traces of deleted sessions from a SQLite store's files, when a node shuts down.

`secure_delete` overwrites a row when it is deleted. That leaves two kinds of copy: earlier versions of pages
in the write-ahead log, and now and then a fragment in a page from which SQLite once moved the row.
"""

import asyncio
import logging
import sqlite3
import time

from delphi_agent.store import sqlite_queries as sql
from delphi_agent.store.sqlite_file import Connection, is_busy

log = logging.getLogger(__name__)

EMPTY_LOG_TIMEOUT = 1.0  # seconds to wait for other processes to finish with the log
LARGEST_VACUUM = 256 << 20  # bytes; a larger file would hold up the shutdown for more than a few seconds


async def erase_traces(connection: Connection) -> None:
    """Call it just before closing the process's last connection. A failure loses no data."""
    try:
        await _empty_log(connection)
        if connection.value(sql.NEEDS_VACUUM) and connection.value(sql.BYTES_IN_USE) <= LARGEST_VACUUM:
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
    # In this mode VACUUM fails at once if another process has the file open, rather than stall its commits.
    connection.value("PRAGMA locking_mode = EXCLUSIVE")
    connection.value("PRAGMA cache_spill = ON")  # or the whole file would be held in memory
    connection.value("VACUUM")
    connection.change(sql.SET_NEEDS_VACUUM, (False,))
