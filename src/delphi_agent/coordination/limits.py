"""The bounds that every coordinator keeps."""

from collections.abc import Iterable

from delphi_agent.coordination.base import Event

LOG_BYTES = 8 << 20
LOG_TRIMMED_BYTES = 7 << 20  # a full log is cut to this, so that not every append has to trim
LOG_AGE_MS = 3_600_000
PAGE_BYTES = 64 << 10  # a reader that stalls holds one page
RATE_WINDOW_MS = 60_000
LINE_AGE_MS = 3_600_000  # Redis forgets a line that nobody has joined for this long


def page(events: Iterable[Event], limit: int) -> list[Event]:
    """Cuts events to one page. Two always fit, since a reader gets its last event again with the next."""
    found: list[Event] = []
    size = 0
    for event in events:
        size += len(event.envelope) + len(event.data)
        if len(found) >= limit or (size > PAGE_BYTES and len(found) >= 2):
            break
        found.append(event)
    return found
