"""What one user of one tenant can reach."""

from datetime import date
from typing import Literal, Unpack
from urllib.parse import quote

from delphi_agent.catalog.resources import ResourceView
from delphi_agent.catalog.skills import SkillView
from delphi_agent.catalog.templates import Template
from delphi_agent.data import new_id
from delphi_agent.protocol.views import (
    AgentView,
    AuditView,
    Me,
    ModelView,
    Reloaded,
    RunView,
    SessionView,
    UsageView,
)
from delphi_agent.sdk.api import Api
from delphi_agent.sdk.run import find_run
from delphi_agent.sdk.session import Choices, Session, fields_of


class Tenant:
    """Lists come whole, unless they are given a `limit`. A period includes both of its ends."""

    def __init__(self, api: Api) -> None:
        self._api = api

    async def create_session(self, id: str | None = None, **choices: Unpack[Choices]) -> Session:
        session = self.session(new_id("session") if id is None else id)
        body = {"sessionId": session.id, **fields_of(choices)}
        await self._api.fetch("POST", "/api/sessions", body=body, done_if="session_exists")
        return session

    def session(self, id: str) -> Session:
        """Sends nothing. If there is no such session, its first prompt or upload makes it."""
        return Session(self._api, id)

    async def sessions(self, *, project: str | None = None, limit: int | None = None) -> list[SessionView]:
        """The most recently changed first."""
        return await self._api.many(SessionView, "/api/sessions", {"projectKey": project}, limit)

    async def find_run(self, id: str) -> RunView:
        return await find_run(self._api, id)

    async def me(self) -> Me:
        return await self._api.one(Me, "/api/me")

    async def audit(
        self, start: date | None = None, end: date | None = None, *, limit: int | None = None
    ) -> list[AuditView]:
        """Newest first."""
        return await self._api.many(AuditView, "/api/audit", _period(start, end), limit)

    async def usage(
        self,
        start: date | None = None,
        end: date | None = None,
        *,
        by: Literal["user", "model", "user,model"] | None = None,
    ) -> list[UsageView]:
        """A row for each UTC day with any use, oldest first."""
        return await self._api.many(UsageView, "/api/usage", {**_period(start, end), "by": by})

    async def usage_today(self) -> UsageView:
        return await self._api.one(UsageView, "/api/usage/today")

    async def models(self, provider: str | None = None) -> list[ModelView]:
        return await self._api.many(ModelView, "/api/catalog/models", {"provider": provider})

    async def agents(self) -> list[AgentView]:
        return await self._api.many(AgentView, "/api/catalog/agents")

    async def skills(self) -> list[SkillView]:
        return await self._api.many(SkillView, "/api/catalog/skills")

    async def skill(self, name: str) -> SkillView:
        return await self._api.one(SkillView, f"/api/catalog/skills/{quote(name, safe='')}")

    async def prompts(self) -> list[Template]:
        return await self._api.many(Template, "/api/catalog/prompts")

    async def resources(self) -> list[ResourceView]:
        return await self._api.many(ResourceView, "/api/catalog/resources")

    async def reload_catalog(self) -> Reloaded:
        return await self._api.one(Reloaded, "/api/catalog/reload", method="POST")


def _period(start: date | None, end: date | None) -> dict[str, str | None]:
    return {"from": start.isoformat() if start else None, "to": end.isoformat() if end else None}
