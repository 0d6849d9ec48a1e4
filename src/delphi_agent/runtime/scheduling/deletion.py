"""Removing all that a session owns. Each step can be repeated, so any node can finish what another began."""

from dataclasses import dataclass

from delphi_agent.coordination.base import Coordinator
from delphi_agent.data import digest
from delphi_agent.runtime.events.readers import Readers
from delphi_agent.runtime.scheduling.outbox import Outbox
from delphi_agent.runtime.sessions.branches import Branches
from delphi_agent.runtime.sessions.lease import Leases, SessionLease
from delphi_agent.store.base import Store
from delphi_agent.store.records import RECEIPT_LIFE_MS, Session, Tombstone, lease_name
from delphi_agent.tenancy.storage import Storage
from delphi_agent.workspace.workspaces import Workspaces


@dataclass(frozen=True)
class Deletions:
    """Purges the sessions that were deleted, and those whose making failed."""

    store: Store
    coordinator: Coordinator
    workspaces: Workspaces
    branches: Branches
    readers: Readers
    leases: Leases
    outbox: Outbox
    storage: Storage

    async def purge(self, session: Session) -> bool:
        """False if somebody else holds the session."""
        lease = await self.leases.claim_as_lock(await self.outbox.send_and_clear(session), session.user_id)
        if not isinstance(lease, SessionLease):
            return False
        async with lease:
            await self.purge_held(session)
        return True

    async def purge_held(self, session: Session) -> None:
        """For the holder of the session's lease."""
        await self.workspaces.delete(session.key)  # first, since on a full disk the rest needs the space
        if session.state == "deleted":
            key, deleted_at = digest(session.lease_name), session.updated_at
            tombstone = Tombstone(key=key, deleted_at=deleted_at, expires_at=deleted_at + RECEIPT_LIFE_MS)
            await self.store.put_tombstone(tombstone)
        self.branches.forget(session.key)
        await self.coordinator.drop(session.key)
        await self.store.purge(session)
        # Subtracting frees the tenant's share of the disk now. The next check then reads the exact total.
        self.storage.count(session.tenant, -session.stored_bytes)
        self.storage.recount(session.tenant)
        self.readers.look_again(session.key)

    async def deleted_since(self, tenant: str, session_id: str, time: int) -> bool:
        """Whether a session of this id was deleted at `time` or later. A deletion is known for a day."""
        tombstone = await self.store.tombstone(digest(lease_name(tenant, session_id)))
        return tombstone is not None and tombstone.deleted_at >= time
