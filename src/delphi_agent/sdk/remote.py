"""The transport to a server."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import aiohttp
from yarl import URL

from delphi_agent.data import is_http_url
from delphi_agent.errors import ConfigError, Unavailable
from delphi_agent.sdk.transport import CLOSED, Request, Response

CONNECT_SECONDS = 10


class Remote:
    def __init__(self, url: str) -> None:
        if not is_http_url(url):
            raise ConfigError("The server's URL must look like http://127.0.0.1:8080.")
        self._url = URL(url)
        self._base = str(self._url.with_query(None).with_fragment(None)).rstrip("/")
        self._http: aiohttp.ClientSession | None = None

    async def open(self) -> None:
        # With a limit on connections, open streams would keep the command that ends them from being sent.
        connector = aiohttp.TCPConnector(limit=0)
        self._http = aiohttp.ClientSession(
            connector=connector, cookie_jar=aiohttp.DummyCookieJar(), middlewares=[self._once]
        )

    async def _once(
        self, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Hides a lost connection from aiohttp, which would repeat a PUT with what is left of its body."""
        with self._translated():
            return await handler(request)

    @asynccontextmanager
    async def send(self, request: Request) -> AsyncIterator[Response]:
        if not self._http:
            raise RuntimeError(CLOSED)
        with self._translated():
            answer = await self._http.request(
                request.method,
                URL(self._base + request.target, encoded=True),
                headers=request.headers,
                data=request.body or None,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=request.silence),
            )
        try:
            yield Response(answer.status, answer.headers, self._chunks(answer))
        finally:
            answer.release()

    async def _chunks(self, answer: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        with self._translated():
            async for chunk in answer.content.iter_any():
                yield chunk

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except aiohttp.ClientSSLError as error:  # waiting does not mend a certificate
            raise ConfigError(f"No secure connection to {self._url.origin()}: {error}") from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"No answer from {self._url.origin()}: {error}") from error

    async def close(self, hurry: bool) -> None:
        if http := self._http:
            self._http = None
            await http.close()
