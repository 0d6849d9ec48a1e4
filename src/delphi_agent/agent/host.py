"""What the loop needs from its surroundings."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from delphi_agent.agent.arguments import validate
from delphi_agent.agent.context import Context, Step
from delphi_agent.agent.tools import Output, Tool, ToolError
from delphi_agent.llm.messages import ToolCall, UserMessage
from delphi_agent.llm.provider import Provider, Request
from delphi_agent.llm.reply import Reply

Data = dict[str, Any]


class Host:
    """Keeps a conversation in memory. A server overrides the methods, to store, meter and police it.

    An exception from a method ends the run, except that one from `execute` only fails its call.
    """

    def __init__(
        self,
        tools: Iterable[Tool[Any]] = (),
        on_event: Callable[[str, Data], None] = lambda name, data: None,
        context: Context | None = None,
    ) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self.offered: Sequence[Tool[Any]] = list(self.tools.values())
        self.emit = on_event
        self.on_delta: Callable[[str, str], None] = lambda name, text: on_event(name, {"delta": text})
        self.context = context or Context()
        self.steering: deque[UserMessage] = deque()
        self.follow_ups: deque[UserMessage] = deque()
        self.turns = 0
        self.running: set[str] = set()  # the calls that were announced and have no result yet

    async def record(self, step: Step) -> None:
        """Keeps a step, then says so. Once begun it finishes, even during an abort."""
        self.context.apply(step)
        for name, data in events_of(step):
            self.emit(name, data)

    async def take_steering(self) -> None:
        """Runs before each model call."""
        while self.steering:
            await self.record(self.steering.popleft())

    async def before_finishing(self) -> None:
        """Runs when the agent would otherwise stop. If it records a user message, the agent goes on."""
        if self.follow_ups:
            await self.record(self.follow_ups.popleft())

    async def before_model_call(self) -> None:
        """Also runs before each retry and each summary."""

    async def stream(self, provider: Provider, request: Request, reply: Reply) -> None:
        await provider.stream(request, reply)

    async def before_calls(self, calls: Sequence[ToolCall]) -> None:
        """Runs before any of a reply's open calls."""

    def guard(self, call: ToolCall) -> AbstractAsyncContextManager[Any]:
        """Held from a call's start until its result is recorded."""
        return nullcontext()

    async def execute(self, call: ToolCall) -> Output:
        tool = self.tool_for(call)
        return await tool.run(validate(tool, call), None)

    def tool_for(self, call: ToolCall) -> Tool[Any]:
        if tool := self.tools.get(call.name):
            return tool
        names = ", ".join(tool.name for tool in self.offered) or "none"
        raise ToolError(f"There is no tool named {call.name!r}. The tools are: {names}.")


def events_of(step: Step) -> list[tuple[str, Data]]:
    """The events that report a recorded step."""
    if step.role == "user":
        end = {"role": "user", "text": step.text, "stopReason": None, "usage": None}
        return [("message_start", {"role": "user"}), ("message_end", end)]
    if step.role == "assistant":
        data: Data = {"role": "assistant", "text": step.text, "stopReason": step.stop_reason}
        return [("message_end", {**data, "usage": step.usage.model_dump(), "error": step.error})]
    if step.role == "tool":
        data = {"toolCallId": step.tool_call_id, "toolName": step.tool_name, "result": step.text}
        events = [("tool_completed", {**data, "isError": step.is_error, "details": step.details})]
        if step.pin == "plan" and step.details:
            events.append(("plan_updated", dict(step.details["plan"])))
        return events
    if step.role == "compaction":
        data = {"summary": step.summary.text, "kept": step.kept, "tokensBefore": step.tokens_before}
        return [("compacted", data)]
    return []
