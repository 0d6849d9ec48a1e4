"""Helpers for asyncio tasks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from delphi_agent.errors import DelphiError

T = TypeVar("T")
log = logging.getLogger(__name__)


async def uninterrupted(work: Coroutine[Any, Any, T], then: Callable[[T], None] | None = None) -> T:
    """Finishes `work` even if the caller is cancelled meanwhile, and passes the cancellation on after it.

    `then` gets the result either way, in the caller's own task.
    """
    task = asyncio.create_task(work)
    cancelled = None
    while not task.done():
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError as error:
            cancelled = error
        except Exception:
            break
    try:
        if then and not task.exception():
            then(task.result())
        if cancelled:
            raise cancelled from task.exception() or cancelled.__cause__
        return task.result()
    finally:
        del (
            task,
            cancelled,
        )  # an error's traceback holds this frame, and that cycle would keep the callers'


async def resolved(value: T | Awaitable[T]) -> T:
    """What a user's function gave, whether it is async or not."""
    return await value if isinstance(value, Awaitable) else value


def is_cancellation(error: BaseException) -> bool:
    """Whether this task is being cancelled. A user's code can let a CancelledError of its own escape."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and bool(task and task.cancelling())


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancels the tasks and waits until they have cleaned up."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Background:
    """Tasks that nobody awaits. Their failures are logged, and those of the loops show in health."""

    def __init__(self) -> None:
        self.faults: dict[str, str | None] = {}  # by loop: why its last round failed, if it did
        self.jobs: set[asyncio.Task[Any]] = set()
        self._loops: list[asyncio.Task[None]] = []

    def repeat(self, name: str, round_: Callable[[], Awaitable[None]]) -> None:
        self.faults[name] = None
        self._loops.append(asyncio.create_task(self._repeat(name, round_), name=name))

    async def _repeat(self, name: str, round_: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await round_()
                self.faults[name] = None
            except Exception as error:
                if not self.faults[name]:
                    _report(name, error)
                self.faults[name] = str(error) or repr(error)
                await asyncio.sleep(0.1)

    def spawn(self, job: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(job)
        self.jobs.add(task)
        task.add_done_callback(self._done)
        return task

    def _done(self, task: asyncio.Task[Any]) -> None:
        self.jobs.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _report("A background job", error)

    async def close(self) -> None:
        await cancel_all(self.jobs)
        await cancel_all(self._loops)


def _report(name: str, error: BaseException) -> None:
    expected = isinstance(error, DelphiError)  # such as Unavailable, whose message says it all
    log.error("%s failed: %s", name, error, exc_info=None if expected else error)
