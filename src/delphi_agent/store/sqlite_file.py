"""A SQLite file as an event loop can use it.

Any statement may have to wait for the disk, so each connection runs its statements in a thread of its own.
But sqlite3 lets go of the GIL several times for each statement and row, and a busy loop makes the thread wait
to get it back each time. So the loop stands aside for a call that should take microseconds, and goes on with
its other work if the call has not ended within a millisecond.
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

from delphi_agent.capacity.budget import Budget
from delphi_agent.errors import Unavailable
from delphi_agent.store.rows import STORE_TIMEOUT

T = TypeVar("T")
Values = Sequence[Any] | Mapping[str, Any]

HEAD_START_SECONDS = 0.001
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


class _Call:
    """A function on its way to a connection's thread, and its outcome on the way back."""

    __slots__ = ("args", "ended", "function", "future", "outcome")

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        self.function, self.args = function, args
        self.outcome: Any = None
        self.future: asyncio.Future[Any] | None = None  # set once the loop has gone on without the outcome
        self.ended = threading.Lock()  # held until there is an outcome
        self.ended.acquire()

    def run(self) -> None:
        if not (self.future and self.future.cancelled()):
            try:
                self.outcome = self.function(*self.args)
            except Exception as error:
                self.outcome = error

    def report(self) -> None:
        self.ended.release()
        if future := self.future:
            with suppress(RuntimeError):  # the loop has closed
                future.get_loop().call_soon_threadsafe(settle, future, self.outcome)


class Connection:
    """A connection, with a thread for its calls. Waking that costs far less than an executor does."""

    def __init__(self, path: Path) -> None:
        """Opens the file, so call it in a thread."""
        self.db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._sent = self._served = 0
        self._turns = Budget("sqlite_scans", 1, "store")  # so that tenants take turns at long reads
        self._thread: threading.Thread | None = None

    def in_thread(self, function: Callable[..., T], *args: Any, quick: bool = False) -> asyncio.Future[T]:
        """`quick` says that the call should take microseconds, and is worth standing aside for."""
        if not self._thread:
            self._thread = threading.Thread(target=self._serve, name="sqlite", daemon=True)
            self._thread.start()
        loop, call = asyncio.get_running_loop(), _Call(function, args)
        future: asyncio.Future[T] = loop.create_future()
        # A thread that is still at an earlier call may be stuck on the disk, and is not waited for again.
        stand_aside = quick and self._served == self._sent
        self._sent += 1
        self._calls.put(call)
        if not (stand_aside and call.ended.acquire(timeout=HEAD_START_SECONDS)):
            call.future = future
            if call.ended.locked():  # otherwise it has ended just now, perhaps without seeing the future
                loop.call_later(LATE, make_way, future, LATE)
                return future
        settle(future, call.outcome)
        return future

    def _serve(self) -> None:
        while call := self._calls.get():
            call.run()
            self._served += 1
            call.report()
            del call  # it may be large, and the next may be long in coming

    def change(self, sql: str, values: Values = ()) -> int:
        """Runs a statement, and returns the number of rows that it changed. For use in the thread."""
        return self.db.execute(sql, values).rowcount

    def value(self, sql: str, values: Values = ()) -> Any:
        """The first column of a query's only row, or None. For use in the thread."""
        rows = self.db.execute(sql, values).fetchall()
        return rows[0][0] if rows else None

    async def read(self, sql: str, values: Values = ()) -> Any:
        """Like `value`, for a look-up by key."""
        return await patiently(lambda: self.in_thread(self.value, sql, values, quick=True))

    async def scan(self, sql: str, values: Values) -> list[str]:
        """A query's `body` column of one-line JSON. To keep its order, the query needs a LIMIT."""
        joined = f"SELECT group_concat(body, char(10)) FROM ({sql})"
        with await self._turns.take(timeout=None):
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
