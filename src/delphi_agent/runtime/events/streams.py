"""What a caller reads: a stream of events."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from delphi_agent.coordination.base import Event

HEARTBEAT_SECONDS = 15


class Stream(Protocol):
    """The answer to a chat request. Whoever gets one closes it."""

    run_id: str | None
    done: bool

    async def read(self) -> Sequence[Event]:
        """The next events, or none after 15 s of silence."""

    def close(self) -> None: ...


class DirectStream:
    """Events for the caller alone, which are in no log. They may come from a task that takes a while."""

    run_id: str | None = None

    def __init__(self, answer: Sequence[Event] | asyncio.Task[Sequence[Event]]) -> None:
        self._answer, self.done = answer, False

    async def read(self) -> Sequence[Event]:
        if not isinstance(self._answer, asyncio.Task):
            self.done = True
            return self._answer
        self.done = bool((await asyncio.wait([self._answer], timeout=HEARTBEAT_SECONDS))[0])
        return self._answer.result() if self.done else ()

    def close(self) -> None:
        self.done = True
