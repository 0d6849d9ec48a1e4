"""Sessions, and their entries and runs."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from delphi_agent.protocol.requests import NewSession, Renaming
from delphi_agent.protocol.views import EntryView, RunView, SessionView
from delphi_agent.server.bodies import read_record
from delphi_agent.server.identity import TheNode, Who
from delphi_agent.server.openapi import json_body
from delphi_agent.server.pages import Cursor, Limit, page_response, record_response

router = APIRouter(prefix="/api/sessions", tags=["sessions"])


@router.get("", response_model=list[SessionView])
async def list_sessions(
    request: Request,
    node: TheNode,
    caller: Who,
    project: Annotated[str | None, Query(alias="projectKey")] = None,
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Response:
    """The most recently changed first."""
    return await page_response(request, lambda: node.queries.sessions(caller, project or None, cursor, limit))


@router.post("", status_code=201, openapi_extra=json_body("NewSession"))
async def create_session(request: Request, node: TheNode, caller: Who) -> SessionView:
    """Makes an empty session. A first prompt or upload does that too."""
    return await node.changes.create(caller, await read_record(request, NewSession))


@router.get("/{session_id}", response_model=SessionView)
async def get_session(request: Request, node: TheNode, caller: Who, session_id: str) -> Response:
    return await record_response(request, lambda: node.queries.session(caller, session_id))


@router.patch("/{session_id}", openapi_extra=json_body("Renaming"))
async def rename_session(request: Request, node: TheNode, caller: Who, session_id: str) -> SessionView:
    name = (await read_record(request, Renaming)).name
    return await node.changes.rename(caller, session_id, name)


@router.delete("/{session_id}", status_code=204)
async def delete_session(node: TheNode, caller: Who, session_id: str) -> None:
    """Removes its entries, runs, events and files. Forks keep theirs."""
    await node.changes.delete(caller, session_id)


@router.get("/{session_id}/entries", response_model=list[EntryView])
async def list_entries(
    request: Request,
    node: TheNode,
    caller: Who,
    session_id: str,
    tree: Annotated[bool, Query(description="Every branch, not only the path to the head")] = False,
    subagent_id: Annotated[
        str | None, Query(alias="subagentId", description="Its transcript instead")
    ] = None,
    cursor: Cursor = None,
    limit: Limit = 1000,
) -> Response:
    """The newest entries, oldest first. The next page holds older ones."""
    return await page_response(
        request, lambda: node.queries.entries(caller, session_id, tree, subagent_id or None, cursor, limit)
    )


@router.get("/{session_id}/runs", response_model=list[RunView])
async def list_runs(
    request: Request, node: TheNode, caller: Who, session_id: str, cursor: Cursor = None, limit: Limit = 100
) -> Response:
    """Newest first."""
    return await page_response(request, lambda: node.queries.runs(caller, session_id, cursor, limit))
