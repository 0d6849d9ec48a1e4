"""One server process: the wiring of the runtime's parts, their background work, health, and the drain."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import Any

from delphi_agent.agent.tools import Tool
from delphi_agent.agent.turn import Stop
from delphi_agent.capacity.plan import Capacity
from delphi_agent.catalog.catalog import Catalog
from delphi_agent.catalog.documents import Problem
from delphi_agent.coordination.base import Coordinator, Event
from delphi_agent.errors import Unavailable
from delphi_agent.llm.catalog import ModelCatalog
from delphi_agent.llm.registry import Providers
from delphi_agent.runtime.commands.changes import Changes
from delphi_agent.runtime.commands.control import Control
from delphi_agent.runtime.commands.dispatch import Dispatcher
from delphi_agent.runtime.commands.history import History
from delphi_agent.runtime.commands.idempotency import Receipts
from delphi_agent.runtime.commands.prompt import Prompts
from delphi_agent.runtime.commands.prune import Pruner
from delphi_agent.runtime.commands.queue_modes import QueueModes
from delphi_agent.runtime.commands.run_input import RunInputs
from delphi_agent.runtime.events.publisher import Publisher
from delphi_agent.runtime.events.readers import Readers
from delphi_agent.runtime.run.agents import AgentFactory
from delphi_agent.runtime.run.compaction import Compactor
from delphi_agent.runtime.run.recovery import Recovery
from delphi_agent.runtime.run.registry import ToolRegistry
from delphi_agent.runtime.run.runner import Claim, Runner
from delphi_agent.runtime.run.setup import RunSetups
from delphi_agent.runtime.run.slots import SubagentSlots
from delphi_agent.runtime.scheduling.deletion import Deletions
from delphi_agent.runtime.scheduling.locks import Locks
from delphi_agent.runtime.scheduling.outbox import Outbox
from delphi_agent.runtime.scheduling.scheduler import Scheduler
from delphi_agent.runtime.scheduling.starter import Starter
from delphi_agent.runtime.scheduling.sweep import Sweep
from delphi_agent.runtime.sessions.branches import Branches
from delphi_agent.runtime.sessions.lease import Leases
from delphi_agent.runtime.sessions.queries import Queries
from delphi_agent.runtime.sessions.repository import Sessions
from delphi_agent.sandbox.base import Backend
from delphi_agent.settings.schema import Settings
from delphi_agent.store.base import Store
from delphi_agent.tasks import Background
from delphi_agent.telemetry import metrics
from delphi_agent.tenancy.ledger import Ledger
from delphi_agent.tenancy.quotas import Quotas
from delphi_agent.tenancy.reports import Reports
from delphi_agent.tenancy.storage import Storage
from delphi_agent.tenancy.tenants import Tenants
from delphi_agent.tools.images import limit_image_memory
from delphi_agent.workspace.workspaces import Workspaces

log = logging.getLogger(__name__)

PROBE_SECONDS = 3
SANDBOX_SWEEP_SECONDS = 10


class Node:
    """Builds each part from the ones that it uses. No part is given the node itself."""

    def __init__(
        self,
        id: str,
        settings: Settings,
        capacity: Capacity,
        store: Store,
        coordinator: Coordinator,
        workspaces: Workspaces,
        sandbox: Backend | None,
        catalog: Catalog,
        models: ModelCatalog,
        providers: Providers,
        tools: Sequence[Tool[Any]],  # the host application's own
    ) -> None:
        self.id, self.settings, self.store, self.coordinator = id, settings, store, coordinator
        self.workspaces, self.sandbox, self.catalog = workspaces, sandbox, catalog
        self.capacity, self.models, self.providers = capacity, models, providers
        self.background = background = Background()
        self._last_faults: dict[str, str | None] = {}  # by back end, so that each outage is logged once

        # tenancy
        self.tenants = tenants = Tenants(settings, models, catalog)
        self.ledger = ledger = Ledger(store)
        self.reports = Reports(store, ledger)
        storage = Storage(store, tenants, workspaces)
        quotas = Quotas(tenants, ledger, coordinator, storage)

        # events
        self.readers = readers = Readers(store, coordinator)
        self._publisher = Publisher(coordinator)

        # sessions
        self.sessions = sessions = Sessions(store, ledger, tenants, workspaces, storage)
        self.leases = leases = Leases(settings, coordinator, sessions, self._publisher, background)
        self.queries = Queries(store, coordinator, tenants, sessions, readers)
        self.branches = branches = Branches(store)

        # run
        self.subagent_slots = SubagentSlots(coordinator, settings.lease_ttl_ms, leases.renew_seconds)
        self._registry = ToolRegistry(settings.builtin_tools, tools)
        setups = RunSetups(
            store,
            tenants,
            self._registry,
            workspaces,
            storage,
            providers,
            sandbox,
            settings.strict_orchestrator,
        )
        agents = AgentFactory(
            setups, branches, quotas, ledger, self.subagent_slots, store, capacity.conversations
        )
        recovery = Recovery(store, coordinator)
        compactor = Compactor(branches, quotas, ledger, providers, settings.run_max_ttl_ms)

        def run(claim: Claim) -> Awaitable[bool]:
            return Runner(claim, agents, recovery, settings.run_max_ttl_ms).run()

        # scheduling
        outbox = Outbox(coordinator)
        deletions = Deletions(store, coordinator, workspaces, branches, readers, leases, outbox, storage)
        starter = Starter(id, tenants, coordinator, leases, outbox, readers, run)
        self.scheduler = scheduler = Scheduler(
            store, coordinator, tenants, sessions, leases, outbox, deletions, starter, background
        )
        self.sweep = Sweep(store, coordinator, leases, scheduler, background)
        locks = Locks(sessions, leases, outbox, deletions, scheduler, ledger, settings.lock_ttl_ms)

        # commands
        inputs = RunInputs(self._registry, workspaces, capacity.conversations)
        receipts = Receipts(store, deletions)
        queue_modes = QueueModes(coordinator, sessions, leases, scheduler, quotas, ledger)
        prompts = Prompts(
            store,
            sessions,
            branches,
            quotas,
            inputs,
            receipts,
            queue_modes,
            scheduler,
            deletions,
            capacity.conversations,
        )
        control = Control(sessions, leases, scheduler, inputs, storage)
        history = History(id, store, sessions, locks, quotas, compactor, background)
        self.changes = Changes(tenants, sessions, locks, ledger, storage)
        self.chat = Dispatcher(
            {
                None: prompts.admit,
                "continue": prompts.admit,
                "abort": control.abort,
                "steer": control.steer,
                "respond": control.respond,
                "compact": history.compact,
                "fork": history.fork,
                "navigate": history.navigate,
                "prune": Pruner(workspaces, sessions, locks, storage).prune,
            },
            tenants,
            receipts,
            readers,
            ledger,
        )

    @property
    def draining(self) -> bool:
        return self.scheduler.draining

    async def start(self) -> None:
        limit_image_memory(self.capacity.images)
        await self.coordinator.open(self, self.store.id)
        await self.catalog.reload()
        repeat = self.background.repeat
        repeat("publisher", self._publisher.append_ready)
        repeat("readers", self.readers.tick)
        repeat("heartbeat", self.leases.heartbeat)
        repeat("subagents", self.subagent_slots.heartbeat)
        repeat("sweep", self.sweep.tick)
        repeat("ledger", self.ledger.tick)
        repeat("disks", self.workspaces.watch_disks)
        repeat("sandboxes", self._sweep_sandboxes)

    async def _sweep_sandboxes(self) -> None:
        await asyncio.sleep(SANDBOX_SWEEP_SECONDS)
        if self.sandbox:
            await self.sandbox.sweep()

    def on_events(self, log: str, previous: int, events: Sequence[Event]) -> None:
        self.readers.on_events(log, previous, events)

    def on_signal(self, topic: str, subject: str) -> None:
        match topic:
            case "watching":  # the subscription to a log stands, and events may have come just before
                self.readers.look_again(subject)
            case "session":  # a command has changed a session that is held here
                self.leases.refresh(subject)
            case "line":  # a slot is free, and runs are waiting for one
                self.scheduler.serve_line_soon(subject)
            case "due" if not self.draining:  # a node that drains has left a run
                self.scheduler.advance_soon(subject)
            # A node that was cut off may have missed a reload. The node that sent one has done its own.
            case "catalog" | "reconnected" if subject != self.id:
                self.background.spawn(self.catalog.reload())

    async def reload_catalog(self) -> Sequence[Problem]:
        """Reloads it on every node, and returns what this one left out."""
        await self.coordinator.signal(None, "catalog", self.id)
        return await self.catalog.reload()

    async def health(self) -> dict[str, str | None]:
        """What is wrong with each part, or None."""
        pings = {
            "store": self.store.ping,
            "coordinator": self.coordinator.ping,
            "objects": self.workspaces.ping,
        }
        faults = dict(
            zip(pings, await asyncio.gather(*(_probe(ping()) for ping in pings.values())), strict=True)
        )
        for name, fault in faults.items():
            if fault and fault != self._last_faults.get(name):
                log.warning("The %s is down: %s", name, fault)
        self._last_faults = faults
        return {
            "drain": "This node is shutting down." if self.draining else None,
            **faults,
            **self.background.faults,
        }

    def update_gauges(self) -> None:
        metrics.ACTIVE_RUNS.set(len(self.readers.local_runs))
        metrics.QUEUE_DEPTH.set(sum(len(lease.session.queue) for lease in self.leases.held.values()))
        metrics.OPEN_STREAMS.set(len(self.readers.all()))

    async def drain(self, timeout: float) -> None:
        """Takes no more work, and returns when the runs here have ended. At the timeout it stops them."""
        self.scheduler.draining = True
        if not await self._becomes_idle(timeout):
            for lease in list(self.leases.held.values()):
                lease.stop_signal.stop(
                    Stop("SHUTDOWN_TIMEOUT", "The node shut down before the run was done.")
                )
            await self._becomes_idle(self.settings.abort_grace_seconds)
        self.readers.close()

    async def _becomes_idle(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while self.chat.under_way or self.leases.held or self.background.jobs:
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(0.01)
        return True

    async def stop(self) -> None:
        """Whatever still runs is left as after a crash, for another node to resume."""
        self.scheduler.draining = True
        for lease in list(self.leases.held.values()):
            lease.fence()
        await self.background.close()
        with suppress(Unavailable):
            await self.ledger.flush()
        await self._registry.close()
        await self.coordinator.close()


async def _probe(ping: Awaitable[None]) -> str | None:
    try:
        await asyncio.wait_for(ping, PROBE_SECONDS)
    except (Unavailable, TimeoutError) as error:
        return str(error) or "It does not answer."
    return None
