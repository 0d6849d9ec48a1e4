"""Finding work that nobody is doing: what other nodes offer, and what the store shows."""

import asyncio
import time
from contextlib import suppress

from delphi_agent.data import now_ms
from delphi_agent.errors import Unavailable
from delphi_agent.runtime.node import Node
from delphi_agent.runtime.scheduling.scheduler import advance, schedule_next
from delphi_agent.store.records import lease_name

SWEEP_SECONDS = 0.4
# A live owner whose lease vanished with Redis's data gets this long to take it again.
GRACE_SECONDS = 0.75


async def take_offers(node: Node) -> None:
    if node.draining:
        return await asyncio.sleep(1)
    for ticket, name in await node.coordinator.take():
        await node.background.spawn(schedule_next(node, name))  # a job, so that a drain waits for it
        await node.coordinator.acknowledge(ticket)


class Sweep:
    """Polls the store for sessions with work that nobody is doing, and for news that an owner has missed."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._unowned_since: dict[str, float] = {}
        self._under_way: set[str] = set()

    async def once(self) -> None:
        await asyncio.sleep(SWEEP_SECONDS)
        node, elsewhere = self._node, []
        since, self._unowned_since = self._unowned_since, {}  # an outage restarts the grace
        for due in await node.store.due(now_ms()):
            name = lease_name(due.tenant, due.session_id)
            if not (owner := node.owners.get(name)):
                elsewhere.append(name)
            elif due.version > owner.session.version:
                node.background.spawn(owner.refresh())
        if node.draining or not elsewhere:
            return
        owners, now = await node.coordinator.owners(elsewhere), time.monotonic()
        for name, holder in zip(elsewhere, owners, strict=True):
            if holder is None:
                self._unowned_since[name] = since.get(name, now)
                if name not in self._under_way:
                    self._under_way.add(name)
                    node.background.spawn(self._advance(name, now - since.get(name, now) >= GRACE_SECONDS))

    async def _advance(self, name: str, take_over: bool) -> None:
        try:
            with suppress(Unavailable):  # health shows the outage, and the next sweep tries again
                await advance(self._node, name, take_over=take_over)
        finally:
            self._under_way.discard(name)
