"""Every change to a run's state, and to the steers and the queue around it.

These functions change only the session that they are given. They read no clock and do no I/O, so a test can
drive them without a node. `runtime/__init__.py` draws the states.
"""

from collections.abc import Sequence
from typing import Any, Literal

import orjson
from pydantic_core import to_json

from delphi_agent.agent.turn import Stop
from delphi_agent.data import iso
from delphi_agent.errors import BadRequest, Conflict, Rejected, TooLarge
from delphi_agent.llm.messages import AssistantMessage, UserMessage
from delphi_agent.protocol.requests import QueueMode
from delphi_agent.protocol.runs import Answer, PendingInput, SubagentState
from delphi_agent.store.records import Compacting, Entry, Options, RunInput, RunState, Session, Steer
from delphi_agent.workspace.tree import Snapshot

MOST_QUEUED = 20
MOST_STEERS = 100
MAX_STEER_BYTES = 6 << 20  # together
MAX_ANSWER_BYTES = 1 << 20  # of all the answers to one reply
MOST_RESUMES = 3
ANSWER_TIMEOUT_MS = 24 * 3600 * 1000
HOLD_TIMEOUT_MS = 3600 * 1000

NextStep = Literal["purge", "expire_hold", "send_endings", "working", "start", "idle"]


def next_step(session: Session, now: int) -> NextStep:
    """What the scheduler has to do for this session. "working" means that some node should hold its lease."""
    if session.state != "ready":
        return "purge"
    if session.held_until and session.held_until <= now:
        return "expire_hold"
    if session.outbox:
        return "send_endings"
    if session.compacting or (session.active and session.active.status == "RUNNING"):
        return "working"
    if session.active:
        waits = not session.active.abort_requested and (session.active.waits_until or 0) > now
        return "idle" if waits else "start"
    return "start" if session.queue and not session.held_until else "idle"


# Starting


def accept(session: Session, run_id: str, user_id: str, now: int) -> RunState:
    """A new run, which is stored only once it has joined the session through `enqueue` or `activate`."""
    return RunState(
        id=run_id, user_id=user_id, status="ACCEPTED", created_at=now, ready_at=now, order=session.version
    )


def enqueue(session: Session, run: RunState, mode: QueueMode) -> None:
    """A follow-up goes last. Any other prompt was meant to take effect at once, and goes ahead of those."""
    if len(session.queue) >= MOST_QUEUED:
        raise Rejected("QUEUE_FULL", f"{MOST_QUEUED} runs are waiting in this session already.")
    run.status, run.urgent, session.held_until = "QUEUED", mode != "FOLLOWUP", None
    urgent = [queued for queued in session.queue if queued.urgent]
    session.queue.insert(len(urgent) if run.urgent else len(session.queue), run)
    if mode == "INTERRUPT":
        # The urgent runs before it are treated as if they had started: each stores its prompt, and stops.
        for work in filter(None, [session.active, session.compacting, *urgent]):
            work.abort_requested = True


def activate(session: Session, run: RunState, input: RunInput, node_id: str, now: int) -> list[Steer]:
    """Starts a new or queued run. Returns the steers that were sent before its prompt, which come first."""
    assert not session.active
    session.queue = [queued for queued in session.queue if queued.id != run.id]
    session.active, session.held_until = run, None
    session.options = merge_options(session.options, input.options)
    run.status, run.node_id = "RUNNING", node_id
    run.started_at = session.updated_at = now
    if not input.message:
        return []
    older = [steer for steer in session.steers if steer.order < run.order]
    session.steers = [steer for steer in session.steers if steer.order >= run.order]
    return older


def resume(run: RunState, node_id: str) -> list[PendingInput]:
    """Goes on with the active run after a wait or a crash. Returns the calls that nobody answered."""
    if run.status == "RUNNING":
        run.resumes += 1
    unanswered = run.pending_inputs
    for request in unanswered:
        denial = Answer(
            tool_call_id=request.tool_call_id, decision="deny", message="Nobody answered in time."
        )
        run.answers[request.tool_call_id] = denial
    run.status, run.node_id, run.pending_inputs, run.waits_until = "RUNNING", node_id, [], None
    return [] if run.abort_requested else unanswered


