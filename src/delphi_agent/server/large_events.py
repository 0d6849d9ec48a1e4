"""The large events that are being sent. All readers of one share its data, and its cost in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from delphi_agent.capacity.budget import Budget, Share
from delphi_agent.coordination.base import Event

EVENT_OVERHEAD = 200  # the bytes of an event's objects


@dataclass
class _Kept:
    event: Event
    share: Share
    fits: bool
    readers: int = 0


class LargeEvents:
    def __init__(self, memory: Budget) -> None:
        self._memory = memory
        self._kept: dict[object, _Kept] = {}

    @contextmanager
    def sharing(self, events: list[Event]) -> Iterator[bool]:
        """Swaps each event for the copy that other readers have. Gives True if they overdraw the budget."""
        # An id is unique only within a log, and the envelope names the session and the run.
        keys = [(event.id, event.envelope) if event.id else object() for event in events]
        overdrawn = False
        for at, key in enumerate(keys):
            kept = self._kept[key] = self._kept.get(key) or self._keep(events[at])
            kept.readers += 1
            events[at], overdrawn = kept.event, overdrawn or not kept.fits
        try:
            yield overdrawn
        finally:
            for key in keys:
                kept = self._kept[key]
                kept.readers -= 1
                if not kept.readers:
                    self._kept.pop(key).share.release()

    def _keep(self, event: Event) -> _Kept:
        share, size = self._memory.share(), len(event.data) + EVENT_OVERHEAD
        fits = size <= share.room
        share.resize(size)
        return _Kept(event, share, fits)
