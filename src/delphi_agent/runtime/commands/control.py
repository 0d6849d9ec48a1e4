"""The commands for a run that may be at work on any node. Each is stored first, and its owner told after."""

from delphi_agent.llm.messages import UserMessage
from delphi_agent.runtime.commands import run_input as prompts
from delphi_agent.runtime.commands.context import CommandContext, Outcome
from delphi_agent.runtime.events.streams import Stream
from delphi_agent.runtime.run import approvals as inputs
from delphi_agent.runtime.scheduling import scheduler
from delphi_agent.runtime.sessions import repository as sessions
from delphi_agent.runtime.sessions import transitions as runs
from delphi_agent.store.records import Session

MOST_STEERS = 100
MAX_STEER_BYTES = 6 << 20  # they wait in the session's own document


async def abort(call: CommandContext) -> Stream:
    node, wanted = call.node, call.request.command_args.run_id
    while True:
        session = await sessions.find(node, call.caller, call.session_id)
        if again := call.answer_again(session):
            return again
        run = session.open_run(wanted) if wanted else session.active
        run = run if run and not run.ended else None
        outcome = {"applied": bool(run), "runId": run.id if run else None}
        call.remember(session, outcome)
        if not run:
            stored = not call.keyed or await call.commit(session)
        elif run is session.active:
            run.abort_requested = True
            stored = await call.commit(session)
        else:
            stored = await scheduler.withdraw(node, session, [run], runs.aborted())
        if stored:
            call.audit("command", command="abort", **outcome)
            if run and run.status != "RUNNING":
                await scheduler.schedule_next(node, session.lease_name)
            return call.answer(session, outcome)


async def steer(call: CommandContext) -> Stream:
    message = None
    while True:
        session = await sessions.find(call.node, call.caller, call.session_id)
        if again := call.answer_again(session):
            return again
        message = message or (await prompts.prepare(call, session)).message
        assert message
        if refusal := add_steer(call, session, message):
            return refusal
        if await call.commit(session):
            call.audit("command", command="steer")
            return call.answer(session, steered(session))


def steered(session: Session) -> Outcome:
    return {"applied": True, "activeRunId": session.active_id}


def add_steer(call: CommandContext, session: Session, message: UserMessage) -> Stream | None:
    """Returns the refusal, if too many wait."""
    session.steers.append(message)
    size = sum(len(steer.model_dump_json().encode()) for steer in session.steers)
    if len(session.steers) > MOST_STEERS or size > MAX_STEER_BYTES:
        return call.refuse(
            "QUEUE_FULL", "Too much steering is waiting in this session. Let a run take it first."
        )
    call.remember(session, steered(session))
    return None


async def respond(call: CommandContext) -> Stream:
    node = call.node
    while True:
        session = await sessions.find(node, call.caller, call.session_id)
        if again := call.answer_again(session):
            return again
        node.refuse_if_draining()
        run = session.active
        taken = inputs.answer(run, call.request.command_args.responses)
        assert run
        outcome: Outcome = {"runId": run.id}
        if run.pending_inputs:
            pending = [request.model_dump() for request in run.pending_inputs]
            outcome |= {"applied": True, "status": "WAITING"}
            call.remember(session, dict(outcome))
            outcome["pendingInputs"] = pending  # too large to remember
        else:
            outcome["cursor"] = await node.readers.end_of(session.key)
            call.remember(session, outcome)
        if await call.commit(session):
            break
    for request, answer in taken:
        details = {
            "toolCallId": request.tool_call_id,
            "toolName": request.tool_name,
            "decision": answer.decision,
        }
        call.audit("input_answered", runId=run.id, **details)
    await node.ledger.flush()
    if not run.pending_inputs:
        node.background.spawn(scheduler.schedule_next(node, session.lease_name))
    return call.answer(session, outcome)
