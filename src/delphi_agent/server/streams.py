"""Answers that last: server-sent events, downloads and long polls. Each stops when its client leaves."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Mapping
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from delphi_agent.coordination.base import Event
from delphi_agent.runtime.events.frames import frame
from delphi_agent.runtime.events.streams import Stream
from delphi_agent.server.peers import PIECE_BYTES, Peer, peer_of
from delphi_agent.tasks import cancel_all

T = TypeVar("T")

KEEP_ALIVE = b": keep-alive\n\n"


def body_message(body: bytes, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": more}


async def unless_left(peer: Peer, work: Coroutine[Any, Any, T]) -> T | None:
    """The result of `work`, or None if the client leaves first. Then `work` is cancelled."""
    working, leaving = asyncio.create_task(work), asyncio.create_task(peer.left())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_all([working, leaving])
    return None if working.cancelled() else working.result()


class Download(Response):
    """Raw bytes, of which only one chunk is in memory at a time."""

    def __init__(self, chunks: AsyncIterator[bytes], headers: Mapping[str, str]) -> None:
        self.status_code, self.background, self.media_type = 200, None, "application/octet-stream"
        self.init_headers(headers)
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await unless_left(peer_of(scope), self._send_all(send, scope["method"] == "HEAD"))
        finally:
            if isinstance(self._chunks, AsyncGenerator):
                await self._chunks.aclose()

    async def _send_all(self, send: Send, head_only: bool) -> None:
        if not head_only:
            async for chunk in self._chunks:
                await send(body_message(chunk))
        await send(body_message(b"", more=False))


class EventResponse(Response):
    """Server-sent events. The client's leaving closes the stream, and nothing else."""

    media_type = "text/event-stream"

    def __init__(self, stream: Stream) -> None:
        self.status_code, self.background = 200, None
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache, no-transform"),
            (b"x-accel-buffering", b"no"),
        ]
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        peer = peer_of(scope)
        peer.hold(0)  # the request's body is done with
        listener = asyncio.create_task(self._close_when_left(peer))
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            # In a task of its own, so that an event does not have to resume every middleware.
            await asyncio.create_task(self._send_all(peer))
        finally:
            listener.cancel()
            self._stream.close()

    async def _send_all(self, peer: Peer) -> None:
        stream, more = self._stream, True
        while more:
            events = await stream.read()
            more = not stream.done
            if len(events) == 1 and len(events[0].data) < PIECE_BYTES:
                body = frame(events[0])
            elif sum([len(event.data) for event in events]) < PIECE_BYTES:
                body = b"".join(map(frame, events)) if events or not more else KEEP_ALIVE
            else:
                events = list(events)
                await _send_large(peer, events)
                body = b""
            del events
            await peer.send({"type": "http.response.body", "body": body, "more_body": more})

    async def _close_when_left(self, peer: Peer) -> None:
        await peer.left()
        self._stream.close()


async def _send_large(peer: Peer, events: list[Event]) -> None:
    """Sends events piece by piece, so that a reader that stalls holds no copy of its own."""
    with peer.peers.loans.for_events(events) as loans:
        await peer.borrow(loans)
        pending = bytearray()
        for event in events:
            if len(event.data) < PIECE_BYTES // 2:
                pending += frame(event)
            else:
                head, _, tail = frame(event._replace(data=b"\0")).rpartition(b"\0")
                await peer.send(body_message(bytes(pending + head)))
                await peer.send_held(memoryview(event.data), more=True)
                pending = bytearray(tail)
            if len(pending) >= PIECE_BYTES // 2:
                await peer.send(body_message(bytes(pending)))
                pending.clear()
        await peer.send(body_message(bytes(pending)))
    await peer.borrow([])
