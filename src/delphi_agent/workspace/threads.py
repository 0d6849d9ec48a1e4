"""Runs file work off the event loop, in threads of its own so that a long job delays nobody else's."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

# Threads start on demand. There are many so that small snapshots need not queue behind large ones.
_pool = ThreadPoolExecutor(64, "workspace")
_current = threading.local()


def checkpoint() -> None:
    """Ends the job here if its caller was cancelled. Long loops call it."""
    if getattr(_current, "cancelled", None):
        raise asyncio.CancelledError


async def in_thread(job: Callable[[], T]) -> T:
    """When this returns or raises, even by cancellation, the job has stopped touching files."""
    cancelled: list[bool] = []

    def run() -> T:
        _current.cancelled = cancelled
        checkpoint()
        return job()

    future = asyncio.get_running_loop().run_in_executor(_pool, run)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        cancelled.append(True)
        ended = asyncio.gather(future, return_exceptions=True)
        while not ended.done():
            with suppress(asyncio.CancelledError):
                await asyncio.shield(ended)
        raise


async def stream(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Makes the first piece before it returns, so that an outage is an error and not a cut-off download.

    It holds a thread only while it makes a piece, never while a slow client reads.
    """

    def take() -> bytes:
        taken = bytearray()
        while len(taken) < 1 << 18 and (piece := next(pieces, None)) is not None:
            checkpoint()
            taken += piece
        return bytes(taken)

    async def starting_with(data: bytes) -> AsyncIterator[bytes]:
        while data:
            yield data
            data = await in_thread(take)

    return starting_with(await in_thread(take))
