"""A session's files. Bodies are raw bytes, streamed in both directions."""

import asyncio
from collections.abc import AsyncIterator
from itertools import islice
from typing import Annotated
from urllib.parse import quote, unquote

from fastapi import APIRouter, Query, Request, Response
from starlette.responses import StreamingResponse

from delphi_agent.protocol.pages import Page
from delphi_agent.protocol.views import EntryView
from delphi_agent.server.identity import TheNode, Who
from delphi_agent.server.openapi import RAW_ANSWER, RAW_BODY
from delphi_agent.server.wire import Cursor, Limit, body_of, check_length, page_response
from delphi_agent.workspace.tree import FileInfo, Snapshot

router = APIRouter(prefix="/api/sessions/{session_id}", tags=["files"])

At = Annotated[str | None, Query(alias="entryId", description="The files as they were at this entry")]
Project = Annotated[
    str | None, Query(alias="projectKey", max_length=256, description="If this makes the session")
]


def _download(chunks: AsyncIterator[bytes], name: str, size: int | None = None) -> Response:
    # A model wrote these files, so a browser must never show one as a page of this origin.
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}",
        "X-Content-Type-Options": "nosniff",
        "Content-Security-Policy": "sandbox",
        "Cache-Control": "private, no-store",
    }
    if size is not None:
        headers["Content-Length"] = str(size)
    return StreamingResponse(chunks, headers=headers, media_type="application/octet-stream")


@router.get("/files", response_model=list[FileInfo])
async def list_files(
    node: TheNode,
    caller: Who,
    session_id: str,
    at: At = None,
    cursor: Cursor = None,
    limit: Limit = 1000,
) -> Response:
    """Files, folders and links, by path."""
    key, snapshot = await node.queries.snapshot_at(caller, session_id, at)
    found = await node.workspaces.listing(key, snapshot, unquote(cursor or ""))
    items = await asyncio.to_thread(lambda: list(islice(found, limit + 1)))
    return await page_response(Page(items[:limit], quote(items[limit - 1].path) if items[limit:] else None))


@router.get("/files/{path:path}", response_class=Response, responses=RAW_ANSWER)
async def download_file(node: TheNode, caller: Who, session_id: str, path: str, at: At = None) -> Response:
    size, chunks = await node.workspaces.read(*await node.queries.snapshot_at(caller, session_id, at), path)
    return _download(chunks, path.rpartition("/")[2], size)


@router.put("/files/{path:path}", openapi_extra=RAW_BODY)
async def upload_file(
    request: Request, node: TheNode, caller: Who, session_id: str, path: str, project: Project = None
) -> EntryView:
    """Makes the session if need be. Answers with the entry that records the change."""

    async def put(key: str, snapshot: str | None, limit: int) -> Snapshot:
        check_length(request, limit, "the workspace limit")
        return await node.workspaces.put(key, snapshot, path, body_of(request), limit)

    return await node.changes.change_files(
        caller, session_id, "file_uploaded", put, create=True, project=project
    )


@router.delete("/files/{path:path}")
async def delete_file(node: TheNode, caller: Who, session_id: str, path: str) -> EntryView:
    """Removes a file, or a folder with all in it."""

    async def remove(key: str, snapshot: str | None, limit: int) -> Snapshot:
        return await node.workspaces.remove(key, snapshot, path)

    return await node.changes.change_files(caller, session_id, "file_deleted", remove)


@router.get("/workspace.tar.gz", response_class=Response, responses=RAW_ANSWER)
async def download_workspace(node: TheNode, caller: Who, session_id: str, at: At = None) -> Response:
    chunks = await node.workspaces.export(*await node.queries.snapshot_at(caller, session_id, at))
    return _download(chunks, f"{session_id}.tar.gz")


@router.put("/workspace.tar.gz", openapi_extra=RAW_BODY)
async def upload_workspace(
    request: Request, node: TheNode, caller: Who, session_id: str, project: Project = None
) -> EntryView:
    """Replaces all files. An archive with a path that leads outside is refused whole."""

    async def replace(key: str, snapshot: str | None, limit: int) -> Snapshot:
        return await node.workspaces.replace(key, snapshot, body_of(request), limit)

    return await node.changes.change_files(
        caller, session_id, "workspace_uploaded", replace, create=True, project=project
    )
