"""What a run works with: its agent and model, its tools, its sandbox's limits and its system prompt."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from delphi_agent.agent.tools import Category, Tool
from delphi_agent.agent.turn import Agent
from delphi_agent.data import digest
from delphi_agent.errors import BadRequest, NotFound
from delphi_agent.runtime.node import Node
from delphi_agent.runtime.run import agents as profiles
from delphi_agent.sandbox.base import Limits
from delphi_agent.store.records import RunInput, Session
from delphi_agent.tools.environment import Environment
from delphi_agent.tools.policy import Policy
from delphi_agent.workspace.working_copy import Workspace

CONTEXT_FILES = ("AGENTS.override.md", "AGENTS.md", "AGENTS.MD", "CLAUDE.md", "CLAUDE.MD")
MAX_CONTEXT_FILE_BYTES = 64 << 10


class RunSetup:
    def __init__(
        self, node: Node, tenant: str, profile: profiles.ResolvedAgent, tools: dict[str, Tool[Any]]
    ) -> None:
        self._node, self._tenant = node, tenant
        self.profile, self.tools = profile, tools
        self.quota = node.settings.quota(tenant)
        self.skills = node.catalog.skills(tenant)
        self._instructions = ""

    @classmethod
    async def gather(cls, node: Node, session: Session, input: RunInput) -> Self:
        profile = profiles.resolve(node.settings, node.models, session.tenant, session.options)
        profiles.check_overrides(profile, input)  # again: an earlier run may have changed the agent
        tools = await node.tool_registry.tools(session.tenant, profile.name, input.tools)
        return cls(node, session.tenant, profile, tools)

    async def read_instructions(self, session: Session) -> None:
        """Takes AGENTS.md from the snapshot, so that a run need not restore the files for it."""
        # An eighth of the window at most, since nothing can compact it.
        limit = min(MAX_CONTEXT_FILE_BYTES, self.profile.model.context_window // 2)
        for name in CONTEXT_FILES if session.snapshot else ():
            with suppress(NotFound, BadRequest):
                _, chunks = await self._node.workspaces.read(session.key, session.snapshot, name)
                content = b""
                async for chunk in chunks:
                    content += chunk
                    if len(content) > limit:
                        content = content[:limit] + b"\n[Cut here. Read the file for the rest.]"
                        break
                text = content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").strip()
                self._instructions = f"Instructions from {name} in the workspace:\n\n{text}" if text else ""
                return

    def policy(self, role: str) -> Policy:
        strict = self._node.settings.strict_orchestrator
        return Policy(role, strict, self.quota.deny_tools, self.profile.agent.tools)

    def offered(self, policy: Policy) -> list[Tool[Any]]:
        allowed = [tool for tool in self.tools.values() if policy.access(tool) != "deny"]
        if self._node.sandbox:
            return allowed
        return [tool for tool in allowed if not (tool.category == Category.EXECUTABLE and tool.changes_files)]

    def environment_on(self, workspace: Workspace) -> Environment:
        node, own, quota = self._node, self.profile.agent.sandbox, self.quota
        limits = Limits(
            own.cpu_quota or quota.cpu_quota,
            own.memory_limit or quota.memory_limit,
            own.pids_limit or quota.pids_limit,
            quota.workspace_limit,
        )
        mounts = partial(node.catalog.mounts, self._tenant)
        return Environment(workspace, node.sandbox, limits, mounts, own.image, own.network)

    def agent(self, offered: Sequence[Tool[Any]], last_word: str) -> Agent:
        profile, turns = self.profile, self.quota.max_turns
        reads = any(tool.category in (Category.READONLY, Category.INSTRUCTIONAL) for tool in offered)
        catalog = self._node.catalog.system_section(self._tenant) if reads else ""
        return Agent(
            profile.model,
            self._node.providers,
            system="\n\n".join(filter(None, [profile.system_prompt, catalog, self._instructions, last_word])),
            max_turns=min(turns, profile.agent.limits.max_turns or turns),
            fallback=profile.fallback,
            cache_scope=digest(self._tenant),
        )
