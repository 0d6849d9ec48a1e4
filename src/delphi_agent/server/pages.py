"""JSON answers that may be large: the pages of a list, and some records."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Query, Request, Response
from pydantic_core import to_json

from delphi_agent.capacity.pacing import Pace
from delphi_agent.data import Record
from delphi_agent.protocol.pages import Page
from delphi_agent.server.peers import PIECE_BYTES, SMALL_BYTES, Peer, peer_of

R = TypeVar("R", bound=Record)
Encoded = tuple[bytes | bytearray, str | None]  # an answer's body, and its next cursor

Limit = Annotated[int, Query(ge=1, le=10_000)]
Cursor = Annotated[str | None, Query(max_length=8192, description="The X-Next-Cursor of the page before")]


async def page_response(request: Request, load: Callable[[], Awaitable[Page[R]]]) -> Response:
    peer = peer_of(request.scope)
    return await _within_memory(peer, lambda: _encoded_page(peer, load))


async def record_response(request: Request, load: Callable[[], Awaitable[Record]]) -> Response:
    """For a single record that may be large."""

    async def encoded() -> Encoded:
        return to_json(await load()), None

    return await _within_memory(peer_of(request.scope), encoded)


async def _within_memory(peer: Peer, encode: Callable[[], Awaitable[Encoded]]) -> Response:
    """An answer's size is known only once it is made. If it does not fit in memory, it is dropped, and made
    again when its turn has come."""
    body, cursor = await encode()
    if (size := len(body)) > SMALL_BYTES and not peer.try_hold(size):
        del body
        await peer.stay()
        await peer.reserve(size)
        body, cursor = await encode()
    headers = {"X-Next-Cursor": cursor} if cursor else None
    content = memoryview(body) if len(body) > PIECE_BYTES else bytes(body)
    return Response(content, headers=headers, media_type="application/json")


async def _encoded_page(peer: Peer, load: Callable[[], Awaitable[Page[R]]]) -> Encoded:
    """No budget counts a page while it is made, so a tenant makes only a few at a time."""
    with await peer.peers.page_loads.take(timeout=peer.wait_seconds):
        page, body = await load(), bytearray(b"[")
        with Pace() as pace:
            for item in page.items:
                if len(body) > 1:
                    body += b","
                body += to_json(item)
                await pace.pause()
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
