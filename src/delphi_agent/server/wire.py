"""Reading bodies and writing answers."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query, Request, Response
from starlette.types import Receive, Scope, Send

from delphi_agent.coordination.base import Event
from delphi_agent.data import Record, parse_json
from delphi_agent.errors import BadRequest, TooLarge
from delphi_agent.protocol.pages import Page
from delphi_agent.protocol.requests import MAX_BODY_BYTES
from delphi_agent.runtime.events.frames import frame
from delphi_agent.runtime.events.streams import Stream

R = TypeVar("R", bound=Record)

UPLOAD_IDLE_SECONDS = 60

Limit = Annotated[int, Query(ge=1, le=10_000)]
Cursor = Annotated[str | None, Query(max_length=8192, description="The X-Next-Cursor of the page before")]


async def page_response(page: Page[R]) -> Response:
    """Encodes a page bit by bit, so that a long one does not hold up other tenants' streams."""
    parts = []
    for number, item in enumerate(page.items, 1):
        parts.append(item.model_dump_json())
        if number % 200 == 0:
            await asyncio.sleep(0)
    headers = {"X-Next-Cursor": page.next_cursor} if page.next_cursor else None
    return Response(f"[{','.join(parts)}]", headers=headers, media_type="application/json")


@dataclass
class _Slice:
    """Cuts the page that a request asks for out of a list."""

    start: int
    limit: int

    async def __call__(self, items: Sequence[R]) -> Response:
        end = self.start + self.limit
        return await page_response(Page(items[self.start : end], str(end) if end < len(items) else None))


async def _slice(cursor: Annotated[int, Query(ge=0)] = 0, limit: Limit = 10_000) -> _Slice:
    return _Slice(cursor, limit)


Paged = Annotated[_Slice, Depends(_slice)]  # pages a list that is in memory


def check_length(request: Request, limit: int, what: str) -> None:
    """Refuses a body that says it is too large before any of it is read."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise TooLarge(f"The body is over {what} of {limit} bytes.")


async def body_of(request: Request) -> AsyncIterator[bytes]:
    """An upload holds its session's lock, so one that stalls is given up."""
    chunks = request.stream()
    while True:
        try:
            async with asyncio.timeout(UPLOAD_IDLE_SECONDS):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise BadRequest(f"No more of the body came for {UPLOAD_IDLE_SECONDS} s.") from None
        if chunk is None:
            return
        yield chunk


async def read_json(request: Request) -> Any:
    # A page of another site can send any other type without a preflight, and with the user's cookies.
    if "origin" in request.headers and not request.headers.get("content-type", "").startswith(
        "application/json"
    ):
        raise BadRequest("Send the header Content-Type: application/json.")
    check_length(request, MAX_BODY_BYTES, "the JSON limit")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise TooLarge(f"The body is over the JSON limit of {MAX_BODY_BYTES} bytes.")
    try:
        return parse_json(body.decode("utf-8-sig"))
    except ValueError as error:
        raise BadRequest(f"The body is not JSON in UTF-8: {error}") from None


def frames(events: Sequence[Event]) -> bytes:
    return frame(events[0]) if len(events) == 1 else b"".join(map(frame, events))


class EventResponse(Response):
    """Server-sent events. The client's leaving closes the stream, and nothing else."""

    media_type = "text/event-stream"

    def __init__(self, stream: Stream, encode: Callable[[Sequence[Event]], bytes] = frames) -> None:
        self.status_code, self.background = 200, None
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache, no-transform"),
            (b"x-accel-buffering", b"no"),
        ]
        self._stream, self._encode = stream, encode

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        listener = asyncio.create_task(self._close_when_left(receive))
        try:
            # In a task of its own, so that an event does not have to resume every middleware.
            await asyncio.create_task(self._send_all(send))
        finally:
            listener.cancel()
            self._stream.close()

    async def _send_all(self, send: Send) -> None:
        stream, encode, more = self._stream, self._encode, True
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while more:
            events = await stream.read()
            more = not stream.done
            body = encode(events) if events or not more else b": keep-alive\n\n"
            await send({"type": "http.response.body", "body": body, "more_body": more})

    async def _close_when_left(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._stream.close()
