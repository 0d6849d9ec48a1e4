"""The greedy tenant's ways to call the server. They parse little, to leave the processor to the server."""

import asyncio
import re
import socket
from contextlib import contextmanager

import aiohttp
import orjson

from tests.support.api import script

HEADERS = {"X-Tenant-Id": "greedy", "X-User-Id": "user-1"}
JSON = {"Content-Type": "application/json"}
ERROR_CODE = re.compile(rb'"error": ?"(\w+)"')
TCP_ESTABLISHED = 1
ERROR_RESULT = "error result"


class Refused(Exception):
    """Its text is the status or the cause, as the report shows it."""


def refusal(status, body):
    code = ERROR_CODE.search(body)
    return Refused(f"{status} {code[1].decode()}" if code else str(status))


class Client:
    def __init__(self, port):
        self._port = port
        self.http = aiohttp.ClientSession(
            f"http://127.0.0.1:{port}",
            headers=HEADERS,
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(total=120),
        )

    async def request(self, method, path, **options):
        async with self.http.request(method, path, **options) as response:
            body = await response.read()
        if not response.ok:
            raise refusal(response.status, body)
        return body

    async def upload(self, session, path, content):
        await self.request("PUT", f"/api/sessions/{session}/{path}", data=pieces(content))

    async def delete(self, session):
        """A run that waits for a client tool keeps its session busy, so it is aborted first."""
        for attempts_left in reversed(range(10)):
            try:
                return await self.request("DELETE", f"/api/sessions/{session}")
            except Refused as error:
                if not (attempts_left and str(error).startswith("409")):
                    raise
            await self.abort(session)
            await asyncio.sleep(0.2)

    async def abort(self, session):
        await self.request("POST", "/api/runs", json={"sessionId": session, "command": "abort"})

    async def run(self, session, *steps, abort_at=None, errors_are_fine=False, **more):
        """Reads a run to its end. It aborts the run when an event named `abort_at` comes."""
        body = {"sessionId": session, "modelId": "greedy", "prompt": script(*steps), **more}
        events = bytearray()
        async with self.http.post("/api/chat/stream", json=body) as response:
            if not response.ok:
                raise refusal(response.status, await response.read())
            async for chunk in response.content.iter_any():
                events += chunk
                if abort_at and f"event: {abort_at}".encode() in events:
                    abort_at = None
                    await self.abort(session)
        if b"\ndata: " not in events:
            raise Refused("dropped")
        last = orjson.loads(events.rpartition(b"\ndata: ")[2].partition(b"\n")[0])
        cause = last["data"].get("failureType") or last["data"].get("reason")
        if cause and cause != "ABORTED":
            raise Refused(cause)
        if abort_at:
            raise Refused("ended before the abort")
        if not errors_are_fine and b'"isError":true' in events:
            raise Refused(ERROR_RESULT)

    @contextmanager
    def socket(self):
        with socket.socket() as raw:
            raw.setblocking(False)
            yield Connection(raw, self._port)


class Connection:
    """A bare socket, for requests that an HTTP client would not leave half done."""

    def __init__(self, raw, port):
        self._raw, self._port, self._loop = raw, port, asyncio.get_running_loop()

    async def open(self):
        # Small buffers and Ethernet's packets. Otherwise the kernel would hold megabytes for the server.
        self._raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        self._raw.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 256 << 10)
        self._raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)
        await self._loop.sock_connect(self._raw, ("127.0.0.1", self._port))

    async def ask(self, method, path, more_headers=None):
        await self.open()
        headers = {"Host": f"127.0.0.1:{self._port}", **HEADERS, **(more_headers or {})}
        lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        await self.send("\r\n".join([*lines, "", ""]).encode())

    async def send(self, data):
        await self._loop.sock_sendall(self._raw, data)

    async def answer(self):
        """Reads only the start of the answer. Raises `Refused` unless that says 200."""
        start = await self._loop.sock_recv(self._raw, 1024)
        if not start:
            raise Refused("dropped")
        if (status := int(start.split()[1])) != 200:
            if not ERROR_CODE.search(start):  # the body may come in a packet of its own
                start += await self._loop.sock_recv(self._raw, 1024)
            raise refusal(status, start)

    async def hold(self, seconds):
        """Reads nothing. Returns early, with True, if the server closes the connection."""
        for _ in range(seconds):
            await asyncio.sleep(1)
            if self._raw.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != TCP_ESTABLISHED:
                return True
        return False


async def pieces(content, size=256 << 10):
    view = memoryview(content)
    for start in range(0, len(view), size):
        yield view[start : start + size]
