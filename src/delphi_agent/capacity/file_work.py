"""Runs file work off the event loop, so that a long job delays nobody else's.

A job calls `checkpoint` often, where two rules apply:

- It pauses while its tenant has had its share of the processor, by the rule of pacing.py.
- A job that turns out to be long waits for one of a few places, whose number follows the node's memory. One
  that goes through many files builds up much of it.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import TypeVar
from weakref import WeakKeyDictionary

from delphi_agent.capacity.budget import Budget, Share, current_tenant
from delphi_agent.capacity.pacing import SLICE_SECONDS, pacer
from delphi_agent.capacity.threads import Threads

T = TypeVar("T")

LONG_SECONDS = 0.05  # of work, after which a job is long
PIECE_BYTES = 256 << 10

_threads = Threads("file", most_each=16)
_current = threading.local()
_places: WeakKeyDictionary[asyncio.AbstractEventLoop, Budget] = WeakKeyDictionary()


def limit_long_jobs(places: Budget) -> None:
    """Sets the places for the long jobs of this event loop. Without it there is no limit."""
    _places[asyncio.get_running_loop()] = places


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
            pacer.charge(self._tenant, time.thread_time() - self._charged)

    def pace(self) -> None:
        now = time.thread_time()
        pause, self._charged = pacer.charge(self._tenant, now - self._charged), now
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
