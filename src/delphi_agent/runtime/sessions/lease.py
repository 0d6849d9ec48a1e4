"""Holding a session.

A lease in the coordinator shows that its holder is alive. The holder's fencing token, stored in the session,
is what makes it the only writer: a commit that finds a newer token there is refused.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Literal, Self, TypeVar

from delphi_agent.coordination.base import Coordinator, Lease
from delphi_agent.data import new_id
from delphi_agent.errors import Unavailable
from delphi_agent.runtime.events.frames import envelope_of
from delphi_agent.runtime.events.publisher import Channel, LogWriter, Publisher
from delphi_agent.runtime.sessions import transitions
from delphi_agent.runtime.sessions.repository import NoSession, Sessions
from delphi_agent.runtime.sessions.stopping import StopSignal
from delphi_agent.runtime.sessions.update import Change, Update
from delphi_agent.settings.schema import Settings
from delphi_agent.store.records import Session
from delphi_agent.tasks import Background, uninterrupted

T = TypeVar("T")

# Why a claim failed: the session has a holder, the tenant has no free slot, or somebody else wrote first.
Refusal = Literal["busy", "full", "changed"]
NO_LIMIT = 1 << 40  # on the slots of a pool


class Fenced(Exception):
    """This holder may write no more: the session has a newer one, or the store is away."""


class SessionLease:
    """One claim on a session, by a run or by a command that locks it. Leaving `async with` gives it up."""

    def __init__(self, leases: "Leases", session: Session, grant: Lease, user: str) -> None:
        self.session, self.grant = session, grant
        self.stop_signal = StopSignal()
        self.writer = LogWriter(leases.publisher, grant)
        self.channel = Channel(self.writer, envelope_of(session.tenant, user, session.id, session.active_id))
        self.claimed = False  # whether the token has been stored
        self.fenced = False
        self.freed = False  # whether the coordinator has freed the lease already, with a run's last event
        self.regaining: asyncio.Task[None] | None = None
        self._leases = leases
        self._token = grant.token  # the one in the store
        self._writing = asyncio.Lock()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.release()

    async def store_claim(self, update: Update) -> None:
        async with self._writing:
            self.session.token = self._token
            self.claimed = await self._leases.sessions.try_commit(update)
        self._obey_abort()

    async def commit(self, change: Change[T]) -> T:
        """Like `Sessions.update`, but only while the session still has this holder's token. Raises Fenced."""
        async with self._writing:
            return await self._commit(change)

    async def _commit(self, change: Change[T]) -> T:
        def if_still_holder(update: Update) -> T:
            self._adopt(update.session)
            if self.fenced:
                raise Fenced("Another node has taken the session over.")
            return change(update)

        try:
            return (await self._leases.sessions.update(self.session, if_still_holder))[1]
        except BaseException as error:
            self.fence()  # the session in memory may now be ahead of the stored one
            if isinstance(error, Unavailable | NoSession):
                raise Fenced(str(error)) from error
            raise

    async def refresh(self) -> None:
        """Reads the session again, to learn of an abort, a steer or a takeover."""
        async with self._writing:
            if self._renewing and not self.fenced:
                self._adopt(await self._leases.sessions.load(self.session.tenant, self.session.id))

    def _adopt(self, stored: Session | None) -> None:
        if stored and (stored.key, stored.token) == (self.session.key, self._token):
            self.session = stored
            self._obey_abort()
        else:
            self.fence()

    def _obey_abort(self) -> None:
        if transitions.abort_requested(self.session):
            self.stop_signal.stop(transitions.aborted())

    def fence(self) -> None:
        self.fenced = True
        self.stop_signal.stop(transitions.aborted())

    async def regain(self) -> None:
        """Takes the lease again after the coordinator has lost it or the log, if the store still agrees."""
        await self.refresh()
        coordinator, grant = self._leases.coordinator, replace(self.grant)
        async with self._writing:
            if self.fenced or not self._renewing or grant.token != self.grant.token:
                return
            # If the old lease still stands, this replaces it, so that the slot is never free in between.
            if await coordinator.acquire(grant, self._token, NO_LIMIT) == "taken":
                self.grant = grant
                with suppress(Fenced):
                    await self._commit(lambda update: setattr(update.session, "token", grant.token))
                    self._token = grant.token
                    self.writer.resume(grant, self.channel.envelope)

    @property
    def _renewing(self) -> bool:
        return self._leases.held.get(self.grant.name) is self

    def stop_renewing(self) -> None:
        if self._renewing:
            del self._leases.held[self.grant.name]

    async def release(self) -> None:
        # This comes before any await, so that the lease at least expires, whatever happens next.
        self.stop_renewing()
        if not self.freed:
            await uninterrupted(self._free())

    async def _free(self) -> None:
        with suppress(Unavailable):
            async with self._writing:
                await self._leases.coordinator.release(self.grant)


