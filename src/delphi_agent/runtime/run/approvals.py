"""Approvals and client-side tools: the calls that need an answer from the caller."""

from collections.abc import Mapping, Sequence
from typing import Any

from delphi_agent.agent.arguments import validate
from delphi_agent.agent.tools import Tool, ToolError
from delphi_agent.capacity.pacing import paced
from delphi_agent.llm.messages import ToolCall
from delphi_agent.protocol.runs import Answer, PendingInput
from delphi_agent.tools.policy import ClientSideTool, Policy


class InputNeeded(Exception):
    """Leaves the loop, so that the run can wait for the caller without holding a node."""

    def __init__(self, requests: list[PendingInput]) -> None:
        self.requests = requests


async def unanswered(
    calls: Sequence[ToolCall], tools: Mapping[str, Tool[Any]], policy: Policy, answers: Mapping[str, Answer]
) -> list[PendingInput]:
    requests = []
    async for call in paced(calls):
        tool = tools.get(call.name)
        if not tool or policy.access(tool) != "ask" or call.id in answers:
            continue
        try:
            args = await validate(tool, call)
        except ToolError:
            continue  # the call will fail with this error, so nobody is asked
        kind = "tool" if isinstance(tool, ClientSideTool) else "approval"
        requests.append(PendingInput(tool_call_id=call.id, kind=kind, tool_name=call.name, args=args))
    return requests
