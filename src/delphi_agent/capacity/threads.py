"""Threads for one kind of work. Tenants take turns at them, where a plain pool would serve one long queue."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from delphi_agent.capacity.budget import Budget
from delphi_agent.capacity.limits import read_limits

T = TypeVar("T")

TASKS_PER_THREAD = 16  # so that all pools together leave most of a container's tasks to the sandboxes


@cache
def most_threads() -> int:
    return max(4, read_limits().tasks // TASKS_PER_THREAD)


class Threads:
    """A pool whose threads start on demand."""

    def __init__(self, name: str, most: int = 64, most_each: int | None = None) -> None:
        self._name, self._most, self._most_each = name, min(most, most_threads()), most_each
        self._pool = ThreadPoolExecutor(self._most, name)
        # A budget belongs to one event loop, and a program may run several.
        self._budgets: WeakKeyDictionary[asyncio.AbstractEventLoop, Budget] = WeakKeyDictionary()

    async def run(self, job: Callable[..., T], *args: Any) -> T:
        """If the caller is cancelled, a job that has begun goes on without it."""
        return await asyncio.shield(await self.start(job, *args))

    async def start(self, job: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Waits for the current tenant's turn, and gives the job to a thread."""
        loop = asyncio.get_running_loop()
        if loop not in self._budgets:
            self._budgets[loop] = Budget(f"{self._name}_threads", self._most, "threads", self._most_each)
        share = await self._budgets[loop].take(timeout=None)

        def finished(future: asyncio.Future[T]) -> None:
            share.release()
            if not future.cancelled():
                future.exception()  # not worth a log line if the caller has left

        future = loop.run_in_executor(self._pool, contextvars.copy_context().run, job, *args)
        future.add_done_callback(finished)
        return future
