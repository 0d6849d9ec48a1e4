"""Gives freed memory back to the system.

glibc keeps what is freed in the middle of a heap, and each thread's heap keeps its own. After a burst of
large requests that can be half of the process, which no budget counts.
"""

import asyncio
import ctypes

TRIM_SECONDS = 1

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


async def trim_heap() -> None:
    """One round of a background loop."""
    await asyncio.sleep(TRIM_SECONDS)
    if _malloc_trim:
        await asyncio.to_thread(_malloc_trim, 0)
