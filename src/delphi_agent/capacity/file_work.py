"""Runs file work off the event loop, so that a long job delays nobody else's.

Python runs one thread at a time, so every busy thread slows the event loop. And a job that goes through many
files builds up much memory. So a job calls `checkpoint` often, where two rules apply:

- All file work together gets what the event loop leaves of one core. The busy tenants share that equally.
- A job that turns out to be long waits for one of a few places, whose number follows the node's memory.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import TypeVar
from weakref import WeakKeyDictionary

from delphi_agent.capacity.budget import Budget, Share, current_tenant
from delphi_agent.capacity.threads import Threads

T = TypeVar("T")

SLICE_SECONDS = 0.002  # of work between two looks at the clock
BURST_SECONDS = 0.05  # of work that a tenant which was idle may do without a pause
LONG_SECONDS = 0.05  # of work, after which a job is long
LOOP_WEIGHT = 2  # the event loop is left twice the time that it uses, since delays grow as a core fills up
LEAST_PART = 0.25  # of a core, which file work gets however busy the event loop is
WATCH_SECONDS = 0.1
PIECE_BYTES = 256 << 10

_threads = Threads("file", most_each=16)
_current = threading.local()
_places: WeakKeyDictionary[asyncio.AbstractEventLoop, Budget] = WeakKeyDictionary()


def limit_long_jobs(places: Budget) -> None:
    """Sets the places for the long jobs of this event loop. Without it there is no limit."""
    _places[asyncio.get_running_loop()] = places


class _Pacer:
    """Keeps for each tenant the time until which it has used its share of the core."""

    def __init__(self) -> None:
        self.part = 1.0  # of a core, for all file work
        self._lock = threading.Lock()
        self._paid_until: dict[str, float] = {}
        self._busy_until: dict[str, float] = {}  # of the tenants that are at more than quick jobs

    def charge(self, tenant: str, seconds: float) -> float:
        """Books processor time, and returns how long the tenant's threads must pause."""
        with self._lock:
            now = time.monotonic()
            idle = now - BURST_SECONDS / self.part
            self._paid_until = {name: until for name, until in self._paid_until.items() if until > idle}
            self._busy_until = {name: until for name, until in self._busy_until.items() if until > now}
            cost = seconds * len(self._busy_until.keys() | {tenant}) / self.part
            until = self._paid_until[tenant] = self._paid_until.get(tenant, idle) + cost
            if seconds > SLICE_SECONDS / 2 or until > now:
                self._busy_until[tenant] = max(until, now) + 2 * SLICE_SECONDS
            return max(0, until - now)


_pacer = _Pacer()


async def watch_loop() -> None:
    """One round of measuring how busy the event loop is."""
    began, worked = time.monotonic(), time.thread_time()
    await asyncio.sleep(WATCH_SECONDS)
    load = (time.thread_time() - worked) / (time.monotonic() - began)
    _pacer.part = max(LEAST_PART, 1 - LOOP_WEIGHT * load)


class _Job:
    """One call of `in_thread`. It is made on the event loop."""

    def __init__(self) -> None:
        self.cancelled = False
        self.next_look = 0.0
        self._loop, self._tenant = asyncio.get_running_loop(), current_tenant.get()
        self._place: Share | None = None
        self._asking: asyncio.Task[None] | None = None
        self._may_go_on: threading.Event | None = None
        self._began = self._charged = 0.0  # by the thread's own clock

    def run(self, work: Callable[[], T]) -> T:
        self._began = self._charged = time.thread_time()
        _current.job = self
        try:
            checkpoint()  # the tenant's earlier jobs may have earned it a pause
            return work()
        finally:
            _current.job = None
            _pacer.charge(self._tenant, time.thread_time() - self._charged)

    def pace(self) -> None:
        now = time.thread_time()
        pause, self._charged = _pacer.charge(self._tenant, now - self._charged), now
        if pause > 0:
            time.sleep(pause)
        if now - self._began > LONG_SECONDS:
            self.wait_for_place()
        self.next_look = time.monotonic() + SLICE_SECONDS

    def wait_for_place(self) -> None:
        if not self._may_go_on:
            self._may_go_on = threading.Event()
            self._loop.call_soon_threadsafe(self._ask_for_place, self._may_go_on)
            self._may_go_on.wait()

    def _ask_for_place(self, may_go_on: threading.Event) -> None:
        async def ask(places: Budget) -> None:
            self._place = await places.take(timeout=None)

        if self.cancelled or self._loop not in _places:
            return may_go_on.set()
        self._asking = asyncio.create_task(ask(_places[self._loop]))
        self._asking.add_done_callback(lambda _: may_go_on.set())

    def cancel(self) -> None:
        self.cancelled = True
        if self._asking:
            self._asking.cancel()

    def leave_place(self) -> None:
        if self._place:
            self._place.release()


def checkpoint(long: bool = False) -> None:
    """Ends the job here if its caller was cancelled, and pauses it while it is others' turn.

    Long loops call it. A job passes `long` before a step that takes much memory at once.
    """
    job: _Job | None = getattr(_current, "job", None)
    if job:
        if time.monotonic() > job.next_look:
            job.pace()
        if long:
            job.wait_for_place()
        if job.cancelled:
            raise asyncio.CancelledError


async def in_thread(work: Callable[[], T]) -> T:
    """When this returns or raises, even by cancellation, the job has stopped touching files."""
    job = _Job()
    future: asyncio.Future[T] = await _threads.start(job.run, work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        job.cancel()
        ended = asyncio.gather(future, return_exceptions=True)
        while not ended.done():
            with suppress(asyncio.CancelledError):
                await asyncio.shield(ended)
        raise
    finally:
        job.leave_place()
        del future  # an error's traceback holds this frame, and that cycle would keep the callers'


async def stream(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Makes the first piece before it returns, so that an outage is an error and not a cut-off download.

    It holds a thread only while it makes a piece, never while a slow client reads.
    """

    def take() -> bytes:
        taken = bytearray()
        while len(taken) < PIECE_BYTES and (piece := next(pieces, None)) is not None:
            checkpoint()
            taken += piece
        return bytes(taken)

    async def starting_with(data: bytes) -> AsyncIterator[bytes]:
        while data:
            yield data
            data = await in_thread(take)

    return starting_with(await in_thread(take))
