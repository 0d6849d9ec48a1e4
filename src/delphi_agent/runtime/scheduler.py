"""Deciding what a session does next, and on which node.

`advance` looks at a session and does what is due. It can be called at any time, on any node: after a run,
on an offer from a node that drains, or by the sweep, which makes up for every message that got lost.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from delphi_agent.agent.turn import Stop
from delphi_agent.coordination.base import Lease
from delphi_agent.data import new_id, now_ms
from delphi_agent.errors import BadRequest, Unavailable
from delphi_agent.runtime import inputs, outbox, profiles, runs
from delphi_agent.runtime.execution import Execution
from delphi_agent.runtime.node import Node
from delphi_agent.runtime.owner import ANY_NUMBER, Owner, Refusal
from delphi_agent.runtime.tree import add_at_head
from delphi_agent.store.base import Write
from delphi_agent.store.records import Entry, Run, RunInput, RunState, Session
from delphi_agent.telemetry import metrics
from delphi_agent.tenancy.identity import Caller

SWEEP_SECONDS = 0.4
# A live owner whose lease vanished with Redis's data gets this long to take it again.
GRACE_SECONDS = 0.75
# An ending stays in the outbox this long, so that a run which follows at once clears it in its own commit.
SETTLE_SECONDS = 0.05
FRESH_MS = 1000
HELD_TOO_LONG = "The files of an earlier run could not be stored, and nobody started a run within an hour."


async def start(node: Node, session: Session, run: Run) -> Owner | Refusal:
    """Claims the session for a run that is new, queued, answered or orphaned, and sets it going."""
    known = session.open_run(run.id)
    expired = known.pending_inputs if known and not known.abort_requested else []
    state, input = known or run.state, run.input or RunInput()
    fresh, crashed = state is not session.active, state.status == "RUNNING"
    opening: list[Entry] = []

    def activate(session: Session) -> Sequence[Entry]:
        session.active = state.model_copy(update={"status": "RUNNING", "node_id": node.id})
        session.active.resumes += crashed
        inputs.deny_unanswered(session.active)
        if fresh:
            session.queue = [queued for queued in session.queue if queued is not state]
            session.options, session.held_until = profiles.merge(session.options, input.options), None
            session.active.started_at = session.updated_at = now_ms()
            if input.message:
                opening.append(add_at_head(session, type="message", run_id=run.id, message=input.message))
        return opening

    # A run that had its slot keeps it, and one that only has to end needs none.
    limit = node.settings.quota(session.namespace).max_concurrent_sessions
    slots = ANY_NUMBER if crashed or state.abort_requested else limit
    lease = Lease(session.name, run.id, node.settings.lease_ttl_ms, pool=session.namespace, log=session.key)
    owner = await Owner.claim(node, session, state.user_id, lease, activate, slots, () if known else [run])
    if isinstance(owner, Owner):
        caller = Caller(session.namespace, state.user_id)
        _note_start(node, session, caller, run.id, fresh, crashed)
        for request in expired:
            node.ledger.audit(caller, session.id, "input_expired", runId=run.id, toolName=request.tool_name)
        node.readers.local_runs.add(run.id)
        node.background.spawn(_see_through(Execution(owner, input, opening if fresh else None, crashed)))
    return owner


def _note_start(
    node: Node, session: Session, caller: Caller, run_id: str, fresh: bool, crashed: bool
) -> None:
    node.ledger.audit(
        caller, session.id, "run_started" if fresh else "run_resumed", runId=run_id, nodeId=node.id
    )
    if crashed:
        metrics.TAKEOVERS.inc()
    if fresh:
        with suppress(BadRequest):  # its agent or model has left the settings; the run fails and says so
            model = profiles.resolve(node.settings, node.models, caller.tenant, session.options).model
            node.ledger.count(caller, model, requests=1)


async def _see_through(execution: Execution) -> None:
    node, owner = execution.node, execution.owner
    try:
        done = await execution.live()
        session = owner.session
        # After a long pause another node may have sent the ending, and Redis may have forgotten that since.
        in_time = done and not session.active and now_ms() - session.updated_at < FRESH_MS
        if in_time:
            await outbox.publish(node, session)  # frees the lease too
        else:
            await owner.release()
    finally:
        owner.let_go()
        node.readers.local_runs.discard(execution.id)
        if owner.session.active:
            node.readers.look_again(owner.session.key)
    if not done:
        return
    if session.queue or not in_time:
        return await hand_on(node, session.namespace, session.id)
    await asyncio.sleep(SETTLE_SECONDS)
    if session.name not in node.owners and not await outbox.settle(node, session):
        await hand_on(node, session.namespace, session.id)


async def hand_on(node: Node, namespace: str, session_id: str) -> None:
    """Sees to a session that may have work: here, or on another node if this one drains."""
    with suppress(Unavailable):  # the sweep finds it later
        if await advance(node, namespace, session_id) == "draining":
            await node.coordinator.offer(f"{namespace}:{session_id}")


async def advance(node: Node, namespace: str, session_id: str, take_over: bool = False) -> str | None:
    """Does what is due. Returns why not, if work is left."""
    while session := await node.store.session(namespace, session_id):
        if session.deleted:
            return None if await purge(node, session) else "busy"
        if session.held_until and session.held_until <= now_ms():
            await withdraw(node, session, session.queue, Stop("WORKSPACE_SNAPSHOT_FAILED", HELD_TOO_LONG))
            continue
        if session.endings:
            await outbox.settle(node, session)
            continue
        if session.due is None or session.due > now_ms():
            return None
        state = session.active or session.queue[0]
        if state.status == "RUNNING" and not take_over:
            return None
        if node.draining and not (state.abort_requested and state.status == "WAITING"):
            return "draining"
        run = await node.store.run(state.id)
        if run and not run.state.ended and (outcome := await start(node, session, run)) != "changed":
            return None if isinstance(outcome, Owner) else outcome
        if not run:
            return None  # deleted meanwhile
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


async def purge(node: Node, session: Session) -> bool:
    """Removes all that a deleted session owned. False if somebody else holds it."""
    owner = await Owner.claim(node, session, session.user_id, lock_lease(node, session))
    if not isinstance(owner, Owner):
        return False
    try:
        await remove_contents(node, session)
    finally:
        await owner.release()
    return True


async def remove_contents(node: Node, session: Session) -> None:
    node.paths.forget(session.key)
    await node.coordinator.drop(session.key)
    await node.workspaces.delete(session.key)
    await node.store.purge(session)
    node.readers.look_again(session.key)


def lock_lease(node: Node, session: Session) -> Lease:
    return Lease(session.name, new_id("lock"), node.settings.lock_ttl_ms, log=session.key)


async def take_offers(node: Node) -> None:
    if node.draining:
        return await asyncio.sleep(1)
    for ticket, name in await node.coordinator.take():
        await node.background.spawn(hand_on(node, *_split(name)))  # a job, so that a drain waits for it
        await node.coordinator.acknowledge(ticket)


class Sweep:
    """Polls the store for sessions with work that nobody is doing, and for news that an owner has missed."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._unowned_since: dict[str, float] = {}
        self._under_way: set[str] = set()

    async def once(self) -> None:
        await asyncio.sleep(SWEEP_SECONDS)
        node, elsewhere = self._node, []
        since, self._unowned_since = self._unowned_since, {}  # an outage restarts the grace
        for due in await node.store.due(now_ms()):
            name = f"{due.namespace}:{due.session_id}"
            if not (owner := node.owners.get(name)):
                elsewhere.append(name)
            elif due.version > owner.session.version:
                node.background.spawn(owner.refresh())
        if node.draining or not elsewhere:
            return
        owners, now = await node.coordinator.owners(elsewhere), time.monotonic()
        for name, holder in zip(elsewhere, owners, strict=True):
            if holder is None:
                self._unowned_since[name] = since.get(name, now)
                if name not in self._under_way:
                    self._under_way.add(name)
                    node.background.spawn(self._advance(name, now - since.get(name, now) >= GRACE_SECONDS))

    async def _advance(self, name: str, take_over: bool) -> None:
        try:
            await advance(self._node, *_split(name), take_over=take_over)
        finally:
            self._under_way.discard(name)


def _split(name: str) -> tuple[str, str]:
    namespace, _, session_id = name.partition(":")
    return namespace, session_id
