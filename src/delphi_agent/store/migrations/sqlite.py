"""Migrates a SQLite store: a copy first, then one transaction. A crash leaves the old format or the new."""

import asyncio
import errno
import logging
import os
import shutil
import sqlite3
import time
from pathlib import Path

from delphi_agent.errors import ConfigError, Unavailable
from delphi_agent.store.formats import FORMAT
from delphi_agent.store.migrations import migrations_after
from delphi_agent.store.migrations.tools import SqliteDatabase
from delphi_agent.store.sqlite_file import Connection
from delphi_agent.store.sqlite_queries import BYTES_IN_USE

log = logging.getLogger(__name__)


async def migrate(path: Path, found: int) -> None:
    """The caller must have the data directory to itself."""
    started = time.monotonic()
    copy = path.with_name(f"{path.name}.format-{found}.bak")
    log.warning("Migrating %s from store format %d to %d. It is copied to %s.", path, found, FORMAT, copy)
    connection = Connection(path)
    try:
        store = SqliteDatabase(connection)
        await store.script("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
        await _make_copy(store, copy)
        # Format 1 left deleted text in free pages. This comes first, so that no crash can skip it.
        # It is also the only way to turn on auto_vacuum, which lets the file shrink later.
        await store.script("PRAGMA auto_vacuum = INCREMENTAL")
        await store.script("VACUUM; PRAGMA wal_checkpoint(TRUNCATE); BEGIN IMMEDIATE")
        for migration in migrations_after(found):
            await migration.sqlite(store)
        await store.script(f"PRAGMA user_version = {FORMAT}; COMMIT")
    except (OSError, sqlite3.Error, Unavailable) as error:
        cause = _explain(error.__cause__ or error)
        raise ConfigError(f"Cannot migrate {path}, which still has store format {found}: {cause}") from error
    finally:
        connection.db.interrupt()  # after a cancellation, a long statement may still be running
        await connection.close()
    log.warning(
        "Migrated %s to store format %d in %.1f s. Remove %s once you will not go back to the older version.",
        path,
        FORMAT,
        time.monotonic() - started,
        copy,
    )


async def _make_copy(store: SqliteDatabase, copy: Path) -> None:
    """The copy gets its name only when it is whole and on disk."""
    partial = copy.with_name(f"{copy.name}.partial")
    # These are from an earlier attempt. The older version may have changed the store since.
    for leftover in (copy, partial, copy.with_name(f"{partial.name}-journal")):
        leftover.unlink(missing_ok=True)
    # Once for the copy, and once for the write-ahead log, through which VACUUM sends the whole file.
    needed, free = 2 * await store.run(BYTES_IN_USE), shutil.disk_usage(copy.parent).free
    if free < needed:
        raise OSError(
            f"it needs {needed / 1e6:,.1f} MB of free space there, and has {free / 1e6:,.1f} MB. Make room"
        )
    try:
        partial.touch(mode=0o600)
        await store.run("VACUUM INTO ?", str(partial.absolute()))
        await asyncio.to_thread(_sync, partial)
        partial.replace(copy)
        await asyncio.to_thread(_sync, copy.parent)
    finally:
        partial.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _explain(error: BaseException) -> str:
    if getattr(error, "sqlite_errorname", "") == "SQLITE_FULL" or getattr(error, "errno", 0) == errno.ENOSPC:
        return (
            "the disk is full. Make room for twice the file's size beside it, and for once its size in the "
            "folder for temporary files, which SQLITE_TMPDIR sets."
        )
    return f"{error}."
