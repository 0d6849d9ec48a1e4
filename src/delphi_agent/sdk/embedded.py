"""The transport into an app in this process: an ASGI call, streamed both ways, with no socket."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from delphi_agent.errors import Unavailable
from delphi_agent.sdk.transport import CLOSED, Request, Response
from delphi_agent.server.api import DelphiApp
from delphi_agent.tasks import Background, uninterrupted


class Embedded:
    """The SDK's transport to a runtime in the same process."""

    def __init__(self, app: DelphiApp, drain_seconds: float) -> None:
        self._app, self._drain_seconds = app, drain_seconds
        self._opened: AsyncExitStack | None = None
        self._calls = Background()

    async def open(self) -> None:
        stack = AsyncExitStack()
        await stack.enter_async_context(self._app.lifespan())
        stack.push_async_callback(self._calls.close)
        self._opened = stack

    @asynccontextmanager
    async def send(self, request: Request) -> AsyncIterator[Response]:
        if not self._opened:
            raise RuntimeError(CLOSED)
        exchange = _Exchange(request)
        # In a task of its own, so that a caller who leaves is a disconnect and never cancels a route.
        self._calls.spawn(exchange.serve(self._app))
        try:
            start = await exchange.take()
            yield Response(start["status"], Headers(raw=start["headers"]), exchange.chunks())
        finally:
            exchange.hang_up()

    async def close(self, hurry: bool) -> None:
        if self._opened:
            await uninterrupted(self._close(self._opened, 0 if hurry else self._drain_seconds))

    async def _close(self, opened: AsyncExitStack, drain_seconds: float) -> None:
        async with opened:
            await self._app.node.drain(drain_seconds)
            self._opened = None
            await asyncio.sleep(0)  # the streams that were just closed hand over their last events


class _Exchange:
    """One request and its answer."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._body_sent = False
        self._answer: asyncio.Queue[Message | None] = asyncio.Queue()
        self._room = asyncio.Semaphore(4)  # a slow reader holds up the app, as it would through a socket
        self._left = asyncio.Event()

    async def serve(self, app: ASGIApp) -> None:
        path, _, query = self._request.target.partition("?")
        headers = {"host": "localhost", **self._request.headers}
        scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "scheme": "http",
            "method": self._request.method,
            "path": unquote(path),
            "raw_path": path.encode(),
            "query_string": query.encode(),
            "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
        }
        try:
            await app(scope, self._receive, self._send)
        finally:
            self._answer.put_nowait(None)

    async def _receive(self) -> Message:
        body = self._request.body
        if self._body_sent or self._left.is_set():
            await self._left.wait()
            return {"type": "http.disconnect"}
        if isinstance(body, bytes):
            self._body_sent = True
            return {"type": "http.request", "body": body}
        try:
            chunk = await anext(body, None)
        except Exception:  # the upload's source failed, and the caller is told why
            return {"type": "http.disconnect"}
        self._body_sent = chunk is None
        return {"type": "http.request", "body": chunk or b"", "more_body": chunk is not None}

    async def _send(self, message: Message) -> None:
        if not self._left.is_set():
            await self._room.acquire()
            self._answer.put_nowait(message)

    async def take(self) -> Message:
        if (message := await self._answer.get()) is None:
            raise Unavailable("The runtime stopped before its answer was whole.")
        self._room.release()
        return message

    async def chunks(self) -> AsyncIterator[bytes]:
        more = True
        while more:
            message = await self.take()
            more = message.get("more_body", False)
            if body := message.get("body"):
                yield bytes(body)

    def hang_up(self) -> None:
        self._left.set()
        self._room.release()
