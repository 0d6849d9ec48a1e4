"""The way in: a runtime in this process, or a connection to a server."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

import orjson

from delphi_agent.agent.tools import Tool
from delphi_agent.errors import Unavailable
from delphi_agent.llm.provider import Provider
from delphi_agent.sdk.api import Api, Connection
from delphi_agent.sdk.session import Choices, Session
from delphi_agent.sdk.tenant import Tenant
from delphi_agent.tenancy.names import check_tenant, check_user

if TYPE_CHECKING:
    from delphi_agent.llm.scripted import ScriptedModel
    from delphi_agent.settings.schema import Settings

DRAIN_SECONDS = 10  # a server's half hour would look like a hang in a program


class Delphi:
    """Use it with `async with`."""

    def __init__(
        self,
        settings: "Settings | None" = None,
        *,
        tools: Sequence[Tool[Any]] = (),
        providers: Mapping[str, Provider] | None = None,
        model: "ScriptedModel | None" = None,
        **overrides: Any,
    ) -> None:
        """The embedded runtime. Without `settings`, it loads them with `load_settings(**overrides)`."""
        from delphi_agent.app import create_embedded_app
        from delphi_agent.sdk.embedded import Embedded
        from delphi_agent.settings.load import load_settings

        if settings and overrides:
            raise TypeError(f"Give either settings or {', '.join(overrides)}, not both.")
        settings = settings or load_settings(**overrides)
        drain_is_set = "drain_timeout_seconds" in settings.model_fields_set
        app = create_embedded_app(settings, tools=tools, providers=providers, model=model)
        self._connection = Connection(
            Embedded(app, settings.drain_timeout_seconds if drain_is_set else DRAIN_SECONDS)
        )

    @classmethod
    def connect(
        cls,
        url: str,
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        patience: float = 30,
    ) -> Self:
        """A client of a server. `api_key` may also be a JWT. It retries for `patience` seconds per outage."""
        from delphi_agent.sdk.remote import Remote

        sent = {name.lower(): value for name, value in (headers or {}).items()}
        if api_key:
            sent["authorization"] = f"Bearer {api_key.strip()}"
        delphi = cls.__new__(cls)
        delphi._connection = Connection(Remote(url), patience, sent, names_user=None if sent else False)
        return delphi

    async def __aenter__(self) -> Self:
        await self._connection.transport.open()
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        """Embedded runs get a while to end, or none after an exception. Then they are stopped and stored."""
        await self._connection.transport.close(hurry=kind is not None)

    def tenant(self, tenant: str | None = None, *, user: str | None = None) -> Tenant:
        """What a key or token names may be left out. A user that nothing names is `default`."""
        if tenant is not None:
            check_tenant(tenant)
        if user is not None:
            check_user(user)
        return Tenant(Api(self._connection, tenant, user))

    async def create_session(
        self, tenant: str, *, user: str | None = None, id: str | None = None, **choices: Unpack[Choices]
    ) -> Session:
        return await self.tenant(tenant, user=user).create_session(id, **choices)

    async def healthy(self, *, liveness: bool = False) -> bool:
        """Whether it takes runs now, or with `liveness`, whether its process works. It asks only once."""
        path = "/actuator/health/liveness" if liveness else "/actuator/health"
        try:
            async with Api(self._connection).open("GET", path):
                return True
        except Unavailable:
            return False

    async def info(self) -> dict[str, Any]:
        """The node's id, version and back ends."""
        return dict(orjson.loads((await Api(self._connection).fetch("GET", "/actuator/info"))[0]))

    async def metrics(self) -> str:
        """In Prometheus's text format."""
        return (await Api(self._connection).fetch("GET", "/actuator/prometheus"))[0].decode()
