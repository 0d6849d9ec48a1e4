"""The stream that hands each offer of work to one node."""

import asyncio
from time import monotonic
from typing import Any

from delphi_agent.coordination import redis_scripts as scripts
from delphi_agent.coordination.limits import OFFERS_PER_TAKE
from delphi_agent.coordination.redis_connection import Connection, Refused

GROUP = "nodes"
CONSUMER = "node"  # offers are reclaimed by age alone, and a name for each node would stay for ever
RECLAIM_AFTER_MS = 5000
RECLAIM_EVERY_SECONDS = 1


class WorkQueue:
    def __init__(self, key: str, shared: Connection, blocking: Connection) -> None:
        self._key = key
        self._shared = shared
        self._blocking = blocking
        self._next_reclaim = 0.0

    async def offer(self, name: str) -> None:
        await self._shared.run(scripts.OFFER, [self._key], [name])

    async def take(self) -> list[tuple[str, str]]:
        entries = []
        if monotonic() >= self._next_reclaim:
            entries = await self._reclaim()
        try:
            entries = entries or await self._wait()
        except Refused as error:
            if error.reason not in ("NOGROUP", "UNBLOCKED"):  # the queue was lost, before or during the wait
                raise
            entries = await self._reclaim() or await self._wait()
        return [(ticket.decode(), fields[1].decode()) for ticket, fields in entries]

    async def acknowledge(self, ticket: str) -> None:
        await self._shared.run(scripts.ACKNOWLEDGE, [self._key], [GROUP, ticket])

    async def close(self) -> None:
        await self._blocking.close()

    async def _reclaim(self) -> Any:
        self._next_reclaim = monotonic() + RECLAIM_EVERY_SECONDS
        arguments = (GROUP, CONSUMER, RECLAIM_AFTER_MS, OFFERS_PER_TAKE)
        return await self._shared.run(scripts.RECLAIM, [self._key], arguments)

    async def _wait(self) -> Any:
        read = ("XREADGROUP", "GROUP", GROUP, CONSUMER, "COUNT", OFFERS_PER_TAKE)
        try:
            reply = await self._blocking.call(*read, "BLOCK", 1000, "STREAMS", self._key, ">")
        except asyncio.CancelledError:
            self._blocking.disconnect()  # or Redis would still hand the next offer to this node
            raise
        return reply[0][1] if reply else []
