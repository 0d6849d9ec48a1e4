"""Group commit: the writes that arrive during one fsync share the next transaction."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from delphi_agent.errors import Unavailable
from delphi_agent.store.sqlite_file import Connection, patiently, settle, unavailable
from delphi_agent.store.sqlite_reserve import Reserve

T = TypeVar("T")

SMALL_BYTES = 64 << 10  # a job that writes no more than this is quick, and never waits behind large ones
BATCH_BYTES = 1 << 20  # of large jobs, after which a transaction takes no more of them
REFILL_SECONDS = 1
# What SQLite reports for a full disk, when it writes a page or extends its index of the log.
_DISK_FULL = ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_FSYNC")


class _Job(NamedTuple):
    work: Callable[[Connection], Any]
    size: int
    frees_space: bool
    future: asyncio.Future[Any]


class Writer:
    """Runs jobs in transactions on one connection."""

    def __init__(self, connection: Connection, reserve: Reserve) -> None:
        self._connection, self._reserve = connection, reserve
        self._waiting: list[_Job] = []
        self._task: asyncio.Task[None] | None = None
        self._refill_at = 0.0
        self._log_restarted = False  # since the last commit

    def run(
        self, work: Callable[[Connection], T], size: int = 0, frees_space: bool = False
    ) -> asyncio.Future[T]:
        """The result of `work`, once its changes are on disk. `size` is about how many bytes it writes.

        `work` runs in the connection's thread, and runs again if another job of its batch fails.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Job(work, size, frees_space, future))
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._drain(), name="sqlite-writer")
        return future

    async def close(self) -> None:
        """Waits for the jobs that have arrived."""
        if self._task:
            await asyncio.wait([self._task])
        await self._connection.in_thread(self._reserve.close)

    async def _drain(self) -> None:
        while batch := self._take():
            await self._commit(batch)
            if not self._reserve.is_whole and time.monotonic() > self._refill_at:
                self._refill_at = time.monotonic() + REFILL_SECONDS
                await self._connection.in_thread(self._reserve.refill)

    def _take(self) -> list[_Job]:
        """All small jobs, and the smallest large ones. The rest wait, so that no transaction takes long."""
        batch, later, size = [], [], 0
        for job in sorted(self._waiting, key=lambda job: max(job.size, SMALL_BYTES)):
            if job.future.cancelled():
                continue
            if job.size <= SMALL_BYTES:
                batch.append(job)
            elif size < BATCH_BYTES:
                batch.append(job)
                size += job.size
            else:
                later.append(job)
        self._waiting = later
        return batch

    async def _commit(self, batch: list[_Job]) -> None:
        connection = self._connection
        quick = all(job.size <= SMALL_BYTES for job in batch)
        results: list[Any] = []

        def commit() -> None:
            if len(results) == len(batch):
                connection.db.commit()

        async def attempt() -> None:
            # The commit is sent at once, so that the thread need not wait for a busy loop in between.
            applied = connection.in_thread(self._apply, batch, results, quick=quick)
            committed = connection.in_thread(commit)
            await applied
            await committed

        try:
            await patiently(attempt)
        except Exception as error:
            began = connection.db.in_transaction or bool(results)
            with suppress(sqlite3.Error):
                await connection.in_thread(connection.db.rollback)
            # Redoing the others after a rare failure is cheaper than a savepoint around every job.
            at_fault = batch[len(results) : len(results) + 1] if began else []
            await self._fail(at_fault or batch, error)
            self._waiting[:0] = [job for job in batch if not job.future.done()]
        else:
            self._log_restarted = False
            for job, result in zip(batch, results, strict=True):
                settle(job.future, result)

    def _apply(self, batch: list[_Job], results: list[Any]) -> None:
        self._connection.change("BEGIN IMMEDIATE")
        for job in batch:
            results.append(job.work(self._connection))

    async def _fail(self, jobs: list[_Job], error: Exception) -> None:
        """On a full disk, deletions and small jobs are not failed but tried again, once there is room."""
        cause = error.__cause__ if isinstance(error, Unavailable) else error
        if getattr(cause, "sqlite_errorname", "") in _DISK_FULL:
            if large := [job for job in jobs if job.size > SMALL_BYTES and not job.frees_space]:
                jobs = large
            elif await self._connection.in_thread(self._make_room):
                return
        for job in jobs:
            settle(job.future, unavailable(cause) if isinstance(cause, sqlite3.Error) else error)

    def _make_room(self) -> bool:
        """Writes over the log from its start if that is possible, and otherwise uses some of the reserve."""
        with suppress(sqlite3.Error):
            if not self._log_restarted and not self._connection.value("PRAGMA wal_checkpoint(RESTART)"):
                self._log_restarted = True
                return True
        with suppress(OSError):
            return self._reserve.give_up_some()
        return False
