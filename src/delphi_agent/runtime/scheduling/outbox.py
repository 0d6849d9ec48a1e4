"""Sending stored endings. Each step can be repeated, so whoever finds one half done finishes it."""

from typing import Any

from delphi_agent.coordination.base import format_id
from delphi_agent.runtime.events import frames as events
from delphi_agent.runtime.node import Node
from delphi_agent.store.base import Write
from delphi_agent.store.records import Run, RunState, Session
from delphi_agent.telemetry import metrics
from delphi_agent.tenancy.identity import Caller


async def publish(node: Node, session: Session) -> None:
    """Appends the last event of each ending, once."""
    for run in session.outbox:
        if not run.terminal_event_id:
            envelope = events.envelope_of(session.tenant, run.user_id, session.id, run.id)
            drafts = [events.resync(envelope)] * run.events_lost + [events.last_event(envelope, run)]
            event_id = await node.coordinator.finish(session.lease_name, session.key, run.id, drafts)
            run.terminal_event_id = format_id(event_id)


async def empty(node: Node, session: Session) -> list[Run]:
    """Publishes the endings and takes them out of `session`. Commit the runs together with it."""
    await publish(node, session)
    endings, session.outbox = session.outbox, []
    return [
        Run(id=run.id, tenant=session.tenant, session_id=session.id, session_key=session.key, state=run)
        for run in endings
    ]


async def settle(node: Node, session: Session) -> None:
    """Empties the outbox, unless the session has changed. Read it again afterwards."""
    if ended := await empty(node, session):
        await node.ledger.commit(Write(session, ended_runs=ended))


def note_ending(node: Node, session: Session, run: RunState) -> None:
    """CommandContext once for each ending, when it is stored."""
    metrics.RUNS.labels(run.status).inc()
    details: dict[str, Any] = {"runId": run.id, "status": run.status, "failureType": run.failure_type}
    node.ledger.audit(Caller(session.tenant, run.user_id), session.id, "run_ended", **details)
