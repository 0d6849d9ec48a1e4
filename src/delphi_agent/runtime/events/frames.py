"""The forms of an event: its id, its envelope, and its frame on the wire."""

import re
from functools import lru_cache
from typing import Any

import orjson

from delphi_agent.coordination.base import SEQ_BITS, SEQ_MASK, Draft, Event
from delphi_agent.data import iso, now_ms
from delphi_agent.errors import BadRequest
from delphi_agent.store.records import RunState

RUN_ENDINGS = ("run_completed", "run_failed")


def parse_id(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,15})-([0-9]{1,20})", text)
    if not found:
        raise BadRequest("The cursor must be an event's id, such as 1700000000000-0.")
    return int(found[1]) << SEQ_BITS | min(int(found[2]), SEQ_MASK)


def envelope_of(tenant: str, user: str, session_id: str, run_id: str | None) -> bytes:
    ids = {"runId": run_id, "tenantId": tenant, "namespace": tenant, "userId": user}
    return orjson.dumps({**ids, "sessionId": session_id, "subagentId": None})[1:-1]


def with_subagent(envelope: bytes, subagent_id: str) -> bytes:
    return envelope.removesuffix(b"null") + orjson.dumps(subagent_id)


def unlogged_event(name: str, envelope: bytes, data: dict[str, Any]) -> Event:
    """An event for one caller alone. It is in no log, so it has no id."""
    return Event(0, name, "", envelope, orjson.dumps(data))


def resync(envelope: bytes) -> Draft:
    message = "Some events are gone. Read the session's entries to catch up."
    return "resync", envelope, orjson.dumps({"message": message})


def last_event(envelope: bytes, run: RunState) -> Draft:
    data = {"status": run.status, "usage": run.usage.model_dump()}
    if run.status == "COMPLETED":
        return (
            "run_completed",
            envelope,
            orjson.dumps({**data, "finalText": run.final_text, "output": run.output}),
        )
    return (
        "run_failed",
        envelope,
        orjson.dumps({**data, "failureType": run.failure_type, "message": run.message}),
    )


def input_required(run: RunState) -> dict[str, Any]:
    return {"requests": [request.model_dump() for request in run.pending_inputs]}


def frame(event: Event) -> bytes:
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
