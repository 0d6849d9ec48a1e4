"""Requests on behalf of one caller: identity, typed errors, retries and paging."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any, TypeVar
from urllib.parse import urlencode

import orjson
from pydantic_core import to_json

from delphi_agent.data import Record
from delphi_agent.errors import DelphiError, Unauthorized, Unavailable
from delphi_agent.sdk.transport import Request, Response, Transport

T = TypeVar("T")
R = TypeVar("R", bound=Record)
Query = Mapping[str, Any]

DEFAULT_USER = "default"
SILENCE_SECONDS = 45  # three of a stream's heartbeats
PAGE = 1000
_ERRORS: dict[int, type[DelphiError]] = {
    **{
        kind.status: kind
        for kind in DelphiError.__subclasses__()
        if kind.__module__ == DelphiError.__module__
    },
    502: Unavailable,  # these two are a proxy's word for it
    504: Unavailable,
}


class Patience:
    """Spaces out the attempts during one outage, and gives up when it has lasted too long."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._since: float | None = None

    def reset(self) -> None:
        self._since = None

    async def wait(self, error: Unavailable) -> None:
        now = time.monotonic()
        self._since = self._since or now
        lasted = now - self._since
        if lasted >= self._seconds:
            raise error
        await asyncio.sleep(min(0.05 + lasted / 2, 2, self._seconds - lasted) * random.uniform(0.5, 1))


@dataclass
class Connection:
    """What all callers of one Delphi share."""

    transport: Transport
    patience: float = 0
    headers: dict[str, str] = field(default_factory=dict)
    names_user: bool | None = False  # whether `headers` say who the user is. None: not known yet


@dataclass(frozen=True)
class Api:
    connection: Connection
    tenant: str | None = None
    user: str | None = None

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        body: bytes | AsyncIterator[bytes] = b"",
        headers: Mapping[str, str] | None = None,
        silence: float = SILENCE_SECONDS,
    ) -> AsyncIterator[Response]:
        """One attempt. An error status is raised."""
        if given := {name: value for name, value in (query or {}).items() if value is not None}:
            path = f"{path}?{urlencode(given)}"
        identity = await self._identity() if path.startswith("/api/") else {}
        request = Request(
            method, path, {**identity, **self.connection.headers, **(headers or {})}, body, silence
        )
        async with self.connection.transport.send(request) as response:
            if response.status >= 300:
                raise await _error_of(response)
            yield response

    async def _identity(self) -> dict[str, str]:
        connection = self.connection
        headers = {"x-tenant-id": self.tenant} if self.tenant else {}
        if not self.user and connection.names_user is None:
            probe = Request("GET", "/api/me", headers | connection.headers, b"", SILENCE_SECONDS)
            async with connection.transport.send(probe) as response:
                if response.status not in (200, Unauthorized.status):
                    raise await _error_of(response)
                connection.names_user = response.status == 200
        if self.user or not connection.names_user:
            headers["x-user-id"] = self.user or DEFAULT_USER
        return headers

    async def patiently(self, attempt: Callable[[], Awaitable[T]], done_if: str | None = None) -> T | None:
        """`done_if` is the code of the error which, on a retry, shows that an earlier attempt took effect."""
        patience, retried = Patience(self.connection.patience), False
        while True:
            try:
                return await attempt()
            except Unavailable as error:
                await patience.wait(error)
                retried = True
            except DelphiError as error:
                if retried and error.code == done_if:
                    return None
                raise

    async def fetch(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        body: Any = None,
        *,
        key: str | None = None,
        done_if: str | None = None,
        silence: float = SILENCE_SECONDS,
    ) -> tuple[bytes, Mapping[str, str]]:
        """A whole answer and its headers. It retries, so the request must be safe to repeat."""
        content, headers = (b"", {}) if body is None else json_content(body, key)

        async def attempt() -> tuple[bytes, Mapping[str, str]]:
            async with self.open(method, path, query, content, headers, silence) as response:
                return await response.read(), response.headers

        return await self.patiently(attempt, done_if) or (b"", {})

    async def one(self, kind: type[R], path: str, query: Query | None = None, method: str = "GET") -> R:
        return kind.model_validate_json((await self.fetch(method, path, query))[0])

    async def pages(
        self, kind: type[R], path: str, query: Query | None = None, limit: int | None = None
    ) -> AsyncIterator[list[R]]:
        """Page after page, until `limit` items have come or there are no more."""
        cursor = None
        while limit is None or limit > 0:
            paging = {"cursor": cursor, "limit": min(limit or PAGE, PAGE)}
            content, headers = await self.fetch("GET", path, {**(query or {}), **paging})
            page = [kind.model_validate(item) for item in orjson.loads(content)]
            yield page
            limit = limit and limit - len(page)
            if not (cursor := headers.get("x-next-cursor")):
                return

    async def many(
        self, kind: type[R], path: str, query: Query | None = None, limit: int | None = None
    ) -> list[R]:
        return [item async for page in self.pages(kind, path, query, limit) for item in page]


def new_key() -> str:
    return token_hex(16)


def json_content(body: Any, key: str | None) -> tuple[bytes, dict[str, str]]:
    headers = {"content-type": "application/json"}
    return to_json(body), headers | ({"idempotency-key": key} if key else {})


async def _error_of(response: Response) -> DelphiError:
    kind, content = _ERRORS.get(response.status, DelphiError), await response.read()
    try:
        body = orjson.loads(content)
        error = kind(body["message"], body["error"])
    except (ValueError, KeyError, TypeError):
        error = kind(f"HTTP {response.status}: {content[:300].decode(errors='replace')}")
    error.status = response.status
    if (seconds := response.headers.get("retry-after", "")).isdecimal():
        error.retry_after = int(seconds)
    return error
