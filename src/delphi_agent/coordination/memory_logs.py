"""Event logs in the process, bounded one by one and in total."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Sequence
from operator import attrgetter

from delphi_agent.coordination.base import SEQ_BITS, Draft, Event, new_event
from delphi_agent.coordination.limits import LOG_AGE_MS, LOG_BYTES, LOG_TRIMMED_BYTES, page
from delphi_agent.data import now_ms

TOTAL_BYTES = 24 << 20
# The memory that CPython needs for an event and for a log, on top of their bytes.
EVENT_OVERHEAD = 200
LOG_OVERHEAD = 500


class _Log:
    """The events of one session, and the memory that they take."""

    __slots__ = ("events", "size")

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.size = LOG_OVERHEAD

    def trim(self, size: int) -> int:
        """Drops the oldest events, but never the newest, until `size` is met. Returns the bytes freed."""
        events, freed, count = self.events, 0, 0
        while self.size - freed > size and count < len(events) - 1:
            event = events[count]
            count += 1
            freed += EVENT_OVERHEAD + len(event.data)
            if event.envelope is not events[count].envelope:
                freed += len(event.envelope)
        del events[:count]
        self.size -= freed
        return freed


class MemoryLogs:
    """All event logs of a process. Past the total size, the least recently written logs are evicted."""

    def __init__(
        self, on_events: Callable[[str, int, Sequence[Event]], None], in_use: Callable[[str], bool]
    ) -> None:
        self._on_events = on_events
        self._in_use = in_use
        self._logs: OrderedDict[str, _Log] = OrderedDict()  # least recently written first
        self._size = 0
        self._last_id = 0  # one counter for all logs, so that ids still rise in a log that was evicted

    def advance(self, floor: int = 0) -> None:
        """Brings the next id up to the clock, and above `floor`."""
        self._last_id = max(self._last_id, floor, (now_ms() << SEQ_BITS) - 1)

    def end(self, name: str) -> int:
        log = self._logs.get(name)
        return log.events[-1].id if log else 0

    def write(self, name: str, run_id: str, drafts: Sequence[Draft], cursor: int = 0) -> int | None:
        """Returns the log's last id, or None if the log ends before `cursor`."""
        log = self._logs.get(name)
        if log:
            previous, _, _, shared, _ = log.events[-1]
        else:
            previous, shared = 0, None
        if previous < cursor:
            return None
        if not drafts:
            return previous
        if log:
            self._logs.move_to_end(name)
        else:
            log = self._logs[name] = _Log()
            self._size += log.size

        events = []
        size = 0
        last_id = self._last_id
        for kind, envelope, data in drafts:
            last_id += 1
            size += EVENT_OVERHEAD + len(data)
            if envelope is not shared:
                shared = envelope
                size += len(envelope)
            data = memoryview(data).tobytes()  # copy it: each result of orjson holds on to 4 KB
            events.append(new_event(Event, (last_id, kind, run_id, envelope, data)))
        self._last_id = last_id
        log.events += events
        log.size += size
        self._size += size
        if log.size > LOG_BYTES:
            self._size -= log.trim(LOG_TRIMMED_BYTES)
        if self._size > TOTAL_BYTES:
            self._evict()
        self._on_events(name, previous, events)
        return last_id

    def read(self, name: str, start: int, limit: int) -> list[Event]:
        events = self._events(name)
        first = bisect_left(events, start, key=attrgetter("id"))
        return page(events[first : first + limit], limit)

    def tail(self, name: str, limit: int) -> list[Event]:
        return page(reversed(self._events(name)), limit)

    def drop(self, name: str) -> None:
        if log := self._logs.pop(name, None):
            self._size -= log.size

    def expire(self) -> None:
        oldest = (now_ms() - LOG_AGE_MS) << SEQ_BITS
        for name in [name for name, log in self._logs.items() if log.events[-1].id < oldest]:
            if not self._in_use(name):
                self.drop(name)

    def _events(self, name: str) -> list[Event]:
        log = self._logs.get(name)
        return log.events if log else []

    def _evict(self) -> None:
        # Spare the log that was just written. Only halve a log that a run is writing, because dropping it
        # would make the next append fail.
        for _ in range(len(self._logs) - 1):
            name = next(iter(self._logs))
            if self._in_use(name):
                log = self._logs[name]
                self._size -= log.trim(log.size // 2)
                self._logs.move_to_end(name)
            else:
                self.drop(name)
            if self._size <= TOTAL_BYTES:
                return
