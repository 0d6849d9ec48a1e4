"""The ASGI app: its routes, and the node behind them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from importlib.metadata import version
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from delphi_agent.capacity.pacing import pacer
from delphi_agent.errors import BadRequest, Forbidden
from delphi_agent.runtime.node import Node
from delphi_agent.server import (
    actuator,
    ag_ui,
    catalog,
    chat,
    console,
    errors,
    files,
    openapi,
    sessions,
    tenant,
)
from delphi_agent.server.identity import Identify, Identity
from delphi_agent.server.parameters import RefuseMisspeltParameters
from delphi_agent.server.peers import Peers
from delphi_agent.settings.schema import Settings
from delphi_agent.tasks import Background
from delphi_agent.telemetry import metrics

MAX_PARAMETERS = 1000  # of a query, which is parsed on the event loop

VERSION = version("delphi-agent")
ROUTERS = [
    chat.router,
    ag_ui.router,
    sessions.router,
    files.router,
    catalog.router,
    tenant.router,
    actuator.router,
    console.router,
]


class DelphiApp(FastAPI):
    """The HTTP API of one node. It opens the node at start-up, or at the first request if it is mounted."""

    node: Node
    identity: Identity
    peers: Peers
    scrape_host: Callable[[], Awaitable[bytes]] | None = None  # set in a worker, for the metrics of all

    def __init__(
        self,
        settings: Settings,
        open_node: Callable[[], AbstractAsyncContextManager[Node]],
        identify: Identify | None,
    ) -> None:
        super().__init__(
            title="Delphi Agent",
            version=VERSION,
            lifespan=self.lifespan,
            docs_url=None,  # its page loads scripts from a CDN
            redoc_url=None,
            openapi_url=None,  # FastAPI's own route builds the document on the event loop
            exception_handlers=errors.HANDLERS,
        )
        self._settings, self._open_node, self._identify = settings, open_node, identify
        self._opened: AsyncExitStack | None = None
        self._opening = asyncio.Lock()
        self._document: bytes | None = None
        self._building = asyncio.Lock()
        self.add_route("/openapi.json", self._serve_document, include_in_schema=False)
        for router in ROUTERS:
            self.router.routes += router.routes
        # AG-UI front ends add parameters of their own. CORS comes later, so that it wraps these refusals.
        strict = [route for route in self.router.routes if route not in ag_ui.router.routes]
        self.add_middleware(RefuseMisspeltParameters, routes=strict)
        if settings.cors_origins:
            self.add_middleware(
                CORSMiddleware,
                allow_origins=settings.cors_origins,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["Retry-After", "X-Next-Cursor", "Content-Disposition"],
            )

    @asynccontextmanager
    async def lifespan(self, _: Any = None) -> AsyncIterator[None]:
        """For a host application to use as its own, so that runs resume at its start and drain at its end."""
        await self._open()
        try:
            yield
        finally:
            if opened := self._opened:
                async with opened:
                    if not self.node.draining:
                        await self.node.drain(self._settings.drain_timeout_seconds)
                self._opened = None

    async def _open(self) -> None:
        async with self._opening, AsyncExitStack() as stack:
            if not self._opened:
                self.node = await stack.enter_async_context(self._open_node())
                self.identity = Identity(self._settings, self.node.store, self._identify)
                stack.push_async_callback(self.identity.close)
                self.peers, loops = Peers(self.node.capacity), Background()
                stack.push_async_callback(loops.close)
                loops.repeat("peers", self.peers.watch)
                loops.repeat("lag", metrics.measure_lag)
                loops.repeat("pacer", lambda: pacer.watch(self.node.capacity.count_tenants))
                self._opened = stack.pop_all()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            if not self._opened:  # Starlette runs no lifespan for an app that is mounted
                await self._open()
            if scope["query_string"].count(b"&") >= MAX_PARAMETERS:
                too_many = BadRequest(f"A query may have at most {MAX_PARAMETERS} parameters.")
                return await errors.response_for(too_many)(scope, receive, send)
            if query := scope["query_string"]:  # an empty parameter, as in ?limit=, counts as absent
                scope["query_string"] = b"&".join(
                    part for part in query.split(b"&") if part.partition(b"=")[2]
                )
            if not self.identity.allows_host(scope):
                refusal = Forbidden("Without PI_AUTH this server answers only as localhost. Set PI_AUTH.")
                return await errors.response_for(refusal)(scope, receive, send)
            return await self.peers.serve(super().__call__, scope, receive, send)
        await super().__call__(scope, receive, send)

    async def _serve_document(self, request: Request) -> Response:
        async with self._building:
            if not self._document:
                document = await asyncio.to_thread(self.openapi)
                if mounted_at := request.scope.get("root_path", "").rstrip("/"):
                    document = {**document, "servers": [{"url": mounted_at}]}
                self._document = orjson.dumps(document)
        return Response(self._document, media_type="application/json")

    def openapi(self) -> dict[str, Any]:
        if not self.openapi_schema:
            openapi.complete(super().openapi())
        return super().openapi()
