"""The forms of an event: its id, its envelope, and its frame on the wire."""

import re
from functools import lru_cache
from typing import Any

import orjson

from delphi_agent.coordination.base import SEQ_BITS, Draft, Event
from delphi_agent.data import iso, now_ms
from delphi_agent.errors import BadRequest
from delphi_agent.store.records import RunState

RUN_ENDINGS = ("run_completed", "run_failed")
_SEQ_MASK = (1 << SEQ_BITS) - 1


def format_id(event_id: int) -> str:
    return f"{event_id >> SEQ_BITS}-{event_id & _SEQ_MASK}"


def parse_id(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,15})-([0-9]{1,20})", text)
    if not found:
        raise BadRequest("The cursor must be an event's id, such as 1700000000000-0.")
    return int(found[1]) << SEQ_BITS | min(int(found[2]), _SEQ_MASK)


def envelope(tenant: str, user: str, session_id: str, run_id: str | None) -> bytes:
    members = {"runId": run_id, "tenantId": tenant, "namespace": tenant, "userId": user}
    return orjson.dumps({**members, "sessionId": session_id, "subagentId": None})[1:-1]


def with_subagent(members: bytes, subagent_id: str) -> bytes:
    return members.removesuffix(b"null") + orjson.dumps(subagent_id)


def said(name: str, members: bytes, data: dict[str, Any]) -> Event:
    """An event for one caller alone. It is in no log, so it has no id."""
    return Event(0, name, "", members, orjson.dumps(data))


def resync(members: bytes) -> Draft:
    message = "Some events are gone. Read the session's entries to catch up."
    return "resync", members, orjson.dumps({"message": message})


def last_event(members: bytes, run: RunState) -> Draft:
    data = {"status": run.status, "usage": run.usage.model_dump()}
    if run.status == "COMPLETED":
        return (
            "run_completed",
            members,
            orjson.dumps({**data, "finalText": run.final_text, "output": run.output}),
        )
    return (
        "run_failed",
        members,
        orjson.dumps({**data, "failureType": run.failure_type, "message": run.message}),
    )


def input_required(run: RunState) -> dict[str, Any]:
    return {"requests": [request.model_dump() for request in run.pending_inputs]}


def frame(event: Event) -> bytes:
    event_id, name, _, members, data = event
    return _frame_head(event_id, name) % (members, data) if event_id else _said_head(name) % (members, data)


@lru_cache(64)  # the events of one tick share their millisecond
def _frame_head(event_id: int, name: str) -> bytes:
    text = format_id(event_id)
    return f"id: {text}\n".encode() + _template(f'"{text}"', name, event_id >> SEQ_BITS)


def _said_head(name: str) -> bytes:
    return _template("null", name, now_ms())


def _template(event_id: str, name: str, ms: int) -> bytes:
    data = f'{{"eventId":{event_id},"name":"{name}",%s,"timestamp":"{iso(ms)}","data":%s}}'
    return f"event: {name}\ndata: {data}\n\n".encode()
