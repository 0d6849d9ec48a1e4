"""Requests to one MCP server. This module imports the SDK, which is slow, so it is loaded on first use.

Over HTTP each call has an MCP session of its own on shared sockets. A server that keeps state by session or
cookie therefore never mixes two callers, and a restart leaves nothing stale. A stdio server is one process
for all callers, started again when it has ended. No call is ever sent twice.
"""

import asyncio
import copy
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, cast

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from delphi_agent.agent.tools import Arguments, ToolError
from delphi_agent.data import explain
from delphi_agent.settings.schema import McpServer
from delphi_agent.tasks import cancel_all
from delphi_agent.tools.context import ToolContext

MAX_PAGES = 100
MAX_EVENT_BYTES = 32 << 20  # the SDK's own 1 MB is less than a screenshot
CLOSE_SECONDS = 5

Transport = AbstractAsyncContextManager[Any]


class Link:
    """An open client. A task of its own holds it, since the SDK must be left by the task that entered it."""

    def __init__(self, transport: Callable[[asyncio.Event], Transport], mode: str, timeout: float) -> None:
        self.ended = asyncio.Event()
        self._opened = asyncio.Event()
        self._client: Client | None = None
        self._error: Exception = ConnectionError()
        self.task = asyncio.create_task(self._hold(transport, mode, timeout), name="mcp")

    async def client(self) -> Client:
        await self._opened.wait()
        if not self._client:
            raise self._error
        return self._client

    def close(self) -> None:
        self.ended.set()
        if not self._opened.is_set():
            self.task.cancel()

    async def _hold(self, transport: Callable[[asyncio.Event], Transport], mode: str, timeout: float) -> None:
        # Results go to the model as they are, so a slip in an output schema need not fail a finished call.
        try:
            async with Client(
                transport(self.ended),
                mode=mode,
                cache=None,
                validate_tool_results=False,
                read_timeout_seconds=timeout,
            ) as self._client:
                self._opened.set()
                await self.ended.wait()
        except Exception as error:
            self._error = error
        finally:
            self._client = None
            self._opened.set()
            self.ended.set()


class McpClient:
    """Both requests raise ToolError, whose text never holds the server's URL or headers."""

    def __init__(self, name: str, server: McpServer) -> None:
        self._name = name
        self._server = server
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=20)
        self._http = httpx2.AsyncClient(timeout=server.timeout_seconds, limits=limits) if server.url else None
        self._mode = "auto"  # what the last listing found out, which saves each call a round trip
        self._process: Link | None = None
        self._links: set[Link] = set()

    async def list_tools(self) -> list[types.Tool]:
        tools, cursor = [], None
        async with self._connected("auto", {}) as client:
            modern = client.protocol_version in MODERN_PROTOCOL_VERSIONS
            self._mode = client.protocol_version if modern else "legacy"
            for _ in range(MAX_PAGES):
                page = await client.list_tools(cursor=cursor)
                tools += page.tools
                if not (cursor := page.next_cursor):
                    return tools
        raise ToolError(f"The MCP server {self._name} lists more than {MAX_PAGES} pages of tools.")

    async def call_tool(self, name: str, arguments: Arguments, context: ToolContext) -> types.CallToolResult:
        async def show(progress: float, total: float | None, message: str | None) -> None:
            context.update(message or (f"{progress:g} of {total:g}" if total else f"{progress:g}"))

        headers = {"X-Tenant-Id": context.tenant, "X-User-Id": context.user}
        meta = cast(types.RequestParamsMeta, {"tenantId": context.tenant, "userId": context.user})
        async with self._connected(self._mode, headers) as client:
            return await client.call_tool(name, arguments, progress_callback=show, meta=meta)

    async def close(self) -> None:
        if tasks := [link.task for link in self._links]:
            for link in self._links:
                link.close()
            await asyncio.wait(tasks, timeout=CLOSE_SECONDS)
            await cancel_all(tasks)
        if self._http:
            await self._http.aclose()

    @asynccontextmanager
    async def _connected(self, mode: str, headers: dict[str, str]) -> AsyncIterator[Client]:
        if self._http:
            link = self._open(lambda _: self._over_http(headers), mode)
        elif self._process and not self._process.ended.is_set():
            link = self._process
        else:
            link = self._process = self._open(self._over_stdio, "auto")
        sent = False
        try:
            async with asyncio.timeout(self._server.timeout_seconds):
                client = await link.client()
                sent = True
                yield client
        except Exception as error:
            raise ToolError(f"The MCP server {self._name} {self._describe(error, sent)}") from None
        finally:
            if self._http:
                link.close()

    def _open(self, transport: Callable[[asyncio.Event], Transport], mode: str) -> Link:
        link = Link(transport, mode, self._server.timeout_seconds)
        self._links.add(link)
        link.task.add_done_callback(lambda _: self._links.discard(link))
        return link

    def _over_http(self, headers: dict[str, str]) -> Transport:
        assert self._http and self._server.url
        http = copy.copy(self._http)  # shares the sockets, but not the headers or the cookies
        http.headers = httpx2.Headers(self._server.headers | headers, encoding="utf-8")
        http.cookies = httpx2.Cookies()
        return streamable_http_client(
            self._server.url,
            http_client=http,
            max_sse_event_size=MAX_EVENT_BYTES,
            keep_open_on_network_error=True,
        )

    @asynccontextmanager
    async def _over_stdio(self, ended: asyncio.Event) -> AsyncIterator[Any]:
        """The SDK does not tell when a process ends, so its messages pass through here."""
        server = self._server
        assert server.command
        process = StdioServerParameters(command=server.command, args=server.args, env=server.env)
        send, receive = anyio.create_memory_object_stream[Any]()

        async def relay() -> None:
            with send, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in read:
                    await send.send(message)
            ended.set()

        async with stdio_client(process) as (read, write), receive:
            relaying = asyncio.create_task(relay())
            try:
                yield receive, write
            finally:
                relaying.cancel()

    def _describe(self, error: BaseException, sent: bool) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        unknown = " The call may or may not have taken effect." if sent else ""
        if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
            return f"cannot be reached ({error.__cause__ or 'timed out'})."
        if isinstance(error, TimeoutError | RequestTimeoutError):
            return f"did not answer within {self._server.timeout_seconds:g} s.{unknown}"
        if isinstance(error, ConnectionClosedError | ConnectionError):
            return f"closed the connection.{unknown}"
        if isinstance(error, MCPError):
            return f"answered with an error: {error.message}"
        if isinstance(error, OSError):
            return f"cannot be started: {error.strerror}."
        if isinstance(error, ValidationError):
            return f"sent a malformed answer: {explain(error)}.{unknown}"
        return f"failed with {type(error).__name__}.{unknown}"