class Leases:
    """Claims sessions for this node, and keeps its leases alive."""

    def __init__(
        self,
        settings: Settings,
        coordinator: Coordinator,
        sessions: Sessions,
        publisher: Publisher,
        background: Background,
    ) -> None:
        self.coordinator, self.sessions, self.publisher = coordinator, sessions, publisher
        self.held: dict[str, SessionLease] = {}  # by lease name
        # Often enough for a live holder to regain a lost lease before another node takes its run over.
        self.renew_seconds = min(0.5, settings.lease_ttl_ms / 4000, settings.lock_ttl_ms / 4000)
        self._run_ttl_ms, self._lock_ttl_ms = settings.lease_ttl_ms, settings.lock_ttl_ms
        self._background = background

    async def claim_for_run(self, update: Update, slots: int) -> SessionLease | Refusal:
        """Takes the lease and one of the tenant's slots for the run that `update` makes the active one."""
        session, run = update.session, update.session.active
        assert run
        grant = Lease(session.lease_name, run.id, self._run_ttl_ms, pool=session.tenant, log=session.key)
        return await self._claim(update, grant, slots, run.user_id)

    async def claim_as_lock(self, update: Update, user: str) -> SessionLease | Refusal:
        grant = Lease(update.session.lease_name, new_id("lock"), self._lock_ttl_ms, log=update.session.key)
        return await self._claim(update, grant, NO_LIMIT, user)

    async def _claim(self, update: Update, grant: Lease, slots: int, user: str) -> SessionLease | Refusal:
        """Takes the lease, then commits `update` with the new token. After a refusal, reload the session."""
        if grant.name in self.held:
            return "busy"
        session, lease = update.session, None
        transitions.end_compacting(session)  # whoever was compacting has lost the session
        try:
            verdict = await uninterrupted(self.coordinator.acquire(grant, session.token, slots))
            if verdict != "taken":
                return verdict
            if grant.name in self.held:  # a holder here has lost its lease meanwhile, and will regain it
                return "busy"
            lease = self.held[grant.name] = SessionLease(self, session, grant, user)
            await lease.store_claim(update)
            return lease if lease.claimed else "changed"
        finally:
            if lease and not lease.claimed:
                await lease.release()
            elif grant.token and not lease:
                await uninterrupted(self.coordinator.release(grant))

    def tell_holder(self, session: Session) -> None:
        """Makes the session's holder read it again, on any node. The sweep makes up for a lost signal."""
        running = session.active if session.active and session.active.status == "RUNNING" else None
        if session.lease_name in self.held:
            self.refresh(session.lease_name)
        elif work := running or session.compacting:
            self._background.spawn(self._signal(work.node_id, session.lease_name))

    async def _signal(self, node_id: str | None, name: str) -> None:
        with suppress(Unavailable):
            await self.coordinator.signal(node_id, "session", name)

    def refresh(self, name: str) -> None:
        if lease := self.held.get(name):
            self._background.spawn(lease.refresh())

    async def heartbeat(self) -> None:
        await asyncio.sleep(self.renew_seconds)
        if leases := list(self.held.values()):
            renewed = await self.coordinator.renew([lease.grant for lease in leases])
            for lease, still_held in zip(leases, renewed, strict=True):
                lost = not still_held or lease.writer.cut_off
                if lost and (not lease.regaining or lease.regaining.done()):
                    lease.regaining = self._background.spawn(lease.regain())
