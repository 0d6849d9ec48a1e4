"""Refuses a misspelt query parameter, which FastAPI would silently ignore."""

from collections.abc import Iterator, Sequence
from urllib.parse import unquote_plus

from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from delphi_agent.errors import BadRequest
from delphi_agent.server.errors import response_for
from delphi_agent.spelling import nearest

_LIKENESS = 0.8  # high enough that cache busters and a proxy's own parameters pass
_MAX_CHECKED = 32  # parameters of one request, which bounds the work


class RefuseMisspeltParameters:
    """ASGI middleware that answers 400 if a query parameter is a near miss of one that the route takes."""

    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        # `namespace` is in no route's signature, because it is read together with the caller's identity.
        self._routes = [
            (route, [*_parameters(route.dependant), "namespace"])
            for route in routes
            if isinstance(route, APIRoute) and route.path.startswith("/api/")
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["query_string"] and (error := self._check(scope)):
            await response_for(error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check(self, scope: Scope) -> BadRequest | None:
        known = next((names for route, names in self._routes if route.matches(scope)[0] is Match.FULL), [])
        for part in scope["query_string"].split(b"&", _MAX_CHECKED)[:_MAX_CHECKED]:
            name = unquote_plus(part.partition(b"=")[0].decode("latin-1"))
            if name not in known and (meant := nearest(name, known, _LIKENESS)):
                return BadRequest(f"{name}: unknown query parameter. Did you mean {meant}?")
        return None


def _parameters(dependant: Dependant) -> Iterator[str]:
    yield from (parameter.alias for parameter in dependant.query_params)
    for dependency in dependant.dependencies:
        yield from _parameters(dependency)
