"""Lets other tasks run during a long loop over a caller's input."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

SLICE_SECONDS = 0.002


class paced(AsyncIterator[T], Generic[T]):
    """`async for item in paced(items)` gives the event loop a turn every few milliseconds."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items = iter(items)
        self._pause_at = time.monotonic() + SLICE_SECONDS

    async def __anext__(self) -> T:
        if time.monotonic() > self._pause_at:
            await asyncio.sleep(0)
            self._pause_at = time.monotonic() + SLICE_SECONDS
        try:
            return next(self._items)
        except StopIteration:
            raise StopAsyncIteration from None
