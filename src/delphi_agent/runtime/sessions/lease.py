"""Holding a session: the lease that shows its holder lives, and the fenced commit."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from delphi_agent.agent.turn import Stop
from delphi_agent.coordination.base import Lease
from delphi_agent.data import new_id
from delphi_agent.errors import Unavailable
from delphi_agent.runtime.events.frames import envelope_of
from delphi_agent.runtime.events.publisher import LogWriter
from delphi_agent.runtime.node import Node
from delphi_agent.runtime.scheduling import outbox
from delphi_agent.store.base import Write
from delphi_agent.store.records import Entry, Run, Session

Change = Callable[[Session], Sequence[Entry] | None]
Refusal = Literal["busy", "full", "changed"]
ANY_NUMBER = 1 << 40  # of slots


class Fenced(Exception):
    """This holder may write no more: the session has a newer one, or the store is away."""


class SessionLease:
    def __init__(self, node: Node, session: Session, lease: Lease, envelope: bytes) -> None:
        self.node, self.session, self.lease, self.envelope = node, session, lease, envelope
        self.writer = LogWriter(node.publisher, lease)
        self.on_change: Callable[[], None] = lambda: None  # somebody else wrote, or this owner is fenced
        self.stop: Callable[[Stop], None] = lambda failure: None  # asks the holder to end its work
        self.fenced = False
        self.regaining: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()
        self._released = False

    @classmethod
    async def claim(
        cls,
        node: Node,
        session: Session,
        user: str,
        lease: Lease,
        change: Change = lambda session: None,
        slots: int = ANY_NUMBER,
        new_runs: Sequence[Run] = (),
    ) -> "SessionLease | Refusal":
        """Takes the lease, then stores its token with `change`. After a refusal, reload `session`."""
        if lease.name in node.owners:
            return "busy"
        ended = await outbox.empty(node, session)
        verdict = await node.coordinator.acquire(lease, session.token, slots)
        if verdict != "taken":
            return verdict
        if lease.name in node.owners:  # its lease vanished meanwhile, and it will take it again
            await node.coordinator.release(lease)
            return "busy"
        run_id = lease.holder if lease.pool else None
        owner = cls(node, session, lease, envelope_of(session.tenant, user, session.id, run_id))
        node.owners[lease.name] = owner
        claimed = False
        try:
            async with owner._lock:
                session.token = lease.token
                write = Write(session, change(session) or (), new_runs, ended)
                claimed = await node.ledger.commit(write)
        finally:
            if not claimed:
                await owner.release()
        return owner if claimed else "changed"

    async def commit(self, change: Change) -> Sequence[Entry]:
        """Applies `change` and stores it, with the entries that it returns. Raises Fenced.

        If another caller has written meanwhile, say a steer, `change` runs again on the newer session.
        """
        async with self._lock:
            return await self._commit(change)

    async def _commit(self, change: Change) -> Sequence[Entry]:
        try:
            while not self.fenced:
                token = self.session.token
                entries = change(self.session) or ()
                if await self.node.ledger.commit(Write(self.session, entries)):
                    return entries
                await self._reload(token)
        except BaseException as error:
            self.fence()  # the session in memory is now ahead of the stored one, or may be
            if not isinstance(error, Unavailable):
                raise
            raise Fenced(str(error)) from error
        raise Fenced("Another node has taken the session over.")

    async def refresh(self) -> None:
        async with self._lock:
            if not self.fenced and not self._released:
                await self._reload(self.session.token)

    async def _reload(self, token: int) -> None:
        stored = await self.node.store.session(self.session.tenant, self.session.id)
        if stored and (stored.key, stored.token) == (self.session.key, token):
            self.session = stored
            self.on_change()
        else:
            self.fence()

    def fence(self) -> None:
        if not self.fenced:
            self.fenced = True
            self.on_change()

    async def regain(self) -> None:
        """After the lease or the log has vanished: takes the lease again, if the store still agrees."""
        await self.refresh()
        coordinator, lease = self.node.coordinator, replace(self.lease)
        async with self._lock:
            if self.fenced or self._released or lease.token != self.lease.token:
                return
            await coordinator.release(lease)
            if await coordinator.acquire(lease, self.session.token, ANY_NUMBER) == "taken":
                self.lease = lease
                with suppress(Fenced):
                    await self._commit(lambda session: setattr(session, "token", lease.token))
                    self.writer.resume(lease, self.envelope)

    def stop_renewing(self) -> None:
        """Stops renewing the lease."""
        self._released = True
        if self.node.owners.get(self.lease.name) is self:
            del self.node.owners[self.lease.name]

    async def release(self) -> None:
        self.stop_renewing()
        with suppress(Unavailable):  # then it expires
            async with self._lock:
                await self.node.coordinator.release(self.lease)


def lock_lease(node: Node, session: Session) -> Lease:
    return Lease(session.lease_name, new_id("lock"), node.settings.lock_ttl_ms, log=session.key)


async def heartbeat(node: Node) -> None:
    """Renews every lease of this node, so often that a live owner regains one before it is missed."""
    await asyncio.sleep(min(0.5, node.settings.lease_ttl_ms / 4000, node.settings.lock_ttl_ms / 4000))
    owners = list(node.owners.values())
    if leases := [owner.lease for owner in owners] + list(node.subagent_slots.values()):
        held = await node.coordinator.renew(leases)
        for owner, ok in zip(owners, held, strict=False):
            if (not ok or owner.writer.cut_off) and (not owner.regaining or owner.regaining.done()):
                owner.regaining = node.background.spawn(owner.regain())
