"""Admitting a run: it starts, waits, joins the active run, or is refused.

Every decision is made on the session as it was read, and stored by compare-and-set. If somebody else wrote
in between, it is made again.
"""

import asyncio
from contextlib import suppress
from typing import Literal

from delphi_agent.coordination.base import Event
from delphi_agent.data import now_ms
from delphi_agent.errors import BadRequest, Unavailable
from delphi_agent.runtime.commands import control
from delphi_agent.runtime.commands import run_input as prompts
from delphi_agent.runtime.commands.context import CommandContext
from delphi_agent.runtime.events.streams import DirectStream, Stream
from delphi_agent.runtime.scheduling import deletion, scheduler
from delphi_agent.runtime.sessions import repository as sessions
from delphi_agent.runtime.sessions import transitions as runs
from delphi_agent.runtime.sessions.lease import SessionLease
from delphi_agent.store.records import Run, RunInput, RunState, Session

MOST_QUEUED = 20
# How long to wait for a lease that the store knows no run for: one being claimed or freed, or a short lock.
BUSY_TIMEOUT_SECONDS = 1.5
BUSY = "The session is busy. Wait for its run, or send a queueMode such as FOLLOWUP."


async def admit(call: CommandContext) -> Stream:
    node, input = call.node, None
    waited = 0.0  # counted, not timed, so that a slow store does not make an idle session look busy
    while True:
        session = await node.store.session(call.caller.tenant, call.session_id)
        impatient = waited > BUSY_TIMEOUT_SECONDS
        if (not session or session.deleted) and call.request.command:
            raise sessions.not_found(call.session_id)
        if session and session.deleted:
            if impatient:
                return call.refuse("SESSION_BUSY", "The session is being made or removed. Try again.")
            if not await deletion.purge(node, session):
                waited += await _pause()
            continue
        if session and not sessions.may_see(node, call.caller, session):
            raise sessions.not_found(call.session_id)
        if session and call.keyed and (again := await _attach(call, session)):
            return again
        if not (session and session.busy and call.request.queue_mode == "STEER"):
            node.refuse_if_draining()
        session = session or sessions.new(call.caller, call.session_id, call.request.project_key)
        stream: Stream | Literal["busy"] | None = None
        try:
            if not session.version:
                await sessions.inherit_files(node, session)
            input = input or await prompts.prepare(call, session)
            if session.busy or (impatient and session.version):
                stream = await _while_busy(call, session, input)
            else:
                stream = await _start(call, session, input)
        except Unavailable:
            session.snapshot = None  # it may have been stored, so its files stay
            raise
        finally:
            if not session.version and session.snapshot:
                await node.workspaces.delete(session.key)
        if stream == "busy":
            if impatient:
                return call.refuse("SESSION_BUSY", BUSY)
            waited += await _pause()
        elif stream:
            return stream


async def _pause() -> float:
    return await asyncio.sleep(sessions.RETRY_SECONDS, sessions.RETRY_SECONDS)


async def _attach(call: CommandContext, session: Session) -> Stream | None:
    """What the first request under this Idempotency-Key led to, if it got that far."""
    if first := session.idempotent_replies.get(call.id):
        return _not_run(call, session, "STEERED" if first["applied"] else "DROPPED")
    if session.open_run(call.id) or await runs.find_run(call.node.store, session.tenant, call.id):
        return call.follow(session, call.id, 0)
    return None


async def _start(call: CommandContext, session: Session, input: RunInput) -> Stream | Literal["busy"] | None:
    node = call.node
    if not input.message and not session.steers:
        branch = await node.branches.take(session.key, session.head)
        node.branches.give_back(session.key, branch)
        if not branch.context.awaits_reply() and not branch.context.open_calls()[1]:
            raise BadRequest(
                "There is nothing to continue from: the last message was answered. Send a prompt."
            )
    if refusal := await call.over_quota():
        return refusal
    outcome = await scheduler.start(node, session, _new_run(call, session, input))
    if isinstance(outcome, SessionLease):
        return call.follow(session, call.id, outcome.lease.cursor, live=True)
    if outcome == "full":
        limit = node.settings.quota(session.tenant).max_concurrent_sessions
        return call.refuse("CONCURRENT_SESSIONS", f"The tenant has {limit} runs at work, which is its limit.")
    return outcome if outcome == "busy" else None


async def _while_busy(call: CommandContext, session: Session, input: RunInput) -> Stream | None:
    mode = call.request.queue_mode
    if mode == "REJECT":
        return call.refuse("SESSION_BUSY", BUSY)
    if mode == "DROP" or (mode == "STEER" and not input.message):
        call.remember(session, {"applied": False})
        if call.keyed and not await call.commit(session):
            return None
        call.audit("refused", reason="DROPPED")
        return _not_run(call, session, "DROPPED")
    if mode == "STEER" and input.message and session.busy:
        if refusal := control.add_steer(call, session, input.message):
            return refusal
        if not await call.commit(session):
            return None
        call.audit("command", command="steer")
        return _not_run(call, session, "STEERED")
    return await _enqueue(call, session, input)


async def _enqueue(call: CommandContext, session: Session, input: RunInput) -> Stream | None:
    node = call.node
    if len(session.queue) >= MOST_QUEUED:
        return call.refuse("QUEUE_FULL", f"{MOST_QUEUED} runs are waiting in this session already.")
    if refusal := await call.over_quota():
        return refusal
    cursor = await node.readers.end_of(session.key)
    run, interrupt = _new_run(call, session, input), call.request.queue_mode == "INTERRUPT"
    session.queue.insert(
        0 if interrupt else len(session.queue), run.state.model_copy(update={"status": "QUEUED"})
    )
    session.held_until = None
    if interrupt and session.active:
        session.active.abort_requested = True
    if not await call.commit(session, run):
        return None
    call.audit("run_queued", runId=run.id, queueMode=call.request.queue_mode)
    update, logged = _queue_update(call, session, "QUEUED", run.id), None
    with suppress(Unavailable):
        logged = await node.coordinator.announce(
            session.lease_name, session.key, run.id, (update.name, *update[3:])
        )
    if not session.active or session.active.status != "RUNNING":
        node.background.spawn(scheduler.schedule_next(node, session.lease_name))
    if logged:
        return call.follow(session, run.id, logged, midway=True, opening=[update._replace(id=logged)])
    return call.follow(session, run.id, cursor, opening=[update])


def _new_run(call: CommandContext, session: Session, input: RunInput) -> Run:
    state = RunState(id=call.id, user_id=call.caller.user, status="ACCEPTED", created_at=now_ms())
    return Run(
        id=call.id,
        tenant=session.tenant,
        session_id=session.id,
        session_key=session.key,
        state=state,
        input=input,
    )


def _queue_update(call: CommandContext, session: Session, decision: str, run_id: str | None) -> Event:
    active = session.active_id
    data = {"decision": decision, "queueSize": len(session.queue), "activeRunId": active}
    return call.say("queue_updated", data, run_id)


def _not_run(call: CommandContext, session: Session, decision: str) -> DirectStream:
    active = session.active_id
    return DirectStream(
        [
            _queue_update(call, session, decision, active),
            call.ack({"applied": decision == "STEERED", "activeRunId": active}),
        ]
    )
