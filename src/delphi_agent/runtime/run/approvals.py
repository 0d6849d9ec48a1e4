"""Approvals and client-side tools: the calls that need an answer from the caller."""

from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from delphi_agent.agent.arguments import validate
from delphi_agent.agent.tools import Tool, ToolError
from delphi_agent.data import iso, now_ms
from delphi_agent.errors import BadRequest, Conflict, TooLarge
from delphi_agent.llm.messages import ToolCall
from delphi_agent.protocol.runs import Answer, PendingInput
from delphi_agent.store.records import RunState
from delphi_agent.tools.policy import ClientSideTool, Policy

ANSWER_TIMEOUT_MS = 24 * 3600 * 1000
MAX_ANSWER_BYTES = 1 << 20  # for all the answers to one reply


class InputNeeded(Exception):
    def __init__(self, requests: list[PendingInput]) -> None:
        self.requests, self.until = requests, now_ms() + ANSWER_TIMEOUT_MS
        for request in requests:
            request.expires_at = iso(self.until)


def needed(
    calls: Sequence[ToolCall], tools: Mapping[str, Tool[Any]], policy: Policy, answers: Mapping[str, Answer]
) -> list[PendingInput]:
    requests = []
    for call in calls:
        tool = tools.get(call.name)
        if not tool or policy.access(tool) != "ask" or call.id in answers:
            continue
        try:
            args = validate(tool, call)
        except ToolError:
            continue  # the call fails by itself
        kind = "tool" if isinstance(tool, ClientSideTool) else "approval"
        requests.append(PendingInput(tool_call_id=call.id, kind=kind, tool_name=call.name, args=args))
    return requests


def answer(run: RunState | None, responses: Sequence[Answer]) -> list[tuple[PendingInput, Answer]]:
    """Takes all of the responses or none. With the last one the run is ready to go on."""
    if not run or run.status != "WAITING" or run.abort_requested or (run.waits_until or 0) <= now_ms():
        raise Conflict("No call is waiting for an answer: it was answered, or it expired.", "not_waiting")
    pending = {request.tool_call_id: request for request in run.pending_inputs}
    taken = []
    for response in responses:
        if not (request := pending.pop(response.tool_call_id, None)):
            if response.tool_call_id in run.answers:
                raise Conflict(f"The call {response.tool_call_id} was answered already.", "already_answered")
            raise BadRequest(f"That toolCallId is not waiting. These are: {', '.join(pending) or 'none'}.")
        if request.kind == "approval" and not response.decision:
            raise BadRequest(f"The call {request.tool_call_id} needs a decision: allow or deny.")
        if request.kind == "tool" and response.result is None and response.decision != "deny":
            raise BadRequest(f"The call {request.tool_call_id} is for the client to run, and needs a result.")
        taken.append((request, response))
    answers = run.answers | {response.tool_call_id: response for response in responses}
    if len(orjson.dumps([each.model_dump() for each in answers.values()])) > MAX_ANSWER_BYTES:
        raise TooLarge("The answers are over 1 MiB. Send a shorter result.")
    run.answers, run.pending_inputs = answers, list(pending.values())
    if not pending:
        run.status, run.waits_until = "ACCEPTED", None
    return taken


def deny_unanswered(run: RunState) -> None:
    for request in run.pending_inputs:
        denial = Answer(
            tool_call_id=request.tool_call_id, decision="deny", message="Nobody answered in time."
        )
        run.answers[request.tool_call_id] = denial
    run.pending_inputs, run.waits_until = [], None
