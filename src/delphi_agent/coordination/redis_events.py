"""Events as Redis holds and publishes them.

Lua's numbers cannot hold an event id, so scripts count in ticks: `ms * 1000 + seq`, which follows Redis's
clock in microseconds. The events of one batch have consecutive ticks.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from delphi_agent.coordination.base import SEQ_BITS, SEQ_MASK, Draft, Event, new_event

Entry = Sequence[Any]  # from lua/read.lua: an id, the packed events, and whether a break comes before them

_SEPARATOR = b"\0"  # safe, because JSON escapes control characters
_SAME_ENVELOPE = b"\1"  # stands for the envelope of the event before


def id_of(tick: int) -> int:
    return tick // 1000 << SEQ_BITS | tick % 1000


def tick_of(event_id: int) -> int:
    seq = event_id & SEQ_MASK
    return (event_id >> SEQ_BITS) * 1000 + (seq if seq < 1000 else 999)


def pack(run_id: str, drafts: Sequence[Draft]) -> bytes:
    parts = [run_id.encode()]
    shared = None
    for name, envelope, data in drafts:
        parts += (name.encode(), _SAME_ENVELOPE if envelope is shared else envelope, data)
        shared = envelope
    return _SEPARATOR.join(parts)


def numbered(run_id: str, drafts: Sequence[Draft], last_tick: int) -> list[Event]:
    events = []
    tick = last_tick - len(drafts)
    for name, envelope, data in drafts:
        tick += 1
        events.append(new_event(Event, (id_of(tick), name, run_id, envelope, data)))
    return events


def unpack(packed: bytes, last_tick: int) -> list[Event]:
    run_id, *parts = packed.split(_SEPARATOR)
    drafts = []
    shared = b""
    for name, envelope, data in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        if envelope != _SAME_ENVELOPE:
            shared = envelope
        drafts.append((name.decode(), shared, data))
    return numbered(run_id.decode(), drafts, last_tick)


def unpack_entry(entry: Entry) -> list[Event]:
    return unpack(entry[1], _last_tick(entry))


def unbroken(entries: Sequence[Entry], start: int, ends_in_break: bool) -> Sequence[Entry]:
    """Cuts the entries that were read from `start` so that they span no break.

    If a break directly follows the event at `start`, that event is left out and the entries after the break
    are returned. A reader that finds the event at its cursor missing knows that it may have lost some.
    """
    if entries and id_of(_last_tick(entries[0])) == start:
        break_follows = entries[1][2] if len(entries) > 1 else ends_in_break
        if break_follows:
            entries = entries[1:]
    return [*entries[:1], *takewhile(lambda entry: not entry[2], entries[1:])]


def _last_tick(entry: Entry) -> int:
    ms, seq = entry[0].split(b"-")
    return int(ms) * 1000 + int(seq)
