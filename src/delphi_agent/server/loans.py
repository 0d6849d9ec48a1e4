"""Memory for data that exists already and must be sent, and so cannot wait for the budget."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from delphi_agent.capacity.budget import Budget, Share
from delphi_agent.capacity.plan import MB
from delphi_agent.coordination.base import Event

EVENT_OVERHEAD = 200  # the bytes of an event's objects
LEAST_OVERDRAFT = 16 * MB  # enough for the largest event


@dataclass
class _Sent:
    """An event that is being sent. All its readers share one copy, and one loan."""

    event: Event
    loan: Share | None
    readers: int = 0


class Loans:
    """Lends from the memory budget, or else from a small overdraft, which a client must pay back quickly."""

    def __init__(self, memory: Budget) -> None:
        self._memory = memory
        self.overdraft = Budget("memory_overdraft", max(LEAST_OVERDRAFT, memory.size // 8), "memory")
        self._sent: dict[object, _Sent] = {}

    @contextmanager
    def for_bytes(self, size: int) -> Iterator[list[Share | None]]:
        """Gives the loan, which is None if there was no room."""
        loan = self._lend(size)
        try:
            yield [loan]
        finally:
            if loan:
                loan.release()

    @contextmanager
    def for_events(self, events: list[Event]) -> Iterator[list[Share | None]]:
        """Gives a loan for each event, and swaps the event for the copy that other readers have."""
        # An id is unique only within a log, and the envelope names the session and the run.
        keys = [(event.id, event.envelope) if event.id else object() for event in events]
        for at, key in enumerate(keys):
            sent = self._sent.setdefault(key, _Sent(events[at], None))
            sent.loan = sent.loan or self._lend(len(sent.event.data) + EVENT_OVERHEAD)
            sent.readers += 1
            events[at] = sent.event
        try:
            yield [self._sent[key].loan for key in keys]
        finally:
            for key in keys:
                self._sent[key].readers -= 1
                if not self._sent[key].readers and (loan := self._sent.pop(key).loan):
                    loan.release()

    def _lend(self, size: int) -> Share | None:
        for budget in (self._memory, self.overdraft):
            if (share := budget.share()).try_resize(size):
                return share
        self.overdraft.refusals += 1
        return None
