"""A session's files. Bodies are raw bytes, streamed in both directions."""

from collections.abc import AsyncIterator
from itertools import islice
from typing import Annotated
from urllib.parse import quote, unquote

from fastapi import APIRouter, Query, Request, Response
from starlette.convertors import PathConvertor, register_url_convertor

from delphi_agent.capacity.pacing import Pace
from delphi_agent.capacity.plan import MB
from delphi_agent.errors import TooLarge
from delphi_agent.protocol.pages import Page
from delphi_agent.protocol.views import EntryView
from delphi_agent.server.bodies import declared_length
from delphi_agent.server.identity import TheNode, Who, WhoStays
from delphi_agent.server.openapi import RAW_ANSWER, RAW_BODY
from delphi_agent.server.pages import Cursor, Limit, page_response
from delphi_agent.server.peers import SMALL_BYTES, peer_of
from delphi_agent.server.streams import Download
from delphi_agent.workspace.packs import Room
from delphi_agent.workspace.tree import FileInfo, Snapshot

UPLOAD_MEMORY = 10 * MB  # mostly the buffer of the pack that is being written
DOWNLOAD_MEMORY = MB


class _FilePath(PathConvertor):
    regex = "(?s:.*)"  # Starlette's own stops at a line break, which a file's name may hold


register_url_convertor("delphi_file", _FilePath())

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
    return Download(chunks, headers)


async def _wait_to_upload(request: Request, archive: bool) -> None:
    """Takes an upload's memory. This comes before the session's lock, so that waiting blocks no run."""
    length = declared_length(request)
    # A small archive may unpack to anything.
    cost = UPLOAD_MEMORY if archive or length is None else min(UPLOAD_MEMORY, 4 * length)
    if cost > SMALL_BYTES:
        await peer_of(request.scope).reserve(cost, unread_body=length is None or length > SMALL_BYTES)


@router.get("/files", response_model=list[FileInfo])
async def list_files(
    request: Request,
    node: TheNode,
    caller: Who,
    session_id: str,
    at: At = None,
    cursor: Cursor = None,
    limit: Limit = 1000,
) -> Response:
    """Files, folders and links, by path."""
    key, snapshot = await node.queries.snapshot_at(caller, session_id, at)

    async def load() -> Page[FileInfo]:
        found, items = await node.workspaces.listing(key, snapshot, unquote(cursor or "")), []
        with Pace() as pace:
            for item in islice(found, limit + 1):
                items.append(item)
                await pace.pause()
        return Page(items[:limit], quote(items[limit - 1].path) if items[limit:] else None)

    return await page_response(request, load)


@router.get("/files/{path:delphi_file}", response_class=Response, responses=RAW_ANSWER)
async def download_file(
    request: Request, node: TheNode, caller: WhoStays, session_id: str, path: str, at: At = None
) -> Response:
    key, snapshot = await node.queries.snapshot_at(caller, session_id, at)
    entry = await node.workspaces.find_file(key, snapshot, path)
    if entry.size > SMALL_BYTES:
        await peer_of(request.scope).reserve(min(DOWNLOAD_MEMORY, 4 * entry.size))
    return _download(await node.workspaces.read_file(key, entry), path.rpartition("/")[2], entry.size)


@router.put("/files/{path:delphi_file}", openapi_extra=RAW_BODY)
async def upload_file(
    request: Request, node: TheNode, caller: WhoStays, session_id: str, path: str, project: Project = None
) -> EntryView:
    """Makes the session if need be. Answers with the entry that records the change."""

    async def put(key: str, snapshot: str | None, limit: int, room: Room) -> Snapshot:
        if (declared_length(request) or 0) > limit:
            raise TooLarge(f"The body is over the workspace limit of {limit} bytes.")
        return await node.workspaces.put(key, snapshot, path, peer_of(request.scope).body(), limit, room)

    await _wait_to_upload(request, archive=False)
    return await node.changes.change_files(
        caller, session_id, "file_uploaded", put, create=True, project=project
    )


@router.delete("/files/{path:delphi_file}")
async def delete_file(node: TheNode, caller: Who, session_id: str, path: str) -> EntryView:
    """Removes a file, or a folder with all in it."""

    async def remove(key: str, snapshot: str | None, limit: int, room: Room) -> Snapshot:
        return await node.workspaces.remove(key, snapshot, path)

    return await node.changes.change_files(caller, session_id, "file_deleted", remove)


@router.get("/workspace.tar.gz", response_class=Response, responses=RAW_ANSWER)
async def download_workspace(
    request: Request, node: TheNode, caller: WhoStays, session_id: str, at: At = None
) -> Response:
    await peer_of(request.scope).reserve(2 * DOWNLOAD_MEMORY)  # the compressor takes as much again
    chunks = await node.workspaces.export(*await node.queries.snapshot_at(caller, session_id, at))
    return _download(chunks, f"{session_id}.tar.gz")


@router.put("/workspace.tar.gz", openapi_extra=RAW_BODY)
async def upload_workspace(
    request: Request, node: TheNode, caller: WhoStays, session_id: str, project: Project = None
) -> EntryView:
    """Replaces all files. An archive with a path that leads outside is refused whole."""

    async def replace(key: str, snapshot: str | None, limit: int, room: Room) -> Snapshot:
        return await node.workspaces.replace(key, snapshot, peer_of(request.scope).body(), limit, room)

    await _wait_to_upload(request, archive=True)
    return await node.changes.change_files(
        caller, session_id, "workspace_uploaded", replace, create=True, project=project
    )
