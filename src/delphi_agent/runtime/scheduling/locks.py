"""Locking an idle session, for a change that takes more than one commit or needs its files to stand still."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from delphi_agent.errors import Conflict, Unavailable
from delphi_agent.protocol.requests import check_session_id
from delphi_agent.runtime.scheduling.deletion import Deletions
from delphi_agent.runtime.scheduling.outbox import Outbox
from delphi_agent.runtime.scheduling.scheduler import Scheduler
from delphi_agent.runtime.sessions.lease import Fenced, Leases, SessionLease
from delphi_agent.runtime.sessions.repository import NoSession, Sessions, new_session
from delphi_agent.tenancy.identity import Caller
from delphi_agent.tenancy.ledger import Ledger

RETRY_SECONDS = 0.02


@dataclass(frozen=True)
class Locks:
    """Gives commands the lease of a session in which no run is active."""

    sessions: Sessions
    leases: Leases
    outbox: Outbox
    deletions: Deletions
    scheduler: Scheduler
    ledger: Ledger
    timeout_ms: int  # how long to wait for another lock

    @asynccontextmanager
    async def hold(
        self, caller: Caller, session_id: str, create: bool = False
    ) -> AsyncIterator[SessionLease]:
        """Raises Conflict if the session is busy.

        A session that this creates is in the state "creating" until the holder makes it ready. If the holder
        fails or its node dies before that, the session and its files are purged.
        """
        self.scheduler.refuse_if_draining()
        try:
            lease = await self._claim(caller, check_session_id(session_id), create)
        except Conflict:
            self.ledger.note_refusal(caller, session_id, "SESSION_BUSY")
            raise
        try:
            async with lease:
                try:
                    yield lease
                    await lease.writer.flush()
                finally:
                    if lease.session.state != "ready" and not lease.fenced:
                        with suppress(Unavailable):  # the sweep finishes it
                            await self.deletions.purge_held(lease.session)
        except Fenced as error:
            raise Unavailable(f"The change may not have been stored. {error}") from error
        finally:
            if lease.session.queue:  # a run was queued behind the lock
                self.scheduler.advance_soon(lease.session.lease_name)

    async def _claim(self, caller: Caller, session_id: str, create: bool) -> SessionLease:
        deadline = time.monotonic() + self.timeout_ms / 1000
        while not (lease := await self._try_claim(caller, session_id, create)):
            if time.monotonic() >= deadline:
                message = "Another change to this session is under way. Try again when it is done."
                raise Conflict(message, "session_busy")
            await asyncio.sleep(RETRY_SECONDS)
        return lease

    async def _try_claim(self, caller: Caller, session_id: str, create: bool) -> SessionLease | None:
        session = await self.sessions.load(caller.tenant, session_id)
        if session and session.state == "ready":
            await self.sessions.check_access(caller, session)
            if session.busy:
                raise Conflict("A run is active in this session. Wait for it, or abort it.", "session_busy")
        elif not create:
            raise NoSession(session_id)
        elif session:
            await self.deletions.purge(session)
            return None
        else:
            session = new_session(caller, session_id)
            session.state = "creating"
        lease = await self.leases.claim_as_lock(await self.outbox.send_and_clear(session), caller.user)
        return lease if isinstance(lease, SessionLease) else None
