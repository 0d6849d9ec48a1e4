"""The parts that the runtime works with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from delphi_agent.agent.tools import Tool
from delphi_agent.catalog.catalog import Catalog
from delphi_agent.coordination.base import Coordinator, Lease
from delphi_agent.errors import Unavailable
from delphi_agent.llm.catalog import ModelCatalog
from delphi_agent.llm.registry import Providers
from delphi_agent.runtime.events.publisher import Publisher
from delphi_agent.runtime.events.streams import Readers
from delphi_agent.runtime.run.registry import ToolRegistry
from delphi_agent.runtime.sessions.branches import Branches
from delphi_agent.sandbox.base import Backend
from delphi_agent.settings.schema import Settings
from delphi_agent.store.base import Store
from delphi_agent.tasks import Background
from delphi_agent.tenancy.ledger import Ledger
from delphi_agent.workspace.workspaces import Workspaces

if TYPE_CHECKING:
    from delphi_agent.runtime.sessions.lease import SessionLease


@dataclass
class Node:
    id: str
    settings: Settings
    store: Store
    coordinator: Coordinator
    workspaces: Workspaces
    sandbox: Backend | None
    catalog: Catalog
    models: ModelCatalog
    providers: Providers
    tools: Sequence[Tool[Any]]  # the host application's own
    draining: bool = False
    admitting: int = 0  # requests under way, which may yet start a run
    owners: dict[str, "SessionLease"] = field(default_factory=dict)  # the sessions held here, by lease name
    last_faults: dict[str, str | None] = field(default_factory=dict)  # by back end, so each is logged once
    subagent_slots: dict[str, Lease] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.background = Background()
        self.ledger = Ledger(self.store)
        self.branches = Branches(self.store)
        self.publisher = Publisher(self.coordinator)
        self.readers = Readers(self.store, self.coordinator)
        self.tool_registry = ToolRegistry(self.settings, self.catalog, self.tools)

    def refuse_if_draining(self) -> None:
        if self.draining:
            raise Unavailable("This node is shutting down. Send the request to another.", "draining")

    async def daily_limit_reached(self, tenant: str) -> str | None:
        limit = self.settings.quota(tenant).daily_token_limit
        if await self.ledger.tokens_today(tenant) < limit:
            return None
        return f"The tenant has used its {limit} tokens for today. The count restarts at 00:00 UTC."
