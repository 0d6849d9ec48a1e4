"""The sockets of `delphi serve`: uvicorn's HTTP protocol, with limits on their number, time and buffers.

This file bounds a connection while no request is under way on it. peers.py bounds the requests.
"""

import asyncio
import math
import socket
import struct
import sys
import time
from collections import OrderedDict, deque
from contextlib import suppress
from http import HTTPStatus
from itertools import chain, islice
from typing import Any

import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from delphi_agent.capacity.budget import Budget
from delphi_agent.server.peers import HANG_UP, PATIENCE_SECONDS, PEER
from delphi_agent.telemetry import metrics

HEAD_SECONDS = 20
KEEP_ALIVE_SECONDS = 75  # longer than the usual load balancer's
MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 200
MAX_PIPELINED = 16  # requests that wait on one connection
UNSENT_BYTES = 32 << 10  # that the kernel keeps for a slow reader, and as many again in this process
LARGE_BODY_BYTES = 1 << 20
DISCARD_PAUSE_SECONDS = 0.01  # after each read of a body that nobody wants
MOST_CLOSED_AT_ONCE = 256
STRANGER = ""  # stands for the tenant of a connection that is new, or whose request is not yet admitted
NEWEST_SPARED = 32  # of the strangers, so that a probe or a new tenant has time to send its request


def tune(listener: socket.socket) -> None:
    """Sets the options that each accepted socket inherits."""
    if sys.platform != "linux":
        return
    # Unlike a small send buffer, this does not slow a fast reader that is far away.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
    # The kernel gives up on a peer that takes no data, also after this process has closed the socket.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 2 * PATIENCE_SECONDS * 1000)


