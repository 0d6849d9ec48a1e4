"""How a request reaches the API. Nothing above this knows whether that is in this process."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

CLOSED = "This Delphi is not open. Use it inside `async with`."


class Request(NamedTuple):
    method: str
    target: str  # the path and the query, percent-encoded
    headers: Mapping[str, str]
    body: bytes | AsyncIterator[bytes]
    silence: float  # the seconds without a byte after which a server counts as gone


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]  # by lower-case name
    chunks: AsyncIterator[bytes]

    async def read(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks])


class Transport(Protocol):
    async def open(self) -> None: ...

    def send(self, request: Request) -> AbstractAsyncContextManager[Response]:
        """Raises Unavailable, also from `chunks`, if the answer does not come whole. Leaving hangs up."""

    async def close(self, hurry: bool) -> None: ...
