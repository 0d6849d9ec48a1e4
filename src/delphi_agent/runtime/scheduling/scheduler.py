"""Deciding what a session does next, and when.

`advance` reads a session and does what is due. Any node may call it at any time: after a run or a command,
when a slot is freed, or from the sweep, which makes up for every signal that got lost.

A run that is ready while its tenant has no free slot waits in the tenant's line, which the coordinator keeps.
The line is first in, first out, and a new prompt gets a slot only if the line does not need it.
"""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal
from weakref import WeakValueDictionary

from delphi_agent.coordination.base import Coordinator
from delphi_agent.data import now_ms
from delphi_agent.errors import Unavailable
from delphi_agent.runtime.run.runner import Claim
from delphi_agent.runtime.scheduling.backoff import Backoff
from delphi_agent.runtime.scheduling.deletion import Deletions
from delphi_agent.runtime.scheduling.outbox import Outbox
from delphi_agent.runtime.scheduling.starter import Starter
from delphi_agent.runtime.sessions import transitions
from delphi_agent.runtime.sessions.lease import Leases, Refusal, SessionLease
from delphi_agent.runtime.sessions.repository import Sessions
from delphi_agent.runtime.sessions.update import Update
from delphi_agent.store.base import Store
from delphi_agent.store.records import Run, Session, split_lease_name
from delphi_agent.tasks import Background
from delphi_agent.tenancy.tenants import Tenants

log = logging.getLogger(__name__)

# A live holder whose lease has vanished with Redis's data gets this long to take it again.
GRACE_SECONDS = 0.75

# Where `advance` has left a session.
Standing = Literal[
    "started",
    "working",  # the store says that a node is at work on the session
    "full",  # its run waits in line
    "draining",  # its run is left for another node
    "nothing",  # nothing is due, somebody else holds the session, or the attempt failed
]


class Scheduler:
    """Moves sessions on: it starts the runs that are ready, and finishes what others have left undone."""

    def __init__(
        self,
        store: Store,
        coordinator: Coordinator,
        tenants: Tenants,
        sessions: Sessions,
        leases: Leases,
        outbox: Outbox,
        deletions: Deletions,
        starter: Starter,
        background: Background,
    ) -> None:
        self._store, self._coordinator, self._tenants = store, coordinator, tenants
        self._sessions, self._leases, self._outbox = sessions, leases, outbox
        self._deletions, self._starter, self._background = deletions, starter, background
        self.draining = False
        self.backoff = Backoff()
        self._advancing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def refuse_if_draining(self) -> None:
        if self.draining:
            raise Unavailable("This node is shutting down. Send the request to another.", "draining")

    async def start(self, session: Session, run: Run) -> SessionLease | Refusal:
        """Claims the session for this run, and sets the run going in the background."""
        claim = await self._starter.claim(session, run)
        if not isinstance(claim, Claim):
            return claim
        self._background.spawn(self._run_then_advance(claim))
        return claim.lease

    async def _run_then_advance(self, claim: Claim) -> None:
        name = claim.lease.grant.name
        closed = await self._starter.run_to_end(claim)
        successor = self._leases.held.get(name)
        if closed and not (successor and successor.claimed):  # a new holder advances the session itself
            await self.advance(name)

    def advance_soon(self, name: str) -> None:
        self._background.spawn(self.advance(name))

    async def advance(self, name: str, dead_token: int | None = None) -> Standing:
        """Does what is due for the session with this lease name. After a failure the sweep tries again.

        A session at work is taken over only if it still has `dead_token`.
        """
        try:
            # One at a time on this node, since two would only make each other's commits lose.
            async with self._advancing.setdefault(name, asyncio.Lock()):
                while (outcome := await self._take_step(name, dead_token)) == "again":
                    pass
            if outcome == "draining":
                await self._coordinator.signal(None, "due", name)
        except Exception as error:
            if not isinstance(error, Unavailable):  # health shows an outage
                log.exception("The session %s could not be moved on", name)
            self.backoff.note_failure(name)
            return "nothing"
        self.backoff.note_success(name)
        return outcome

    async def _take_step(self, name: str, dead_token: int | None) -> Standing | Literal["again"]:
        if not (session := await self._sessions.load(*split_lease_name(name))):
            return "nothing"
        match transitions.next_step(session, now := now_ms()):
            case "purge":
                await self._deletions.purge(session)
            case "expire_hold":
                await self._sessions.update(
                    session, lambda update: transitions.expire_hold(update.session, now)
                )
                return "again"
            case "send_endings":
                if (lease := self._leases.held.get(name)) and not lease.claimed:
                    return "nothing"  # a claim is under way here, and it empties the outbox in its own commit
                stored = await self._sessions.try_commit(await self._outbox.send_and_clear(session))
                return "nothing" if stored and session.wake_at is None else "again"
            case "working" if session.token != dead_token:
                return "working"
            case "working" if session.compacting:
                return await self._give_up_compaction(session)
            case "working" | "start":
                return await self._start_next(session)
        return "nothing"

    async def _start_next(self, session: Session) -> Standing | Literal["again"]:
        state, name = session.active or session.queue[0], session.lease_name
        only_has_to_end = state.abort_requested and state.status != "RUNNING"
        if self.draining and not only_has_to_end:
            return "draining"
        run = await self._store.run(state.id)
        if not run or run.state.ended:
            return "nothing"  # another node was quicker
        if transitions.needs_slot(state):
            # Joining comes before the claim, so that a slot which is freed in between still wakes the line.
            await self._coordinator.join_line(session.tenant, {name: state.waits_until or state.ready_at})
        match await self.start(session, run):
            case "changed":
                return "again"
            case "full":
                return "full"
            case "busy":  # its holder advances it afterwards, and it must not hold up the line until then
                await self._coordinator.leave_line(session.tenant, name)
                return "nothing"
        return "started"

    async def _give_up_compaction(self, session: Session) -> Standing | Literal["again"]:
        """Any claim clears the mark of a compaction whose node has died."""
        lease = await self._leases.claim_as_lock(Update(session), session.user_id)
        if not isinstance(lease, SessionLease):
            return "nothing"
        await lease.release()
        return "again"

    async def take_over(self, name: str) -> None:
        """Resumes a session at work that has no lease, unless its holder turns out to be alive."""
        with suppress(Unavailable):
            session = await self._sessions.load(*split_lease_name(name))
            if session and await self._coordinator.owners([name]) == [None]:
                await asyncio.sleep(GRACE_SECONDS)
                await self.advance(name, dead_token=session.token)  # regaining a lease changes the token

    def serve_line_soon(self, tenant: str, joining: Mapping[str, int] | None = None) -> None:
        self._background.spawn(self.serve_line(tenant, joining))

    async def serve_line(self, tenant: str, joining: Mapping[str, int] | None = None) -> None:
        """Starts the runs at the front of the tenant's line, as far as it has free slots."""
        slots = (await self._tenants.get(tenant)).quota.max_concurrent_sessions
        tried: set[str] = set()
        with suppress(Unavailable):  # the sweep serves it again
            if joining:
                await self._coordinator.join_line(tenant, joining)
            while front := set(await self._coordinator.front_of_line(tenant, slots)) - tried:
                tried |= front
                for name, outcome in zip(front, await asyncio.gather(*map(self.advance, front)), strict=True):
                    if outcome in ("working", "nothing"):  # it has no run that could use the slot
                        await self._coordinator.leave_line(tenant, name)
