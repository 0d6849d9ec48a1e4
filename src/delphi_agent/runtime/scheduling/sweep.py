"""Polling the store for work that nobody is doing. Signals may get lost, so this is what makes it certain."""

import asyncio
from collections import defaultdict

from delphi_agent.coordination.base import Coordinator
from delphi_agent.data import now_ms
from delphi_agent.runtime.scheduling.scheduler import Scheduler
from delphi_agent.runtime.sessions.lease import Leases
from delphi_agent.store.base import Due, Store
from delphi_agent.store.records import lease_name
from delphi_agent.tasks import Background

SWEEP_SECONDS = 0.4
PAGE = 1000


class Sweep:
    """Goes through the sessions that have work, one page in each round."""

    def __init__(
        self,
        store: Store,
        coordinator: Coordinator,
        leases: Leases,
        scheduler: Scheduler,
        background: Background,
    ) -> None:
        self._store, self._coordinator = store, coordinator
        self._leases, self._scheduler, self._background = leases, scheduler, background
        self._after: Due | None = None
        self._under_way: set[str] = set()

    async def tick(self) -> None:
        await asyncio.sleep(SWEEP_SECONDS)
        await self.once()

    async def once(self) -> None:
        page = await self._store.due(now_ms(), self._after, PAGE)
        self._after = page[-1] if len(page) == PAGE else None
        self._scheduler.backoff.forget_old()
        elsewhere: dict[str, Due] = {}
        for due in page:
            name = lease_name(due.tenant, due.session_id)
            if lease := self._leases.held.get(name):
                if due.version > lease.session.version:  # the signal of an abort or a steer was lost
                    self._leases.refresh(name)
            elif name not in self._under_way and not self._scheduler.backoff.is_paused(name):
                elsewhere[name] = due
        if elsewhere and not self._scheduler.draining:
            holders = dict(zip(elsewhere, await self._coordinator.owners(list(elsewhere)), strict=True))
            self._hand_out({name: due for name, due in elsewhere.items() if not holders[name]})

    def _hand_out(self, unheld: dict[str, Due]) -> None:
        lines: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for name, due in unheld.items():
            if due.wake_at:  # it needs a slot, so it is not read from the store until one is free
                lines[due.tenant][name] = due.wake_at
            else:
                self._under_way.add(name)
                self._background.spawn(self._look_after(name))
        for tenant, waiting in lines.items():
            self._scheduler.serve_line_soon(tenant, joining=waiting)

    async def _look_after(self, name: str) -> None:
        try:
            if await self._scheduler.advance(name) == "working":
                await self._scheduler.take_over(name)
        finally:
            self._under_way.discard(name)