def needs_slot(run: RunState) -> bool:
    """A run that is taken over keeps the slot that it had, and one that only has to end needs none."""
    return run.status != "RUNNING" and not run.abort_requested


def merge_options(old: Options, new: Options) -> Options:
    changes = {key: value for key, value in new if value is not None}
    if new.provider or new.model_id:  # the two name one model, so they change together
        changes |= {"provider": new.provider, "model_id": new.model_id}
    return old.model_copy(update=changes) if changes else old


# Working


def note_reply(run: RunState, reply: AssistantMessage) -> None:
    run.turns += not reply.failed
    run.answers = {}  # they were for the previous reply, and this one may reuse a call's id


def note_subagent(run: RunState, subagent: SubagentState) -> None:
    if subagent.status == "RUNNING":
        run.subagents[subagent.subagent_id] = subagent.role
    else:
        run.subagents.pop(subagent.subagent_id, None)


def change_files(session: Session, snapshot: Snapshot, now: int) -> None:
    session.snapshot = snapshot.id
    if session.file_bytes is not None:
        session.file_bytes += snapshot.stored
    if snapshot.edited:
        now = max(now, (session.files_changed_at or 0) + 1)  # another node's clock may be ahead
        session.last_changed_snapshot = snapshot.id
        session.files_changed_at = session.snapshot_changed_at = now


def copy_files(session: Session, snapshot: str | None, changed_at: int | None, size: int) -> None:
    """Gives a new session another's files. They keep their age, since copying them is no edit."""
    session.snapshot = session.last_changed_snapshot = snapshot
    session.files_changed_at = session.snapshot_changed_at = changed_at
    session.file_bytes = size


def move_head(session: Session, target: Entry, now: int) -> None:
    session.head, session.updated_at = target.id, now
    session.snapshot, session.snapshot_changed_at = target.snapshot, target.snapshot_changed_at


def start_compacting(session: Session, node_id: str) -> None:
    session.compacting = Compacting(node_id=node_id)


def end_compacting(session: Session) -> None:
    session.compacting = None


# Steering


def add_steer(session: Session, steer_id: str, user_id: str, message: UserMessage, now: int) -> None:
    steer = Steer(id=steer_id, user_id=user_id, created_at=now, order=session.version, message=message)
    steer.size = len(to_json(message))
    steers = [*session.steers, steer]
    if len(steers) > MOST_STEERS or sum(each.size for each in steers) > MAX_STEER_BYTES:
        raise Rejected("QUEUE_FULL", "Too much steering is waiting in this session. Let a run take it first.")
    session.steers = steers


def withdraw_steer(session: Session, steer_id: str) -> bool:
    before, session.steers = session.steers, [steer for steer in session.steers if steer.id != steer_id]
    return len(session.steers) < len(before)


def take_steers(session: Session) -> list[Steer]:
    """A run that is being stopped takes none, since they may be newer than the prompt that interrupts it."""
    if abort_requested(session):
        return []
    steers, session.steers = session.steers, []
    return steers


# Waiting for input


def wait(run: RunState, requests: Sequence[PendingInput], now: int) -> None:
    run.status, run.waits_until = "WAITING", now + ANSWER_TIMEOUT_MS
    expires_at = iso(run.waits_until)
    run.pending_inputs = [request.model_copy(update={"expires_at": expires_at}) for request in requests]