class Sockets:
    """All open connections. At the cap, the oldest idle one of the tenant with the most gives way."""

    def __init__(self, connections: Budget) -> None:
        self._connections = connections
        self.open: set[Connection] = set()
        # By tenant, and each with the time at which it is closed. One whose request has been admitted since
        # is not idle, but is taken out only when that matters.
        self._idle: dict[str, OrderedDict[Connection, float]] = {}
        self._tenants: dict[Connection, str] = {}  # of the idle ones

    @property
    def cap(self) -> int:
        """It falls as requests come in, because each may need a second socket for its model."""
        return self._connections.size * 7 // 4 - self._connections.used

    def set_idle(self, connection: "Connection", seconds: float, tenant: str = STRANGER) -> None:
        if connection in self.open:
            self._take_out(connection)
            self._tenants[connection] = tenant
            self._idle.setdefault(tenant, OrderedDict())[connection] = time.monotonic() + seconds

    def shorten(self, connection: "Connection", seconds: float) -> None:
        if connection in self._tenants:
            deadlines = self._idle[self._tenants[connection]]
            deadlines[connection] = min(deadlines[connection], time.monotonic() + seconds)

    def forget(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self._take_out(connection)

    def make_room(self) -> None:
        def surplus(tenant: str) -> int:
            return len(self._idle[tenant]) - (NEWEST_SPARED if tenant == STRANGER else 0)

        while len(self.open) > self.cap and len(self._tenants) > NEWEST_SPARED:
            connection = next(iter(self._idle[max(self._idle, key=surplus)]))
            self._take_out(connection)
            if not connection.counted:
                connection.drop("displaced")

    async def watch(self) -> None:
        await asyncio.sleep(0.5)
        self.close_overdue(time.monotonic())
        self.make_room()

    def close_overdue(self, now: float) -> None:
        deadlines = chain.from_iterable(each.items() for each in self._idle.values())
        overdue = (connection for connection, deadline in deadlines if deadline <= now)
        for connection in list(islice(overdue, MOST_CLOSED_AT_ONCE)):
            connection.drop("timeout")

    def _take_out(self, connection: "Connection") -> None:
        if (tenant := self._tenants.pop(connection, None)) is not None:
            del self._idle[tenant][connection]
            if not self._idle[tenant]:
                del self._idle[tenant]


class _StopParsing(Exception):
    """Raised in a parser's callback, which is the only way to stop it in the middle of its data."""


class Connection(HttpToolsProtocol):
    """One socket. It counts as idle unless its request is charged to a tenant's connections."""

    def __init__(self, sockets: Sockets, **uvicorns: Any) -> None:
        self._sockets = sockets
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._unparsed = 0  # bytes since the last head or piece of a body
        self._in_head = self._in_body = False
        self._deaf = False  # it takes no more requests
        self._body_bytes = 0
        self._tenant = STRANGER  # of the last request that was answered
        # A body may come in millions of tiny chunks. They are gathered in C, and handed on together.
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append  # type: ignore[method-assign, assignment]
        super().__init__(**uvicorns)

    @property
    def counted(self) -> bool:
        peer = self._unanswered[0].scope.get(PEER) if self._unanswered else None
        return bool(getattr(peer, "counted", False))

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(UNSENT_BYTES)
        self._sockets.open.add(self)
        self._sockets.set_idle(self, HEAD_SECONDS)
        self._sockets.make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._sockets.forget(self)
        for cycle in self._unanswered:  # uvicorn tells only the last of several pipelined requests
            cycle.disconnected = True
            cycle.message_event.set()
        self._unanswered.clear()
        self.pipeline.clear()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)
        self.cycle = self.scope = None  # type: ignore[assignment]  # the scope refers back to this object

    def drop(self, reason: str = "slow_reader") -> None:
        """Closes at once. A plain close would wait until the peer has read all that is buffered."""
        self._sockets.forget(self)
        metrics.CONNECTIONS_DROPPED.labels(reason).inc()
        if self.transport.get_write_buffer_size():
            with suppress(OSError):  # a reset frees the kernel's buffers too
                linger = struct.pack("ii", 1, 0)
                self.transport.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, linger
                )
        self.transport.abort()

    def data_received(self, data: bytes) -> None:
        while data and not self._deaf and not self.transport.is_closing():
            room = MAX_HEAD_BYTES - self._unparsed
            piece, data = data[:room], data[room:]
            self._unparsed += len(piece)
            super().data_received(piece)
            if self._pieces:
                self._hand_on_body()
            if self._unparsed >= MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
                self._refuse_head()
        if self._deaf or (self._in_body and self.cycle.response_complete):
            # Closing now could reset the connection before a client that is still sending reads its answer.
            self.flow.pause_reading()
            self.loop.call_later(DISCARD_PAUSE_SECONDS, self._read_on)

    def _read_on(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def on_message_begin(self) -> None:
        if len(self._unanswered) > MAX_PIPELINED:
            self._deaf, self.cycle.keep_alive = True, False  # the client sends the rest again
            raise _StopParsing
        super().on_message_begin()
        self._in_head = True
        if not self._unanswered:
            self._sockets.shorten(self, HEAD_SECONDS)

    def on_headers_complete(self) -> None:
        if len(self.headers) > MAX_HEADERS:
            self._refuse_head()
            raise _StopParsing
        self.scope[HANG_UP] = self.drop  # type: ignore[literal-required]
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._in_head, self._in_body, self._unparsed, self._body_bytes = False, True, 0, 0
        self._sockets.set_idle(self, math.inf)  # a request has its own time limits

    def _hand_on_body(self) -> None:
        body = b"".join(self._pieces)
        self._pieces.clear()
        self._unparsed, self._body_bytes = 0, self._body_bytes + len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._pieces:
            self._hand_on_body()
        self._in_body = False
        super().on_message_complete()
        if not self._unanswered:
            return self._await_request()
        if self._body_bytes > LARGE_BODY_BYTES and not self.cycle.response_started:
            self.cycle.keep_alive = False  # the kernel has grown this socket's buffer, and never shrinks it

    def on_response_complete(self) -> None:
        peer = self._unanswered.popleft().scope.get(PEER)
        self._tenant = getattr(peer, "tenant", STRANGER)
        super().on_response_complete()
        self._unset_keepalive_if_required()  # any byte would stop uvicorn's timer for good
        if not self._unanswered or self.transport.is_closing():
            self._await_request()
        else:
            self._sockets.set_idle(self, math.inf)

    def _await_request(self) -> None:
        unfinished = self._in_head or self._in_body or self.transport.get_write_buffer_size()
        self._sockets.set_idle(self, PATIENCE_SECONDS if unfinished else KEEP_ALIVE_SECONDS, self._tenant)

    def send_400_response(self, msg: str) -> None:
        if not self._deaf:
            self._refuse(400, "bad_request", "The request is not valid HTTP.")

    def _refuse_head(self) -> None:
        message = f"A request's head may have {MAX_HEAD_BYTES} bytes and {MAX_HEADERS} headers."
        self._refuse(431, "too_large", message)

    def _refuse(self, status: int, code: str, message: str) -> None:
        if self._deaf:
            return
        self._deaf, self.headers = True, []
        if self._unanswered and self._unanswered[0].response_started:
            return self.drop("bad_request")
        body = orjson.dumps({"error": code, "message": message})
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        if self._unanswered:
            self.transport.close()
        else:
            self.transport.write_eof()  # and read on, so that the client can finish sending and see this
        self._sockets.set_idle(self, HEAD_SECONDS)
