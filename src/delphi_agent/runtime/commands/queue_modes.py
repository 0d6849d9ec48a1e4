"""What becomes of a prompt whose session is busy."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from delphi_agent.coordination.base import Coordinator, Event
from delphi_agent.data import now_ms
from delphi_agent.errors import Rejected, Unavailable
from delphi_agent.protocol.events import QueueUpdated
from delphi_agent.runtime.commands.context import CommandContext, Outcome
from delphi_agent.runtime.commands.control import add_steer
from delphi_agent.runtime.events.streams import DirectStream, Stream
from delphi_agent.runtime.scheduling.scheduler import Scheduler
from delphi_agent.runtime.sessions import transitions
from delphi_agent.runtime.sessions.lease import Leases
from delphi_agent.runtime.sessions.repository import Sessions
from delphi_agent.runtime.sessions.update import Update
from delphi_agent.store.records import Run, RunInput, Session
from delphi_agent.tenancy.ledger import Ledger
from delphi_agent.tenancy.quotas import Quotas

BUSY = "The session is busy. Wait for its run, or send a queueMode such as FOLLOWUP."


@dataclass(frozen=True)
class QueueModes:
    """Refuses, drops, steers with or queues a prompt, as its `queueMode` says."""

    coordinator: Coordinator
    sessions: Sessions
    leases: Leases
    scheduler: Scheduler
    quotas: Quotas
    ledger: Ledger

    async def apply(self, context: CommandContext, session: Session, input: RunInput) -> Stream | None:
        """None if the session has changed since it was read, and so may no longer be busy."""
        mode = context.request.queue_mode
        if mode == "REJECT":
            raise Rejected("SESSION_BUSY", BUSY)
        if mode == "DROP" or (mode == "STEER" and not input.message):
            return await self._drop(context, session)
        # During an upload or a compaction there is no run to steer, so the prompt is queued as one.
        if mode == "STEER" and input.message and session.busy:
            await self.quotas.storage.check(session.tenant)
            update = Update(session)
            outcome = add_steer(context, update, input.message)
            context.remember(session, outcome)
            return answer_without_run(context, session, outcome) if await self._commit(update) else None
        return await self._enqueue(context, session, input)

    async def _drop(self, context: CommandContext, session: Session) -> Stream | None:
        outcome = {"applied": False}
        context.remember(session, outcome)
        if context.keyed and not await self._commit(Update(session)):
            return None
        self.ledger.audit(context.caller, session.id, "refused", reason="DROPPED")
        return answer_without_run(context, session, outcome)

    async def _enqueue(self, context: CommandContext, session: Session, input: RunInput) -> Stream | None:
        mode, update = context.request.queue_mode, Update(session)
        state = transitions.accept(session, context.id, context.caller.user, now_ms())
        transitions.enqueue(session, state, mode)
        update.new_runs.append(Run.of(session, state, input))
        update.audit(context.caller, "run_queued", runId=state.id, queueMode=mode)
        await context.check_quota(self.quotas)
        cursor = await context.readers.end_of(session.key)
        if not await self._commit(update):
            return None
        queued, event_id = _queue_updated(context, session, "QUEUED", state.id), None
        with suppress(Unavailable):  # the caller gets the event all the same
            draft = queued.name, queued.envelope, queued.data
            event_id = await self.coordinator.announce(session.lease_name, session.key, state.id, draft)
        if not session.active or session.active.status != "RUNNING":  # no run's end will advance the session
            self.scheduler.advance_soon(session.lease_name)
        if event_id:
            return context.follow(
                session, state.id, event_id, midway=True, opening=[queued._replace(id=event_id)]
            )
        return context.follow(session, state.id, cursor, opening=[queued])

    async def _commit(self, update: Update) -> bool:
        if stored := await self.sessions.try_commit(update):
            self.leases.tell_holder(update.session)
        return stored


def answer_without_run(context: CommandContext, session: Session, outcome: Outcome) -> DirectStream:
    """The answer to a prompt that became a steer, or was dropped."""
    queue = _queue_updated(
        context, session, "STEERED" if outcome["applied"] else "DROPPED", session.active_id
    )
    return DirectStream([queue, context.ack({**outcome, "activeRunId": session.active_id})])


def _queue_updated(
    context: CommandContext,
    session: Session,
    decision: Literal["QUEUED", "STEERED", "DROPPED"],
    run_id: str | None,
) -> Event:
    event = QueueUpdated(decision=decision, queue_size=len(session.queue), active_run_id=session.active_id)
    return context.unlogged_event(event, run_id)
