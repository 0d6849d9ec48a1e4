"""How a route learns of its node and its caller."""

from collections.abc import Awaitable, Callable
from typing import Annotated, cast

from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.types import Scope

from delphi_agent.capacity.budget import current_tenant
from delphi_agent.errors import Forbidden, Unauthorized
from delphi_agent.runtime.node import Node
from delphi_agent.server.peers import peer_of
from delphi_agent.settings.schema import Settings
from delphi_agent.store.base import Store
from delphi_agent.tasks import resolved
from delphi_agent.tenancy.identity import Authenticator, Caller
from delphi_agent.tenancy.names import check_namespace

Identify = Callable[[Request], Caller | Awaitable[Caller | None] | None]


class Identity:
    """PI_AUTH, unless a host application brings its own function."""

    def __init__(self, settings: Settings, store: Store, own: Identify | None) -> None:
        self._authenticator, self._own = Authenticator(settings, store), own
        self.mode = "custom" if own else settings.auth or "local"
        self.close = self._authenticator.close

    def allows_host(self, scope: Scope) -> bool:
        return self._authenticator.allows_host(Headers(scope=scope).get("host"))

    async def caller(self, request: Request) -> Caller:
        if not self._own:
            return await self._authenticator.identify(request.headers)
        if caller := await resolved(self._own(request)):
            return caller
        raise Unauthorized("Sign in first.")

    async def admit(self, request: Request) -> None:
        await (self.caller(request) if self._own else self._authenticator.admit(request.headers))


def identity_of(request: Request) -> Identity:
    return cast(Identity, request.app.identity)


def node_of(request: Request) -> Node:
    return cast(Node, request.app.node)


async def caller_of(request: Request) -> Caller:
    caller = await identity_of(request).caller(request)
    current_tenant.set(caller.tenant)
    if request.scope["query_string"]:
        check_namespace(caller.tenant, request.query_params.get("namespace"))
    return caller


async def _brief(request: Request) -> Caller:
    caller = await caller_of(request)
    await peer_of(request.scope).admit(brief=True)
    return caller


async def _staying(request: Request) -> Caller:
    caller = await caller_of(request)
    await peer_of(request.scope).admit()
    return caller


async def _admin(request: Request) -> Caller:
    caller = await _brief(request)
    if not caller.admin:
        raise Forbidden("This needs an admin of the tenant.")
    return caller


async def _anyone(request: Request) -> None:
    await identity_of(request).admit(request)


async def _node(request: Request) -> Node:
    return node_of(request)


TheNode = Annotated[Node, Depends(_node)]
Who = Annotated[Caller, Depends(_brief)]
WhoStays = Annotated[Caller, Depends(_staying)]  # for a stream or a transfer
Admin = Annotated[Caller, Depends(_admin)]
ANYONE = [Depends(_anyone)]
