"""AG-UI, the protocol of CopilotKit and other React front ends, as a translation of the chat API."""

import asyncio
import importlib
from typing import Any

from fastapi import APIRouter, Request, Response

from delphi_agent.server.identity import TheNode, WhoStays

router = APIRouter(prefix="/api", tags=["runs"])

_imported = False

_LIST = {"type": "array", "items": {"type": "object"}}
_INPUT = {
    "title": "RunAgentInput",
    "description": "As AG-UI 1.0 defines it.",
    "type": "object",
    "required": ["threadId", "runId", "messages"],
    "properties": {
        "threadId": {"type": "string", "description": "Names the session"},
        "runId": {"type": "string", "description": "A repeat does not run again"},
        "messages": {**_LIST, "description": "The whole history. Only what is new is taken"},
        "tools": {**_LIST, "description": "Tools that the front end runs"},
        "context": {**_LIST, "description": "Added to the new user message"},
        "resume": {**_LIST, "description": "Answers to interrupts, each with the payload {approved}"},
        "state": {"description": "Comes back with the agent's plan under `plan`"},
    },
}
_EVENT = {"type": "object", "required": ["type"], "properties": {"type": {"type": "string"}}}
_STREAM: dict[str, Any] = {
    "description": "Server-sent AG-UI events, from RUN_STARTED to RUN_FINISHED or RUN_ERROR.",
    "content": {"text/event-stream": {"schema": _EVENT}},
}


@router.post(
    "/ag-ui",
    response_class=Response,
    responses={200: _STREAM},
    openapi_extra={"requestBody": {"required": True, "content": {"application/json": {"schema": _INPUT}}}},
)
async def run_ag_ui(request: Request, node: TheNode, caller: WhoStays, agent: str | None = None) -> Response:
    """Runs an agent for an AG-UI front end."""
    # The protocol's types are slow to import, and most servers never need them.
    global _imported
    if not _imported:
        await asyncio.to_thread(importlib.import_module, f"{__name__}.exchange")
        _imported = True
    from delphi_agent.server.ag_ui.exchange import answer

    return await answer(request, node, caller, agent)
