"""The limits on stored bytes: a session's history, a tenant's total, and the tenant's share of the disk."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from delphi_agent.capacity.budget import Share
from delphi_agent.capacity.disk import FREE_SPACE, disk_full
from delphi_agent.errors import StorageFull, Unavailable
from delphi_agent.store.base import Store
from delphi_agent.store.records import Session
from delphi_agent.tenancy.tenants import CACHED_TENANTS, Tenants
from delphi_agent.workspace.packs import Room
from delphi_agent.workspace.workspaces import Workspaces

FRESH_SECONDS = 1.0


@dataclass
class _Total:
    """A tenant's bytes as last read from the store, with this node's changes since."""

    disk_share: Share | None  # None if the snapshots are in S3
    stored: int = 0
    fresh_until: float = 0
    # What each change that is under way has written so far. Their threads update this.
    under_way: dict[object, int] = field(default_factory=dict)

    def set(self, stored: int) -> None:
        self.stored = max(0, stored)
        if self.disk_share:
            self.disk_share.resize(self.stored)


class Storage:
    """Refuses what would pass a limit. It sees this node's changes at once, and others' after a second."""

    def __init__(self, store: Store, tenants: Tenants, workspaces: Workspaces) -> None:
        self._store, self._tenants, self._workspaces = store, tenants, workspaces
        self._totals: dict[str, _Total] = {}

    def count(self, tenant: str, change: int) -> None:
        if total := self._totals.get(tenant):
            total.set(total.stored + change)

    def recount(self, tenant: str) -> None:
        """Makes the next check read the store. For after a deletion."""
        if total := self._totals.get(tenant):
            total.fresh_until = 0

    async def check(self, tenant: str) -> None:
        """Raises StorageFull if the tenant may store no more messages or sessions."""
        limit, total = (await self._tenants.get(tenant)).quota.storage_limit, await self._total(tenant)
        if total.stored >= limit:
            raise _past_storage_limit(limit)
        if (disk := self._workspaces.snapshot_disk) and disk.room_for_text(tenant) <= 0:
            raise disk_full()

    @asynccontextmanager
    async def room(self, session: Session) -> AsyncIterator[Room]:
        """For one change to the session's files, whose bytes count once the block has ended well."""
        tenant, disk = session.tenant, self._workspaces.snapshot_disk
        quota = (await self._tenants.get(tenant)).quota
        try:
            total = await self._total(tenant)
        except Unavailable:  # a run must outlast an outage of the store, which its next commit deals with
            total = self._totals.get(tenant) or _Total(None)
        if session.file_bytes is None:
            session.file_bytes = await self._workspaces.stored_bytes(session.key)
        history, change = session.file_bytes, object()

        def room(size: int) -> None:
            """Runs in the writer's thread, before each write."""
            next_write, total.under_way[change] = size - total.under_way[change], size
            under_way = sum(list(total.under_way.values()))
            if history + size > quota.most_history:
                raise _past_history_limit(quota.most_history)
            if total.stored + under_way > quota.storage_limit:
                raise _past_storage_limit(quota.storage_limit)
            if disk:
                disk.measure()
                if next_write > disk.room(tenant, also_held=under_way - next_write):
                    raise disk_full()

        total.under_way[change] = 0
        try:
            yield room
            self.count(tenant, total.under_way[change])
        finally:
            del total.under_way[change]

    async def _total(self, tenant: str) -> _Total:
        total, began = self._totals.get(tenant), time.monotonic()
        if total and began < total.fresh_until:
            return total
        if total:
            total.fresh_until = began + FRESH_SECONDS  # other callers use the old total while this one reads
        stored = await self._store.stored_bytes(tenant)
        total = self._totals.pop(tenant) if tenant in self._totals else self._new_total(tenant)
        self._totals[tenant] = total  # at the end, so that the one read longest ago is forgotten first
        total.set(stored)
        # A tenant with so many sessions that adding them up is slow has that done less often.
        total.fresh_until = began + max(FRESH_SECONDS, 20 * min(time.monotonic() - began, 1))
        return total

    def _new_total(self, tenant: str) -> _Total:
        if len(self._totals) >= CACHED_TENANTS:
            self._totals.pop(next(iter(self._totals))).set(0)
        disk = self._workspaces.snapshot_disk
        return _Total(Share(disk, tenant) if disk else None)


def _past_history_limit(limit: int) -> StorageFull:
    return StorageFull(
        f"The stored versions of this session's files would pass its history-limit of {limit:,} bytes. "
        "Send the session the command `prune`, which gives up the older versions. "
        "If that frees too little, first delete the files that this change replaces.",
        "history_limit",
    )


def _past_storage_limit(limit: int) -> StorageFull:
    return StorageFull(
        f"The tenant's sessions and audit log would pass its storage-limit of {limit:,} bytes. {FREE_SPACE}"
    )
