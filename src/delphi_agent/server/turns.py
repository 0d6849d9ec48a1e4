"""Work that must run on the event loop and grows with a request: parsing a body, or encoding a page.

A thread would not help, because the parsers hold Python's global lock. So such work is cut into short
stretches with a rest after each, and a tenant does one such job at a time.
"""

import asyncio
import time
from typing import Self

from delphi_agent.capacity.budget import Budget, Share

STRETCH_SECONDS = 0.002


class Turn:
    """One job. Inside `with`, it awaits nothing but `begin` and `pause`."""

    def __init__(self, turns: Budget) -> None:
        self._turns = turns
        self._share: Share | None = None
        self._began = time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._share:  # the last rest delays the tenant's next job, and not this one
            asyncio.get_running_loop().call_later(2 * self._worked(), self._share.release)

    async def begin(self) -> None:
        """Waits for the tenant's turn. A job that is known to be long calls it first."""
        self._share = self._share or await self._turns.take(timeout=None)
        self._began = time.perf_counter()

    async def pause(self) -> None:
        """Once the job has worked for a stretch, it rests for as long."""
        if (worked := self._worked()) > STRETCH_SECONDS:
            await asyncio.sleep(worked)
            await self.begin()

    def _worked(self) -> float:
        return min(time.perf_counter() - self._began, 0.1)  # any longer, and the process was paused
