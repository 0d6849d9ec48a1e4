"""Events as Redis holds and publishes them.

Lua's numbers cannot hold an event id, so scripts count in ticks: `ms * 1000 + seq`, which follows Redis's
clock in microseconds. The events of one batch have consecutive ticks.
"""

from collections.abc import Sequence

from delphi_agent.coordination.base import SEQ_BITS, SEQ_MASK, Draft, Event, new_event

_SEPARATOR = b"\0"  # JSON never holds a control character as it is
_SAME_ENVELOPE = b"\1"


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


def unpack_entry(entry: Sequence[bytes]) -> list[Event]:
    ms, seq = entry[0].split(b"-")
    return unpack(entry[1], int(ms) * 1000 + int(seq))
