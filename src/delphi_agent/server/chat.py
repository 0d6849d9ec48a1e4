"""Starting runs, sending commands, and reading events."""

from functools import partial
from typing import Annotated

import orjson
from fastapi import APIRouter, Header, Query, Request, Response
from starlette.responses import JSONResponse

from delphi_agent.errors import refusal
from delphi_agent.protocol.requests import ChatRequest
from delphi_agent.protocol.views import RunView
from delphi_agent.runtime.events.streams import Stream
from delphi_agent.server.bodies import read_record
from delphi_agent.server.identity import TheNode, Who, WhoStays, caller_of, node_of
from delphi_agent.server.openapi import CHAT_BODY, EVENT_STREAM
from delphi_agent.server.pages import record_response
from delphi_agent.server.peers import peer_of
from delphi_agent.server.streams import EventResponse, unless_left
from delphi_agent.tenancy.identity import Caller

router = APIRouter(prefix="/api", tags=["runs"])


async def _handle(request: Request, caller: Caller, brief: bool = False) -> Stream:
    body = await read_record(request, ChatRequest)
    if body.command != "abort":  # this is how a tenant with too many streams ends them
        await peer_of(request.scope).admit(brief)
    return await node_of(request).chat.handle(caller, body, request.headers.get("idempotency-key"))


@router.post("/chat/stream", response_class=Response, responses=EVENT_STREAM, openapi_extra=CHAT_BODY)
async def stream_chat(request: Request) -> Response:
    """Sends a prompt or a command, and streams what follows."""
    return EventResponse(await _handle(request, await caller_of(request)))


@router.get("/chat/events", response_class=Response, responses={**EVENT_STREAM, 204: {}})
async def follow_events(
    node: TheNode,
    caller: WhoStays,
    session_id: Annotated[str | None, Query(alias="sessionId")] = None,
    run_id: Annotated[str | None, Query(alias="runId")] = None,
    cursor: Annotated[str | None, Query(alias="lastEventId")] = None,
    last_event_id: Annotated[str | None, Header()] = None,
) -> Response:
    """The events after the cursor, then live ones. 204 if the cursor is at the run's last event."""
    stream = await node.queries.follow(caller, session_id, run_id, last_event_id or cursor)
    return EventResponse(stream) if stream else Response(status_code=204)


@router.post(
    "/runs",
    status_code=202,
    response_model=RunView,
    responses={200: {"description": "The data of the `ack`, for a request that makes no run"}},
    openapi_extra=CHAT_BODY,
)
async def start_run(request: Request, node: TheNode) -> RunView | Response:
    """Takes the same body as the stream, and answers with the run at once."""
    caller = await caller_of(request)
    stream = await _handle(request, caller, brief=True)
    if stream.run_id:
        stream.close()
        return await node.queries.run(caller, stream.run_id)
    while not (events := await stream.read()):
        pass
    data = orjson.loads(events[-1].data)
    if events[-1].name == "ack":
        return JSONResponse(data)
    raise refusal(data["reason"], data["message"])


@router.get("/runs/{run_id}", response_model=RunView)
async def get_run(
    request: Request,
    node: TheNode,
    caller: Who,
    run_id: str,
    wait: Annotated[float, Query(ge=0, le=3600)] = 0,
) -> Response:
    """With `wait`, answers when the run has ended or needs input, or after that many seconds."""
    answer = partial(record_response, request, lambda: node.queries.run(caller, run_id, wait))
    if not wait:
        return await answer()
    peer = peer_of(request.scope)
    await peer.stay()
    return await unless_left(peer, answer()) or Response(status_code=204)
