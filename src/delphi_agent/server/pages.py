"""Answering with a page of a list."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Query, Request, Response
from pydantic_core import to_json

from delphi_agent.data import Record
from delphi_agent.protocol.pages import Page
from delphi_agent.server.peers import PIECE_BYTES, SMALL_BYTES, Peer, peer_of
from delphi_agent.server.turns import Turn

R = TypeVar("R", bound=Record)

Limit = Annotated[int, Query(ge=1, le=10_000)]
Cursor = Annotated[str | None, Query(max_length=8192, description="The X-Next-Cursor of the page before")]


async def page_response(request: Request, load: Callable[[], Awaitable[Page[R]]]) -> Response:
    """A page's size is known only once it is loaded. So a tenant loads just a few at a time, and a page that
    does not fit in memory is dropped, and loaded again when its turn has come."""
    peer = peer_of(request.scope)
    body, cursor = await _load(peer, load)
    if (size := len(body)) > SMALL_BYTES and not peer.try_hold(size):
        del body
        await peer.stay()
        await peer.reserve(size)
        body, cursor = await _load(peer, load)
    headers = {"X-Next-Cursor": cursor} if cursor else None
    content = memoryview(body) if len(body) > PIECE_BYTES else bytes(body)
    return Response(content, headers=headers, media_type="application/json")


async def _load(peer: Peer, load: Callable[[], Awaitable[Page[R]]]) -> tuple[bytearray, str | None]:
    with await peer.peers.page_loads.take(timeout=peer.wait_seconds):
        page, body = await load(), bytearray(b"[")
        with Turn(peer.peers.turns) as turn:
            for item in page.items:
                if len(body) > 1:
                    body += b","
                body += to_json(item)
                await turn.pause()
        body += b"]"
        return body, page.next_cursor


@dataclass
class _Slice:
    """Cuts the page that a request asks for out of a list."""

    request: Request
    start: int
    limit: int

    async def __call__(self, items: Sequence[R]) -> Response:
        end = self.start + self.limit

        async def load() -> Page[R]:
            return Page(items[self.start : end], str(end) if end < len(items) else None)

        return await page_response(self.request, load)


async def _slice(request: Request, cursor: Annotated[int, Query(ge=0)] = 0, limit: Limit = 10_000) -> _Slice:
    return _Slice(request, cursor, limit)


Paged = Annotated[_Slice, Depends(_slice)]  # pages a list that is in memory
