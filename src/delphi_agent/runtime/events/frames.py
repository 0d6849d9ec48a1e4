"""The forms of an event: its id, its envelope, and its frame on the wire."""

import re
from functools import lru_cache

import orjson
from pydantic_core import to_json

from delphi_agent.coordination.base import SEQ_BITS, SEQ_MASK, Draft, Event
from delphi_agent.data import Record, iso, now_ms
from delphi_agent.errors import BadRequest
from delphi_agent.protocol import events
from delphi_agent.store.records import RunState

RUN_ENDINGS = ("run_completed", "run_failed")


def parse_id(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,15})-([0-9]{1,20})", text)
    if not found:
        raise BadRequest("The cursor must be an event's id, such as 1700000000000-0.")
    return int(found[1]) << SEQ_BITS | min(int(found[2]), SEQ_MASK)


def envelope_of(tenant: str, user: str, session_id: str, run_id: str | None) -> bytes:
    """The JSON members that all events of one agent share. They are encoded once, and spliced into frames."""
    ids = {"runId": run_id, "tenantId": tenant, "namespace": tenant, "userId": user}
    return orjson.dumps({**ids, "sessionId": session_id, "subagentId": None})[1:-1]


def with_subagent(envelope: bytes, subagent_id: str) -> bytes:
    return envelope.removesuffix(b"null") + orjson.dumps(subagent_id)


def draft(envelope: bytes, event: Record) -> Draft:
    """An event that is ready to be appended to a log."""
    return events.EVENT_NAMES[type(event)], envelope, to_json(event)


def unlogged_event(envelope: bytes, event: Record) -> Event:
    """An event for one caller alone. It is in no log, so it has no id."""
    name, _, data = draft(envelope, event)
    return Event(0, name, "", envelope, data)


def last_event(run: RunState) -> Record:
    kind = events.RunCompleted if run.status == "COMPLETED" else events.RunFailed
    return kind.model_validate(vars(run))


def frame(event: Event) -> bytes:
    """The event as server-sent text."""
    event_id, name, _, envelope, data = event
    if not event_id:
        return _template(b"null", name, now_ms()) % (envelope, data)
    seq = event_id & SEQ_MASK
    return _logged_template(event_id >> SEQ_BITS, name) % (seq, seq, envelope, data)


@lru_cache(64)  # the events of one tick share their millisecond
def _logged_template(ms: int, name: str) -> bytes:
    return b"id: %d-%%d\n" % ms + _template(b'"%d-%%d"' % ms, name, ms)


def _template(event_id: bytes, name: str, ms: int) -> bytes:
    form = b'event: %s\ndata: {"eventId":%s,"name":"%s",%%s,"timestamp":"%s","data":%%s}\n\n'
    return form % (name.encode(), event_id, name.encode(), iso(ms).encode())
