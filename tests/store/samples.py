"""Records with their required fields filled in."""

from delphi_agent.data import new_id, now_ms
from delphi_agent.llm.messages import UserMessage
from delphi_agent.store.records import AuditRow, Entry, Receipt, Run, RunState, Session


def a_session(id="s", **fields):
    given = {"tenant": "acme", "key": new_id("key"), "user_id": "user-1", "created_at": 1, "updated_at": 1}
    return Session(id=id, **given | fields)


def an_entry(seq, text="hello", suffix="a"):
    return Entry(id=f"{seq}-{suffix}", type="message", created_at=seq, message=UserMessage.of(text))


def a_state(id="run-1", status="RUNNING", **fields):
    return RunState(id=id, user_id="user-1", status=status, created_at=1, **fields)


def a_run(session, id="run-1", status="ACCEPTED"):
    place = {"tenant": session.tenant, "session_id": session.id, "session_key": session.key}
    return Run(id=id, state=a_state(id, status), **place)


def an_audit_row(id, timestamp=1, **fields):
    given = {"tenant": "acme", "user_id": "user-1", "action": "run"}
    return AuditRow(id=id, timestamp=timestamp, **given | fields)


def a_receipt(request_id, key="k", lasts=60_000):
    return Receipt(key=key, body_hash="h", request_id=request_id, session_id="s", expires_at=now_ms() + lasts)
