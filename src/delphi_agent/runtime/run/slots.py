"""The limit on a tenant's subagents, across all nodes."""

import asyncio
from contextlib import suppress

from delphi_agent.coordination.base import Coordinator, Lease
from delphi_agent.errors import Unavailable
from delphi_agent.runtime.sessions.lease import NO_LIMIT


class SubagentSlots:
    """Holds a lease for each subagent on this node. The slots of a node that dies expire."""

    def __init__(self, coordinator: Coordinator, ttl_ms: int, renew_seconds: float) -> None:
        self.held: dict[str, Lease] = {}  # by subagent id
        self._coordinator, self._ttl_ms, self._renew_seconds = coordinator, ttl_ms, renew_seconds

    async def take(self, tenant: str, subagent_id: str, limit: int) -> bool:
        slot = Lease(
            f"{tenant}:subagent/{subagent_id}", subagent_id, self._ttl_ms, pool=f"{tenant}/subagents"
        )
        if await self._coordinator.acquire(slot, 0, limit) != "taken":
            return False
        self.held[subagent_id] = slot
        return True

    async def free(self, subagent_id: str) -> None:
        if slot := self.held.pop(subagent_id, None):
            with suppress(Unavailable):  # then it expires
                await self._coordinator.release(slot)

    async def heartbeat(self) -> None:
        """Renews the slots, and takes again those that the coordinator has lost."""
        await asyncio.sleep(self._renew_seconds)
        if slots := list(self.held.values()):
            for slot, renewed in zip(slots, await self._coordinator.renew(slots), strict=True):
                if not renewed and slot.holder in self.held:
                    await self._coordinator.acquire(slot, 0, NO_LIMIT)
                    if slot.holder not in self.held:  # the subagent ended meanwhile
                        await self._coordinator.release(slot)