def answer(run: RunState | None, responses: Sequence[Answer], now: int) -> list[tuple[PendingInput, Answer]]:
    """Takes all of the responses or none. With the last one that it waits for, the run is ready to go on."""
    if not run or run.status != "WAITING" or run.abort_requested or (run.waits_until or 0) <= now:
        raise Conflict("No call is waiting for an answer: it was answered, or it expired.", "not_waiting")
    pending = {request.tool_call_id: request for request in run.pending_inputs}
    taken = []
    for response in responses:
        if not (request := pending.pop(response.tool_call_id, None)):
            if response.tool_call_id in run.answers:
                raise Conflict(f"The call {response.tool_call_id} was answered already.", "already_answered")
            raise BadRequest(f"That toolCallId is not waiting. These are: {', '.join(pending) or 'none'}.")
        if request.kind == "approval" and not response.decision:
            raise BadRequest(f"The call {request.tool_call_id} needs a decision: allow or deny.")
        if request.kind == "tool" and response.result is None and response.decision != "deny":
            raise BadRequest(f"The call {request.tool_call_id} is for the client to run, and needs a result.")
        taken.append((request, response))
    answers = run.answers | {response.tool_call_id: response for response in responses}
    if len(orjson.dumps([each.model_dump() for each in answers.values()])) > MAX_ANSWER_BYTES:
        raise TooLarge("The answers are over 1 MiB. Send a shorter result.")
    run.answers, run.pending_inputs = answers, list(pending.values())
    if not pending:
        run.status, run.waits_until, run.ready_at = "ACCEPTED", None, now
    return taken


# Ending


def aborted() -> Stop:
    return Stop("ABORTED", "The run was aborted.")


def run_to_abort(session: Session) -> str | None:
    """The run that an abort without an id means: the active one, or else the one that is about to start."""
    if session.active or session.compacting:
        return session.active_id
    return next((run.id for run in session.queue if not run.abort_requested), None)


def abort(session: Session, run_id: str | None, now: int) -> bool:
    """Ends a queued run, or asks the active run to stop. Without an id, it asks a compaction to stop.

    Returns False if there is no such work.
    """
    if queued := next((run for run in session.queue if run.id == run_id), None):
        fail(session, queued, aborted(), now)
        return True
    work = session.active or session.compacting
    if not work or run_id != session.active_id:
        return False
    work.abort_requested = True
    return True


def abort_requested(session: Session) -> bool:
    work = session.active or session.compacting
    return bool(work and work.abort_requested)


def may_wait(session: Session) -> bool:
    """An abort may have come in since the run's last step."""
    return not abort_requested(session)


def may_complete(session: Session) -> bool:
    """An abort or a steer may have come in since the run's last step."""
    return not abort_requested(session) and not session.steers


def complete(session: Session, run: RunState, final_text: str, output: Any, now: int) -> None:
    run.status, run.final_text, run.output = "COMPLETED", final_text, output
    _move_to_outbox(session, run, now)


def fail(session: Session, run: RunState, failure: Stop, now: int) -> None:
    run.status = "ABORTED" if failure.failure_type == "ABORTED" else "FAILED"
    run.failure_type, run.message = failure.failure_type, str(failure)[:2000]
    was_active = run is session.active
    _move_to_outbox(session, run, now)
    if was_active and session.queue and failure.failure_type.startswith("WORKSPACE_SNAPSHOT_FAILED"):
        session.held_until = now + HOLD_TIMEOUT_MS  # the queued runs expect files that were not stored


def expire_hold(session: Session, now: int) -> None:
    if session.held_until and session.held_until <= now:
        message = "The files of an earlier run could not be stored, and nobody started a run within an hour."
        for run in list(session.queue):
            fail(session, run, Stop("WORKSPACE_SNAPSHOT_FAILED", message), now)


def _move_to_outbox(session: Session, run: RunState, now: int) -> None:
    run.ended_at = session.updated_at = now
    run.pending_inputs, run.answers, run.waits_until = [], {}, None
    run.resumes = min(run.resumes, MOST_RESUMES)  # the takeover that only ends a run does not resume it
    if run is session.active:
        session.active = None
    session.queue = [queued for queued in session.queue if queued is not run]
    if not session.queue:
        session.held_until = None
    session.outbox.append(run)
