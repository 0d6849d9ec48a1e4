"""The commands that change an idle session's tree: compact, fork and navigate."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from delphi_agent.agent.turn import Stop
from delphi_agent.coordination.base import Event
from delphi_agent.data import now_ms
from delphi_agent.errors import NotFound, Unavailable
from delphi_agent.llm.errors import ModelError
from delphi_agent.runtime.commands.context import CommandContext, Outcome
from delphi_agent.runtime.commands.forks import copy_path
from delphi_agent.runtime.events.streams import DirectStream, Stream
from delphi_agent.runtime.run.compaction import Compactor
from delphi_agent.runtime.scheduling.locks import Locks
from delphi_agent.runtime.sessions import transitions
from delphi_agent.runtime.sessions.entries import find_entry
from delphi_agent.runtime.sessions.lease import SessionLease
from delphi_agent.runtime.sessions.pruning import files_at
from delphi_agent.runtime.sessions.repository import Sessions
from delphi_agent.runtime.sessions.update import Update
from delphi_agent.store.base import Store
from delphi_agent.store.records import Entry, Session
from delphi_agent.tasks import Background
from delphi_agent.tenancy.agents import ResolvedAgent
from delphi_agent.tenancy.quotas import Quotas


@dataclass(frozen=True)
class History:
    """Handles compact, fork and navigate. Each holds the session's lock."""

    node_id: str
    store: Store
    sessions: Sessions
    locks: Locks
    quotas: Quotas
    compactor: Compactor
    background: Background

    async def compact(self, context: CommandContext) -> Stream:
        if earlier := await context.earlier_answer(self.sessions):
            return earlier
        async with AsyncExitStack() as held:
            lease = await held.enter_async_context(self.locks.hold(context.caller, context.session_id))
            if outcome := context.earlier_outcome(lease.session):
                return context.answer(lease.session, outcome)
            agent = context.tenant.agent_for(lease.session.options)
            await context.check_quota(self.quotas)
            await lease.commit(lambda update: transitions.start_compacting(update.session, self.node_id))
            # A summary takes a while, so the stream starts now, and the lock goes along with the work.
            return DirectStream(self.background.spawn(self._compact(context, lease, agent, held.pop_all())))

    async def _compact(
        self, context: CommandContext, lease: SessionLease, agent: ResolvedAgent, held: AsyncExitStack
    ) -> Sequence[Event]:
        def finish(update: Update) -> None:
            transitions.end_compacting(update.session)
            context.audit_command(update, "compact", applied=outcome["applied"])
            if "error" not in outcome:  # a repeat may try a failed one again
                context.remember(update.session, outcome)

        try:
            async with held:
                outcome = await self._summarise(context, lease, agent)
                await lease.commit(finish)
        except Unavailable as error:
            outcome = _failed(error)
        return [context.ack(outcome)]

    async def _summarise(self, context: CommandContext, lease: SessionLease, agent: ResolvedAgent) -> Outcome:
        try:
            entry_id = await self.compactor.compact(
                lease, context.caller, agent, context.request.command_args.keep
            )
        except (ModelError, Stop, Unavailable) as error:
            return _failed(error)
        if not entry_id:
            return {"applied": False, "message": "There is nothing to summarise."}
        return {"applied": True, "entryId": entry_id}

    async def navigate(self, context: CommandContext) -> Stream:
        if earlier := await context.earlier_answer(self.sessions):
            return earlier
        async with self.locks.hold(context.caller, context.session_id) as lease:
            if outcome := context.earlier_outcome(lease.session):
                return context.answer(lease.session, outcome)
            target = await self._target(context, lease.session)
            assert target
            target.snapshot = files_at(lease.session, target)
            outcome = {"applied": True, "headEntryId": target.id}

            def move(update: Update) -> None:
                session = update.session
                if target.id != session.head:  # pending steers were meant for the branch that is left
                    for steer in transitions.take_steers(session):
                        update.append_steer(steer)
                transitions.move_head(session, target, now_ms())
                context.audit_command(update, "navigate", entryId=target.id)
                context.remember(session, outcome)

            await lease.commit(move)
        return context.answer(lease.session, outcome)

    async def fork(self, context: CommandContext) -> Stream:
        if earlier := await context.earlier_answer(self.sessions):
            return earlier
        fork_id = context.id_for("session")
        async with self.locks.hold(context.caller, context.session_id) as source:
            if outcome := context.earlier_outcome(source.session):
                return context.answer(source.session, outcome)
            target = await self._target(context, source.session)
            await self.quotas.storage.check(context.caller.tenant)
            async with self.locks.hold(context.caller, fork_id, create=True) as fork:
                if fork.session.state == "creating":  # otherwise an earlier try of this request has made it
                    await copy_path(
                        self.store, self.sessions, source.session, target, fork, context.request.name
                    )
            outcome = {"applied": True, "forkSessionId": fork_id, "headEntryId": fork.session.head}

            def finish(update: Update) -> None:
                context.audit_command(update, "fork", forkSessionId=fork_id)
                context.remember(update.session, outcome)

            await source.commit(finish)
        return context.answer(source.session, outcome)

    async def _target(self, context: CommandContext, session: Session) -> Entry | None:
        entry_id = context.request.command_args.entry_id or session.head
        entry = await find_entry(self.store, session, entry_id) if entry_id else None
        if entry and entry.subagent_id:
            raise NotFound("That entry belongs to a subagent, not to the session's own tree.")
        return entry


def _failed(error: Exception) -> Outcome:
    aborted = isinstance(error, Stop) and error.failure_type == "ABORTED"
    message = "The compaction was aborted." if aborted else str(error)
    return {"applied": False, "error": "compaction_failed", "message": message}
