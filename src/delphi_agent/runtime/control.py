"""The commands for a run that may be at work on any node. Each is stored first, and its owner told after."""

from delphi_agent.llm.messages import UserMessage
from delphi_agent.runtime import inputs, prompts, runs, scheduler, sessions
from delphi_agent.runtime.calls import Call
from delphi_agent.runtime.streams import Said, Stream
from delphi_agent.store.records import RunState, Session

MOST_STEERS = 100
MAX_STEER_BYTES = 6 << 20  # they wait in the session's own document


async def abort(call: Call) -> Stream:
    node, wanted = call.node, call.request.command_args.run_id
    while True:
        session = await sessions.find(node, call.caller, call.session_id)
        if call.id in session.applied:
            return Said([call.ack(True)])
        run = session.open_run(wanted) if wanted else session.active
        if not run or run.ended:
            call.audit("command", command="abort", applied=False)
            return Said([call.ack(False)])
        if run is session.active:
            run.abort_requested = True
            stored = await call.commit(session)
        else:
            call.remember_in(session)
            stored = await scheduler.withdraw(node, session, [run], runs.aborted())
        if stored:
            call.audit("command", command="abort", applied=True, runId=run.id)
            if run.status != "RUNNING":
                await scheduler.hand_on(node, session.namespace, session.id)
            return Said([call.ack(True, run.id, runId=run.id)])


async def steer(call: Call) -> Stream:
    message = None
    while True:
        session = await sessions.find(call.node, call.caller, call.session_id)
        active = session.active.id if session.active else None
        if call.id not in session.applied:
            message = message or (await prompts.prepare(call, session)).message
            assert message
            if refusal := add_steer(call, session, message):
                return refusal
            if not await call.commit(session):
                continue
            call.audit("command", command="steer")
        return Said([call.ack(True, active, activeRunId=active)])


def add_steer(call: Call, session: Session, message: UserMessage) -> Stream | None:
    """Returns the refusal, if too many wait."""
    session.steers.append(message)
    size = sum(len(steer.model_dump_json().encode()) for steer in session.steers)
    if len(session.steers) > MOST_STEERS or size > MAX_STEER_BYTES:
        return call.refuse(
            "QUEUE_FULL", "Too much steering is waiting in this session. Let a run take it first."
        )
    return None


async def respond(call: Call) -> Stream:
    node = call.node
    while True:
        session = await sessions.find(node, call.caller, call.session_id)
        run = session.active
        if call.id in session.applied:
            first = session.applied[call.id]
            return call.follow(session, *first, midway=True) if first else _still_waiting(call, run)
        node.refuse_if_draining()
        taken = inputs.answer(run, call.request.command_args.responses)
        assert run
        newest = await node.coordinator.tail(session.key, 1)
        call.follows = None if run.pending_inputs else (run.id, newest[0].id if newest else 0)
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
    if not call.follows:
        return _still_waiting(call, run)
    node.background.spawn(scheduler.hand_on(node, session.namespace, session.id))
    return call.follow(session, *call.follows, midway=True)


def _still_waiting(call: Call, run: RunState | None) -> Stream:
    if not run:
        return Said([call.ack(True)])
    pending = [request.model_dump() for request in run.pending_inputs]
    return Said([call.ack(True, run.id, status=run.status, pendingInputs=pending)])
