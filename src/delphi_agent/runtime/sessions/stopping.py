"""Asking the holder of a session to stop."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from delphi_agent.agent.turn import Stop


class StopSignal:
    """Carries an abort, a timeout or a shutdown to the task that works on a session.

    The task is cancelled only inside `interruptible`, so that a stop never cuts its clean-up short.
    """

    def __init__(self) -> None:
        self.reason: Stop | None = None
        self._task: asyncio.Task[Any] | None = None

    def stop(self, reason: Stop) -> None:
        """The first reason stands."""
        if not self.reason:
            self.reason = _fresh(reason)
            if self._task:
                self._task.cancel()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Raises the reason for the stop, if there is one already or when one comes."""
        if self.reason:
            raise _fresh(self.reason)
        task = self._task = asyncio.current_task()
        assert task
        try:
            yield
        except asyncio.CancelledError:
            if not self.reason or task.cancelling() > 1:
                raise  # somebody else has cancelled the task: the process is exiting
            raise _fresh(self.reason) from None
        finally:
            self._task = None
            if self.reason:
                task.uncancel()


def _fresh(stop: Stop) -> Stop:
    """A copy without a traceback. The stored reason must have none, or it keeps the whole run in a cycle."""
    return Stop(stop.failure_type, str(stop))
