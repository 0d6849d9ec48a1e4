"""The loop: answer the open calls, take in new messages, ask the model, and again.

It starts from whatever the context holds, so a new prompt, `continue`, an approval and a crash are all the
same to it. To abort it, cancel its task: what had been streamed is recorded first.
"""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from itertools import groupby

from delphi_agent.agent.host import Host
from delphi_agent.agent.tools import Interrupted, Output
from delphi_agent.agent.turn import Agent, Stop, next_reply
from delphi_agent.llm.messages import AssistantMessage, ToolCall
from delphi_agent.tasks import cancel_all, is_cancellation

SIDE_BY_SIDE = 16
CUT_OFF = "Not run: the reply hit the output limit, so the arguments may be incomplete. Send the call again."


async def run(agent: Agent, host: Host) -> AssistantMessage:
    """Returns the final reply, or raises Stop."""
    while True:
        reply, calls = host.context.open_calls()
        if reply and calls and reply.stop_reason == "length":
            await close_calls(host, CUT_OFF)
        elif calls:
            await _answer_calls(host, calls)
        await host.take_steering()
        if not host.context.awaits_reply():
            await host.before_finishing()
        if not host.context.awaits_reply():
            return reply or AssistantMessage(content=[])
        if host.turns >= agent.max_turns:
            raise Stop("TURN_LIMIT", f"The run reached its limit of {agent.max_turns} turns.")
        host.turns += 1
        await next_reply(agent, host)


async def close_calls(host: Host, reason: str) -> None:
    """Gives each open call an error result."""
    for call in host.context.open_calls()[1]:
        _announce(host, call)
        await _record(host, call, Output(reason, is_error=True))


async def _answer_calls(host: Host, calls: Sequence[ToolCall]) -> None:
    try:
        await host.before_calls(calls)
        for parallel, found in groupby(calls, lambda c: c.name in host.tools and host.tools[c.name].parallel):
            group = list(found)
            if parallel and len(group) > 1:
                await _answer_together(host, group)
                continue
            for call in group:
                async with host.guard(call):
                    await _answer(host, call, _execute(host, call))
    except asyncio.CancelledError:
        await close_calls(host, "Not finished: the run was stopped.")
        raise


async def _answer_together(host: Host, calls: Sequence[ToolCall]) -> None:
    places = asyncio.Semaphore(SIDE_BY_SIDE)

    async def execute(call: ToolCall) -> Output:
        async with places:
            return await _execute(host, call)

    tasks = [asyncio.create_task(execute(call)) for call in calls]
    try:
        for call, task in zip(calls, tasks, strict=True):
            await asyncio.wait([task])
            await _answer(host, call, task)
    except asyncio.CancelledError:
        await cancel_all(tasks)
        for call, task in zip(calls, tasks, strict=True):  # those that had finished keep their results
            if call in host.context.open_calls()[1]:
                with suppress(asyncio.CancelledError):
                    await _answer(host, call, task)
        raise
    finally:
        await cancel_all(task for task in tasks if not task.done())


async def _answer(host: Host, call: ToolCall, work: Awaitable[Output]) -> None:
    try:
        output = await work
    except asyncio.CancelledError as abort:
        so_far = f"{abort.__cause__}\n\n" if isinstance(abort.__cause__, Interrupted) else ""
        _announce(host, call)
        await _record(host, call, Output(f"{so_far}Aborted: the run was stopped.".lstrip(), is_error=True))
        raise
    await _record(host, call, output)


async def _execute(host: Host, call: ToolCall) -> Output:
    _announce(host, call)
    try:
        return await host.execute(call)
    except (Exception, asyncio.CancelledError) as error:
        if is_cancellation(error):
            raise
        return Output.of_error(error)


def _announce(host: Host, call: ToolCall) -> None:
    if call.id not in host.running:
        host.running.add(call.id)
        host.emit("tool_started", {"toolCallId": call.id, "toolName": call.name, "args": call.arguments})


async def _record(host: Host, call: ToolCall, output: Output) -> None:
    host.running.discard(call.id)
    await host.record(output.answering(call))
