"""Deciding what a session does next, and on which node.

`advance` looks at a session and does what is due. It can be called at any time, on any node: after a run,
on an offer from a node that drains, or by the sweep, which makes up for every message that got lost.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from delphi_agent.agent.turn import Stop
from delphi_agent.coordination.base import Lease
from delphi_agent.data import now_ms
from delphi_agent.errors import BadRequest, Unavailable
from delphi_agent.runtime.node import Node
from delphi_agent.runtime.run import agents as profiles
from delphi_agent.runtime.run import approvals as inputs
from delphi_agent.runtime.run.runner import Runner
from delphi_agent.runtime.scheduling import outbox
from delphi_agent.runtime.scheduling.deletion import purge
from delphi_agent.runtime.sessions import transitions as runs
from delphi_agent.runtime.sessions.entries import add_at_head
from delphi_agent.runtime.sessions.lease import ANY_NUMBER, Refusal, SessionLease
from delphi_agent.store.base import Write
from delphi_agent.store.records import Entry, Run, RunInput, RunState, Session
from delphi_agent.telemetry import metrics
from delphi_agent.tenancy.identity import Caller

# An ending stays in the outbox this long, so that a run which follows at once clears it in its own commit.
SETTLE_SECONDS = 0.05
FRESH_MS = 1000
HELD_TOO_LONG = "The files of an earlier run could not be stored, and nobody started a run within an hour."


async def start(node: Node, session: Session, run: Run) -> SessionLease | Refusal:
    """Claims the session for a run that is new, queued, answered or orphaned, and sets it going."""
    known = session.open_run(run.id)
    expired = known.pending_inputs if known and not known.abort_requested else []
    state, input = known or run.state, run.input or RunInput()
    fresh, crashed = state is not session.active, state.status == "RUNNING"
    caller = Caller(session.tenant, state.user_id)
    opening: list[Entry] = []

    def activate(session: Session) -> Sequence[Entry]:
        session.active = state.model_copy(update={"status": "RUNNING", "node_id": node.id})
        session.active.resumes += crashed
        inputs.deny_unanswered(session.active)
        if fresh:
            session.queue = [queued for queued in session.queue if queued is not state]
            session.options, session.held_until = profiles.merge(session.options, input.options), None
            session.active.started_at = session.updated_at = now_ms()
            # These ride on the claim's own commit. If that loses, the count is taken back, and the next
            # try makes the same audit row.
            _count_request(node, session, caller, 1)
            node.ledger.audit(caller, session.id, "run_started", once=run.id, runId=run.id, nodeId=node.id)
            if input.message:
                opening.append(add_at_head(session, type="message", run_id=run.id, message=input.message))
        return opening

    # A run that had its slot keeps it, and one that only has to end needs none.
    limit = node.settings.quota(session.tenant).max_concurrent_sessions
    slots = ANY_NUMBER if crashed or state.abort_requested else limit
    lease = Lease(
        session.lease_name, run.id, node.settings.lease_ttl_ms, pool=session.tenant, log=session.key
    )
    owner = await SessionLease.claim(
        node, session, state.user_id, lease, activate, slots, () if known else [run]
    )
    if isinstance(owner, SessionLease):
        if not fresh:
            node.ledger.audit(caller, session.id, "run_resumed", runId=run.id, nodeId=node.id)
            metrics.TAKEOVERS.inc(crashed)
        for request in expired:
            node.ledger.audit(caller, session.id, "input_expired", runId=run.id, toolName=request.tool_name)
        node.readers.local_runs.add(run.id)
        node.background.spawn(run_to_end(Runner(owner, input, opening if fresh else None, crashed)))
    elif fresh and owner == "changed":
        _count_request(node, session, caller, -1)
    return owner


def _count_request(node: Node, session: Session, caller: Caller, count: int) -> None:
    with suppress(BadRequest):  # its agent or model has left the settings; the run fails and says so
        model = profiles.resolve(node.settings, node.models, caller.tenant, session.options).model
        node.ledger.count(caller, model, requests=count)


async def run_to_end(execution: Runner) -> None:
    node, owner = execution.node, execution.owner
    try:
        done = await execution.run()
        session = owner.session
        # After a long pause another node may have sent the ending, and Redis may have forgotten that since.
        in_time = done and not session.active and now_ms() - session.updated_at < FRESH_MS
        if in_time:
            await outbox.publish(node, session)  # frees the lease too
        else:
            await owner.release()
    finally:
        owner.stop_renewing()
        node.readers.local_runs.discard(execution.id)
        if owner.session.active:
            node.readers.look_again(owner.session.key)
    if done:
        await asyncio.sleep(SETTLE_SECONDS if in_time and not session.queue else 0)
        await schedule_next(node, session.lease_name)


async def schedule_next(node: Node, name: str) -> None:
    """Sees to a session that may have work: here, or on another node if this one drains."""
    with suppress(Unavailable):  # the sweep finds it later
        if await advance(node, name) == "draining":
            await node.coordinator.offer(name)


async def advance(node: Node, name: str, take_over: bool = False) -> Literal["draining"] | None:
    """Does what is due, or says that it is left because this node drains. The sweep retries the rest."""
    tenant, _, session_id = name.partition(":")
    while session := await node.store.session(tenant, session_id):
        if session.deleted:
            await purge(node, session)
            return None
        if session.held_until and session.held_until <= now_ms():
            await withdraw(node, session, session.queue, Stop("WORKSPACE_SNAPSHOT_FAILED", HELD_TOO_LONG))
            continue
        if session.outbox:
            if name in node.owners and not session.active:
                return None  # a claim is under way here, and takes the endings along
            await outbox.settle(node, session)
            continue
        if session.wake_at is None or session.wake_at > now_ms():
            return None
        state = session.active or session.queue[0]
        if state.status == "RUNNING" and not take_over:
            return None
        if node.draining and not (state.abort_requested and state.status == "WAITING"):
            return "draining"
        run = await node.store.run(state.id)
        if not run or run.state.ended:
            return None  # another node was quicker
        if await start(node, session, run) != "changed":
            return None
    return None


async def withdraw(node: Node, session: Session, queued: Sequence[RunState], failure: Stop) -> bool:
    """Ends runs that never started. False if the session has changed."""
    for run in queued:
        runs.end(session, run, failure)
    if not await node.ledger.commit(Write(session)):
        return False
    for run in queued:
        outbox.note_ending(node, session, run)
    return True
