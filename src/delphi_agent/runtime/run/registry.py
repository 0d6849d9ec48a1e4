"""Gathers the tools that a run knows. Policy then decides which of them each agent is offered."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from delphi_agent.agent.tools import Arguments, Category, Output, Tool, ToolError
from delphi_agent.catalog.catalog import Catalog
from delphi_agent.catalog.skills import Skill
from delphi_agent.errors import BadRequest, ConfigError
from delphi_agent.protocol.runs import ClientTool
from delphi_agent.settings.schema import AgentSettings, Settings
from delphi_agent.tools.bash import BASH
from delphi_agent.tools.context import ToolContext
from delphi_agent.tools.edit import EDIT
from delphi_agent.tools.files import LS, READ, WRITE
from delphi_agent.tools.mcp import McpServers
from delphi_agent.tools.planning import TASK_PLANNING
from delphi_agent.tools.policy import ClientSideTool
from delphi_agent.tools.search import FIND, GREP
from delphi_agent.tools.skills import skill_tools
from delphi_agent.tools.subagents import SUBAGENT_TOOLS


class ToolRegistry:
    def __init__(self, settings: Settings, catalog: Catalog, own: Sequence[Tool[Any]]) -> None:
        builtin = [READ, WRITE, EDIT, BASH, GREP, FIND, LS] if settings.builtin_tools else []
        self._fixed: list[Tool[Any]] = [*builtin, TASK_PLANNING, *SUBAGENT_TOOLS, *own]
        names = [tool.name for tool in self._fixed]
        if twice := {name for name in names if names.count(name) > 1}:
            raise ConfigError(f"Two tools are named {twice.pop()}. Give yours another name.")
        self._catalog = catalog
        self._skill_tools: dict[str, tuple[Mapping[str, Skill], list[Tool[Any]]]] = {}
        agents = settings.pi.agents.items()
        self._mcp = {name: McpServers(agent.mcp_servers) for name, agent in agents if agent.mcp_servers}

    async def tools(
        self, tenant: str, agent: str | None, client: Sequence[ClientTool]
    ) -> dict[str, Tool[Any]]:
        """In a fixed order, for the providers' prompt caches. The first of a name wins."""
        remote = await self._mcp[agent].tools() if agent in self._mcp and agent else []
        found: dict[str, Tool[Any]] = {}
        for tool in (*self._fixed, *self._skills_of(tenant), *remote, *map(_client_side, client)):
            found.setdefault(tool.name, tool)
        return found

    def check_names(self, tenant: str, agent: AgentSettings, client: Sequence[ClientTool]) -> None:
        taken = {tool.name for tool in (*self._fixed, *self._skills_of(tenant))}
        for tool in client:
            if tool.name in taken or any(tool.name.startswith(f"{server}_") for server in agent.mcp_servers):
                raise BadRequest(f"tools: the name {tool.name} is taken. Choose another.")
            taken.add(tool.name)

    def _skills_of(self, tenant: str) -> list[Tool[Any]]:
        skills = self._catalog.skills(tenant)
        if not skills:
            return []
        if self._skill_tools.get(tenant, (None,))[0] is not skills:
            if len(self._skill_tools) > 1000:
                self._skill_tools.clear()
            shared = next((tools for known, tools in self._skill_tools.values() if known is skills), None)
            self._skill_tools[tenant] = skills, shared or skill_tools(skills)
        return self._skill_tools[tenant][1]

    async def close(self) -> None:
        await asyncio.gather(*(servers.close() for servers in self._mcp.values()))


def _client_side(tool: ClientTool) -> Tool[Any]:
    async def run(arguments: Arguments, context: ToolContext) -> Output:
        raise ToolError("Only the client can run this tool.")

    return ClientSideTool(tool.name, tool.description, tool.input_schema, run, Category.MUTATING)
