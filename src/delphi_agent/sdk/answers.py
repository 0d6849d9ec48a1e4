"""Answers to a waiting run, by hand or from the caller's handlers."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from delphi_agent.agent.tools import Output, Tool
from delphi_agent.protocol.events import Event
from delphi_agent.protocol.runs import Answer, ClientTool, PendingInput
from delphi_agent.tasks import resolved

Approve = Callable[[PendingInput], bool | Answer | Awaitable[bool | Answer]]


def allow(request: PendingInput) -> Answer:
    return Answer(tool_call_id=request.tool_call_id, decision="allow")


def deny(request: PendingInput, message: str | None = None) -> Answer:
    """The model is given the message."""
    return Answer(tool_call_id=request.tool_call_id, decision="deny", message=message)


def tool_result(request: PendingInput, result: Any, is_error: bool = False) -> Answer:
    """For a client's tool. The result is text, or anything that pydantic can write as JSON."""
    return Answer(tool_call_id=request.tool_call_id, result=result, is_error=is_error)


@dataclass
class Handlers:
    """The caller's functions that answer a waiting run: one for approvals, and the client's own tools."""

    approve: Approve | None = None
    tools: Sequence[Tool[Any] | ClientTool] = ()  # a ClientTool is only declared, and answered by hand

    def declared(self) -> list[ClientTool]:
        return [
            ClientTool(name=tool.name, description=tool.description, input_schema=tool.parameters)
            if isinstance(tool, Tool)
            else tool
            for tool in self.tools
        ]

    async def answer(self, request: PendingInput, asked_in: Event) -> Answer | None:
        """None if no handler is for this request."""
        if request.kind == "approval" and self.approve:
            verdict = await resolved(self.approve(request))
            if isinstance(verdict, Answer):
                return verdict
            if not isinstance(verdict, bool):  # "no" is true, and must not allow anything
                raise TypeError(f"`approve` must return a bool, allow(...) or deny(...), not {verdict!r}.")
            return allow(request) if verdict else deny(request)
        for tool in self.tools:
            if request.kind == "tool" and isinstance(tool, Tool) and tool.name == request.tool_name:
                output = await _run(tool, request, asked_in)
                return tool_result(request, output.text, output.is_error)
        return None


async def _run(tool: Tool[Any], request: PendingInput, event: Event) -> Output:
    from delphi_agent.tools.context import ToolContext  # it brings the sandbox's modules along

    no_workspace: Any = None  # that is on the server
    context = ToolContext(
        tenant=event.tenant,
        user=event.user,
        session_id=event.session_id,
        run_id=event.run_id or "",
        call_id=request.tool_call_id,
        environment=no_workspace,
        skills={},
        images=False,
        update=lambda text: None,
    )
    try:
        return await tool.run(request.args, context)
    except Exception as error:
        return Output.of_error(error)
