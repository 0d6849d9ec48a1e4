"""Lets other tasks run during work that grows with a caller's input, and is usually too small to matter."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sized
from typing import Generic, TypeVar

from delphi_agent.capacity.threads import Threads
from delphi_agent.tasks import uninterrupted

T = TypeVar("T")

SLICE_SECONDS = 0.002
MANY_ITEMS = 1000

# Few, since each busy thread takes turns with the event loop. They are apart from those that wait for disks.
_threads = Threads("compute", 2, most_each=1)


async def in_thread_if_many(items: Sized, work: Callable[[], T]) -> T:
    """For work that takes a few microseconds for each item, such as each message of a history."""
    return await uninterrupted(_threads.run(work)) if len(items) > MANY_ITEMS else work()


class paced(AsyncIterator[T], Generic[T]):
    """`async for item in paced(items)` rests every few milliseconds, for as long as the loop has worked."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items = iter(items)
        self._begin_slice()

    def _begin_slice(self) -> None:
        self._began, self._pause_at = time.thread_time(), time.monotonic() + SLICE_SECONDS

    async def __anext__(self) -> T:
        if time.monotonic() > self._pause_at:
            await asyncio.sleep(time.thread_time() - self._began)
            self._begin_slice()
        try:
            return next(self._items)
        except StopIteration:
            raise StopAsyncIteration from None
