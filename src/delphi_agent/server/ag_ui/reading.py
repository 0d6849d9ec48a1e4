"""Checks an AG-UI request, whose history may be long, in short stretches."""

from typing import Any

from ag_ui.core import Message, RunAgentInput
from pydantic import TypeAdapter, ValidationError

from delphi_agent.capacity.pacing import Pace
from delphi_agent.data import explain, nested_deeper
from delphi_agent.errors import BadRequest, TooLarge
from delphi_agent.protocol.requests import parse

MAX_DEPTH = 100
MAX_ITEMS = 3000  # in any list but `messages`, since such a list is checked in one go

_MESSAGE: TypeAdapter[Message] = TypeAdapter(Message)


async def read_input(body: Any, pace: Pace) -> RunAgentInput:
    if nested_deeper(body, MAX_DEPTH):
        raise BadRequest("The body is nested too deeply.")
    await pace.pause()
    _check_lists(body, "tools", "context", "resume")
    messages = body.get("messages") if isinstance(body, dict) else None
    input = parse(RunAgentInput, {**body, "messages": []} if isinstance(messages, list) else body)
    if not (input.thread_id and input.run_id):
        raise BadRequest("threadId and runId must not be empty.")
    for number, message in enumerate(messages or ()):
        await pace.pause()
        _check_lists(message, "content", "toolCalls", "tool_calls")
        try:
            input.messages.append(_MESSAGE.validate_python(message))
        except ValidationError as error:
            raise BadRequest(f"messages.{number}: {explain(error)}") from None
    return input


def _check_lists(given: Any, *names: str) -> None:
    for name in names if isinstance(given, dict) else ():
        if isinstance(items := given.get(name), list) and len(items) > MAX_ITEMS:
            raise TooLarge(f"{name}: the list is over the limit of {MAX_ITEMS} items.")
