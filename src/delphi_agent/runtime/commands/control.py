"""The commands for a run that may be at work on any node: abort, steer and respond.

They need no lease. Each is stored first, and then the session's holder is told to read it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from delphi_agent.data import now_ms
from delphi_agent.llm.messages import UserMessage
from delphi_agent.runtime.commands.context import CommandContext, Outcome
from delphi_agent.runtime.commands.run_input import RunInputs
from delphi_agent.runtime.events.streams import Stream
from delphi_agent.runtime.scheduling.scheduler import Scheduler
from delphi_agent.runtime.sessions import transitions
from delphi_agent.runtime.sessions.lease import Leases
from delphi_agent.runtime.sessions.repository import Sessions
from delphi_agent.runtime.sessions.update import Update
from delphi_agent.store.records import Session
from delphi_agent.tenancy.storage import Storage


def add_steer(context: CommandContext, update: Update, message: UserMessage) -> Outcome:
    steer_id = context.id_for("steer")
    transitions.add_steer(update.session, steer_id, context.caller.user, message, now_ms())
    context.audit_command(update, "steer", steerId=steer_id)
    return {"applied": True, "activeRunId": update.session.active_id, "steerId": steer_id}


@dataclass(frozen=True)
class Control:
    """Handles abort, steer and respond."""

    sessions: Sessions
    leases: Leases
    scheduler: Scheduler
    inputs: RunInputs
    storage: Storage

    async def abort(self, context: CommandContext) -> Stream:
        args = context.request.command_args

        def abort(update: Update) -> Outcome:
            session = update.session
            run_id = args.run_id or transitions.run_to_abort(session)
            outcome: Outcome
            if args.steer_id:
                outcome = {
                    "applied": transitions.withdraw_steer(session, args.steer_id),
                    "steerId": args.steer_id,
                }
            elif transitions.abort(session, run_id, now_ms()):
                outcome = {"applied": True, "runId": run_id}
            else:
                outcome = {"applied": False, "runId": None}
            context.audit_command(update, "abort", **outcome)
            return outcome

        session, outcome = await self._once(context, await self._find(context), abort)
        # A run that is on no node is ended from here, so that its last event is sent before this answer.
        if outcome["applied"] and transitions.next_step(session, now_ms()) in ("send_endings", "start"):
            await self.scheduler.advance(session.lease_name)
        return context.answer(session, outcome)

    async def steer(self, context: CommandContext) -> Stream:
        session = await self._find(context)
        if earlier := context.earlier_outcome(session):
            return context.answer(session, earlier)
        await self.storage.check(session.tenant)
        message = (await self.inputs.prepare(context, session)).message
        assert message
        return context.answer(
            *await self._once(context, session, lambda update: add_steer(context, update, message))
        )

    async def respond(self, context: CommandContext) -> Stream:
        session = await self._find(context)
        if earlier := context.earlier_outcome(session):
            return context.answer(session, earlier)
        self.scheduler.refuse_if_draining()
        cursor = await context.readers.end_of(session.key)

        def answer(update: Update) -> Outcome:
            run = update.session.active
            taken = transitions.answer(run, context.request.command_args.responses, now_ms())
            assert run
            for request, response in taken:
                call = {"toolCallId": request.tool_call_id, "toolName": request.tool_name}
                update.audit(
                    context.caller, "input_answered", runId=run.id, **call, decision=response.decision
                )
            if run.pending_inputs:
                return {"runId": run.id, "applied": True, "status": "WAITING"}
            return {"runId": run.id, "cursor": cursor}

        session, outcome = await self._once(context, session, answer)
        if session.active and session.active.pending_inputs:  # these are too large to remember for a repeat
            outcome = {
                **outcome,
                "pendingInputs": [each.model_dump() for each in session.active.pending_inputs],
            }
        else:
            self.scheduler.advance_soon(session.lease_name)
        return context.answer(session, outcome)

    async def _find(self, context: CommandContext) -> Session:
        return await self.sessions.find(context.caller, context.session_id)

    async def _once(
        self, context: CommandContext, session: Session, command: Callable[[Update], Outcome]
    ) -> tuple[Session, Outcome]:
        """Stores the command's effect, unless a request with the same Idempotency-Key has done so."""

        def change(update: Update) -> Outcome:
            outcome = context.earlier_outcome(update.session) or command(update)
            context.remember(update.session, outcome)
            return outcome

        session, outcome = await self.sessions.update(session, change)
        self.leases.tell_holder(session)
        return session, outcome
