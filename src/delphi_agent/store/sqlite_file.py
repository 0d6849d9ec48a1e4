"""A SQLite file as an event loop can use it.

sqlite3 lets go of the GIL several times for each statement and row, and a busy loop makes a thread wait to
get it back each time. So small statements run on the loop, where they take microseconds and never wait for
a lock. A thread gets what is slow, as one statement: a COMMIT with its fsync, a large write, a long read.
"""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from delphi_agent.errors import Unavailable
from delphi_agent.store.rows import STORE_TIMEOUT

T = TypeVar("T")
Values = Sequence[Any] | Mapping[str, Any]
Job = Callable[["Connection"], Awaitable[T]]

LATE = 0.001  # seconds after which a thread may be waiting for the GIL


def unavailable(error: sqlite3.Error) -> Unavailable:
    return Unavailable(f"The SQLite store is unavailable: {error}.")


def is_busy(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


def settle(future: asyncio.Future[Any], outcome: Any) -> None:
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


def make_way(future: asyncio.Future[Any], waited: float) -> None:
    """Hands the GIL to a late thread. A loop that never idles takes it back too fast for one to wake."""
    if not future.done():
        time.sleep(0.00005)
        delay = min(max(waited / 4, LATE), 0.02)
        future.get_loop().call_later(delay, make_way, future, waited + delay)


class Connection:
    """A connection, with a thread for its slow calls. Waking that costs far less than an executor does."""

    def __init__(self, path: Path) -> None:
        self.db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        self._calls: SimpleQueue[tuple[asyncio.Future[Any], Callable[..., Any], Any] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def in_thread(self, call: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        if not self._thread:
            self._thread = threading.Thread(target=self._serve, name="sqlite", daemon=True)
            self._thread.start()
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()
        self._calls.put((future, call, args))
        loop.call_later(LATE, make_way, future, LATE)
        return future

    def _serve(self) -> None:
        while request := self._calls.get():
            self._answer(*request)
            del request  # it may be large, and the next may be long in coming

    @staticmethod
    def _answer(future: asyncio.Future[Any], call: Callable[..., Any], args: Any) -> None:
        if future.cancelled():
            return
        try:
            outcome = call(*args)
        except Exception as error:
            outcome = error
        with suppress(RuntimeError):  # the loop has closed
            future.get_loop().call_soon_threadsafe(settle, future, outcome)

    def change(self, sql: str, values: Values = ()) -> int:
        """Runs a statement, and returns the number of rows that it changed."""
        return self.db.execute(sql, values).rowcount

    def value(self, sql: str, values: Values = ()) -> Any:
        """The first column of a query's only row, or None."""
        rows = self.db.execute(sql, values).fetchall()
        return rows[0][0] if rows else None

    async def read(self, sql: str, values: Values = ()) -> Any:
        """Like `value`, for a look-up by key. Runs on the loop."""
        return await patiently(self._on_loop, sql, values)

    async def _on_loop(self, sql: str, values: Values) -> Any:
        return self.value(sql, values)

    async def scan(self, sql: str, values: Values) -> list[str]:
        """A query's `body` column of one-line JSON. To keep its order, the query needs a LIMIT."""
        joined = f"SELECT group_concat(body, char(10)) FROM ({sql})"
        lines: str | None = await patiently(self.in_thread, self.value, joined, values)
        return lines.split("\n") if lines else []

    async def close(self) -> None:
        await self.in_thread(self.db.close)
        self._calls.put(None)
        self._thread = None


async def patiently(call: Callable[..., Awaitable[T]], *args: Any) -> T:
    """Tries again while another process holds the lock. SQLite's own way to wait is to sleep in the call."""
    deadline = time.monotonic() + STORE_TIMEOUT
    while True:
        try:
            return await call(*args)
        except sqlite3.Error as error:
            if not is_busy(error) or time.monotonic() > deadline:
                raise unavailable(error) from error
        await asyncio.sleep(0.001)


class Writer:
    """Group commit: the jobs that arrive during one fsync share the next transaction."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._waiting: list[tuple[Job[Any], asyncio.Future[Any]]] = []
        self._task: asyncio.Task[None] | None = None

    def run(self, job: Job[T]) -> asyncio.Future[T]:
        """The job's result, once its changes are on disk. It runs again if another in its batch fails."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.append((job, future))
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._drain(), name="sqlite-writer")
        return future

    async def finish(self) -> None:
        """Waits for the jobs that have arrived."""
        if self._task:
            await asyncio.wait([self._task])

    async def _drain(self) -> None:
        while self._waiting:
            try:
                await self._connection.read("BEGIN IMMEDIATE")
            except Unavailable as error:
                for _, future in self._take():
                    settle(future, Unavailable(error.message))
            else:
                await self._commit(self._take())

    def _take(self) -> list[tuple[Job[Any], asyncio.Future[Any]]]:
        batch, self._waiting = self._waiting, []
        return [(job, future) for job, future in batch if not future.cancelled()]

    async def _commit(self, batch: list[tuple[Job[Any], asyncio.Future[Any]]]) -> None:
        connection = self._connection
        results = []
        try:
            for job, _ in batch:
                results.append(await job(connection))
            await connection.in_thread(connection.db.commit)
        except Exception as error:
            # Redoing the others after a rare failure is cheaper than a savepoint around every job.
            failed = [batch.pop(len(results))] if len(results) < len(batch) else batch
            for _, future in failed:
                settle(future, unavailable(error) if isinstance(error, sqlite3.Error) else error)
            self._waiting[:0] = [(job, future) for job, future in batch if not future.done()]
            with suppress(sqlite3.Error):
                await connection.in_thread(connection.db.rollback)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                settle(future, result)
