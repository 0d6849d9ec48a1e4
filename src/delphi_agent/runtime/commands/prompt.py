"""Admitting a prompt or a `continue`.

What happens to it depends on the whole session: it may start, wait, join the active run, or be refused. So
when its commit loses to another writer, or the session's lease is not free yet, it is decided anew.
"""

import asyncio
from dataclasses import dataclass

from delphi_agent.capacity.budget import Budget
from delphi_agent.data import now_ms
from delphi_agent.errors import BadRequest, Rejected, Unavailable
from delphi_agent.protocol.requests import QueueMode
from delphi_agent.runtime.commands.context import CommandContext
from delphi_agent.runtime.commands.idempotency import Receipts
from delphi_agent.runtime.commands.queue_modes import BUSY, QueueModes, answer_without_run
from delphi_agent.runtime.commands.run_input import RunInputs
from delphi_agent.runtime.events.streams import Stream
from delphi_agent.runtime.scheduling.deletion import Deletions
from delphi_agent.runtime.scheduling.locks import RETRY_SECONDS
from delphi_agent.runtime.scheduling.scheduler import Scheduler
from delphi_agent.runtime.sessions import transitions
from delphi_agent.runtime.sessions.branches import Branches, memory_for
from delphi_agent.runtime.sessions.entries import size_of
from delphi_agent.runtime.sessions.lease import Refusal, SessionLease
from delphi_agent.runtime.sessions.repository import NoSession, Sessions, new_session
from delphi_agent.store.base import Store
from delphi_agent.store.records import Run, RunInput, Session
from delphi_agent.store.runs import find_run
from delphi_agent.tenancy.quotas import Quotas

# How long to wait for a lease when the store shows no run: it is being claimed or freed, or it is a lock.
BUSY_TIMEOUT_SECONDS = 1.5
# A prompt that may be queued waits far less. Waiting prompts race for the lease, but queued ones keep order.
QUEUE_TIMEOUT_SECONDS = 0.1


@dataclass(frozen=True)
class Prompts:
    """Starts a run for a prompt, or leaves it to its queue mode if the session is busy."""

    store: Store
    sessions: Sessions
    branches: Branches
    quotas: Quotas
    inputs: RunInputs
    receipts: Receipts
    queue_modes: QueueModes
    scheduler: Scheduler
    deletions: Deletions
    memory: Budget  # for conversations

    async def admit(self, context: CommandContext) -> Stream:
        waited = 0.0  # pauses are added up, not timed, so that a slow store does not make a session look busy
        line_served = False
        while True:
            match await self._attempt(context, waited):
                case "changed":
                    pass
                case "busy" if waited > BUSY_TIMEOUT_SECONDS:
                    raise Rejected("SESSION_BUSY", BUSY)
                case "busy":
                    await asyncio.sleep(RETRY_SECONDS)
                    waited += RETRY_SECONDS
                case "full" if line_served:
                    limit = context.tenant.quota.max_concurrent_sessions
                    raise Rejected(
                        "CONCURRENT_SESSIONS", f"The tenant has {limit} runs at work, which is its limit."
                    )
                case "full":  # the line may hold sessions that no longer need a slot
                    await self.scheduler.serve_line(context.caller.tenant)
                    line_served = True
                case stream:
                    return stream

    async def _attempt(self, context: CommandContext, waited: float) -> Stream | Refusal:
        session = await self.sessions.load(context.caller.tenant, context.session_id)
        if session and session.state == "ready":
            return await self._in_existing_session(context, session, waited)
        if context.request.command:
            raise NoSession(context.session_id)
        if session:  # it is being made or removed
            return "changed" if await self.deletions.purge(session) else "busy"
        return await self._in_new_session(context)

    async def _in_existing_session(
        self, context: CommandContext, session: Session, waited: float
    ) -> Stream | Refusal:
        await self.sessions.check_access(context.caller, session)
        if context.keyed and (earlier := await self._earlier_answer(context, session)):
            return earlier
        mode = context.request.queue_mode
        if not (session.busy and mode == "STEER"):
            self.scheduler.refuse_if_draining()
        input = context.input = context.input or await self.inputs.prepare(context, session)
        if session.busy or _has_waited_enough(mode, session, waited):
            return await self.queue_modes.apply(context, session, input) or "changed"
        if not input.message and not await self._can_continue(session):
            raise BadRequest(
                "There is nothing to continue from: the last message was answered. Send a prompt."
            )
        return await self._start(context, session, input)

    async def _in_new_session(self, context: CommandContext) -> Stream | Refusal:
        self.scheduler.refuse_if_draining()
        await self.receipts.refuse_if_session_deleted(context)  # again, in case it was deleted just now
        session = new_session(context.caller, context.session_id, context.request.project_key)
        may_be_stored = False
        try:
            await self.sessions.inherit_files(session)
            input = context.input = context.input or await self.inputs.prepare(context, session)
            return await self._start(context, session, input)
        except (Unavailable, asyncio.CancelledError):
            may_be_stored = True
            raise
        finally:
            if not session.version and not may_be_stored:
                await self.sessions.drop_inherited_files(session)

    async def _start(self, context: CommandContext, session: Session, input: RunInput) -> Stream | Refusal:
        await context.check_quota(self.quotas)
        if size := memory_for(size_of(input.message)):
            # Its run would hold a large prompt while it waits for memory. Here it can still be refused.
            (await self.memory.take(size)).release()
        state = transitions.accept(session, context.id, context.caller.user, now_ms())
        lease = await self.scheduler.start(session, Run.of(session, state, input))
        if not isinstance(lease, SessionLease):
            return lease
        return context.follow(session, context.id, lease.grant.cursor, live=True)

    async def _can_continue(self, session: Session) -> bool:
        if session.steers:
            return True
        branch = await self.branches.take(session.key, session.head)
        self.branches.give_back(session.key, branch)
        return branch.context.awaits_reply() or bool(branch.context.open_calls()[1])

    async def _earlier_answer(self, context: CommandContext, session: Session) -> Stream | None:
        """What the first request under this Idempotency-Key led to, if it got that far."""
        if outcome := context.earlier_outcome(session):
            return answer_without_run(context, session, outcome)
        if session.open_run(context.id) or await find_run(self.store, session.tenant, context.id):
            return context.follow(session, context.id, 0)
        return None


def _has_waited_enough(mode: QueueMode, session: Session, waited: float) -> bool:
    """Whether to treat a session without a run as busy, because somebody still holds its lease."""
    if mode in ("REJECT", "DROP"):
        return waited > BUSY_TIMEOUT_SECONDS
    return waited > QUEUE_TIMEOUT_SECONDS or session.compacting is not None
