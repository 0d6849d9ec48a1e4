"""Shares the processor among bulk work: whatever takes time that grows with a caller's input.

Python runs one thread at a time, so bulk work delays every stream, whether it runs on the event loop or in a
thread. It goes in short slices, and all of it together gets one core, which the tenants that have some share
equally. While several tenants are at work, it gets less of that core the busier the event loop is.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sized
from typing import Generic, Self, TypeVar

from delphi_agent.capacity.budget import current_tenant
from delphi_agent.capacity.threads import Threads
from delphi_agent.tasks import uninterrupted

T = TypeVar("T")

SLICE_SECONDS = 0.002
BURST_SECONDS = 0.05  # of work that a tenant which was idle may do without a pause
HEADROOM = 4  # other work is left this many times what it uses, since each of its steps may wait for the GIL
LEAST_PART = 0.25  # of a core, which bulk work gets however much else there is
WATCH_SECONDS = 0.1
RECOVERY = 0.05  # of a core for each round, so that a short lull does not bring the delays back
MANY_ITEMS = 1000

# Few, since each busy thread takes turns with the event loop. They are apart from those that wait for disks.
_threads = Threads("compute", 2, most_each=1)


class Pacer:
    """Keeps for each tenant the time until which it has used its share. Any thread may call `charge`."""

    def __init__(self) -> None:
        self.part = 1.0  # of a core, for all bulk work
        self.seconds_on_loop = 0.0  # of bulk work, ever
        self._lock = threading.Lock()
        self._paid_until: dict[str, float] = {}
        self._busy_until: dict[str, float] = {}  # of the tenants that are at more than quick jobs

    def charge(self, tenant: str, seconds: float) -> float:
        """Books processor time, and returns how long the tenant's work must pause."""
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

    async def watch(self, count_tenants: Callable[[], int]) -> None:
        """One round of measuring the event loop's other work."""
        began, other_work = time.monotonic(), time.thread_time() - self.seconds_on_loop
        await asyncio.sleep(WATCH_SECONDS)
        load = (time.thread_time() - self.seconds_on_loop - other_work) / (time.monotonic() - began)
        spare = 1 - HEADROOM * load if count_tenants() > 1 else 1
        self.part = min(max(spare, LEAST_PART), self.part + RECOVERY, 1)


pacer = Pacer()


class Pace:
    """One job on the event loop, such as parsing a body. A thread is no help where a parser holds the GIL."""

    def __init__(self) -> None:
        self._begin_slice()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self.is_due:  # a long last step delays the tenant's next job, and not this one
            self._charge()

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._due_at

    async def pause(self) -> None:
        """Rests if the slice is used up."""
        if self.is_due:
            await self.rest()

    async def rest(self) -> None:
        """Lets other tasks run, and waits until the tenant may go on."""
        await asyncio.sleep(self._charge())
        self._begin_slice()

    def _begin_slice(self) -> None:
        self._began, self._due_at = time.thread_time(), time.monotonic() + SLICE_SECONDS

    def _charge(self) -> float:
        worked = time.thread_time() - self._began
        pacer.seconds_on_loop += min(worked, SLICE_SECONDS)  # a longer slice may hold other tasks' work
        return pacer.charge(current_tenant.get(), worked)


class paced(AsyncIterator[T], Generic[T]):
    """`async for item in paced(items)` is a loop that keeps a `Pace`."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items, self._pace = iter(items), Pace()

    async def __anext__(self) -> T:
        if self._pace.is_due:
            await self._pace.rest()
        try:
            return next(self._items)
        except StopIteration:
            raise StopAsyncIteration from None


async def in_thread_if_many(items: Sized, work: Callable[[], T]) -> T:
    """For work that takes a few microseconds for each item, such as each message of a history."""
    return await uninterrupted(_threads.run(work)) if len(items) > MANY_ITEMS else work()
