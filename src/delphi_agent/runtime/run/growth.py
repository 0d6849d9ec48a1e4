"""Keeping a run whose conversation grows within its tenant's memory and storage."""

from contextlib import suppress

from delphi_agent.capacity.budget import Share
from delphi_agent.errors import RateLimited, Unavailable
from delphi_agent.runtime.sessions.branches import memory_for
from delphi_agent.runtime.sessions.lease import SessionLease
from delphi_agent.tenancy.storage import Storage

UNCHECKED_BYTES = 1 << 20


class Growth:
    """Follows the text that a run and its subagents have stored, all of which may be in memory."""

    def __init__(self, lease: SessionLease, storage: Storage, memory: Share, branch_size: int) -> None:
        self._lease, self._storage, self._memory = lease, storage, memory
        self._branch_size, self._text_at_start = branch_size, lease.session.text_bytes
        self._waiting = False

    async def check(self) -> None:
        """Runs before each model call. Raises StorageFull."""
        session = self._lease.session
        added = session.text_bytes - self._text_at_start
        # A run that adds little was checked when it was admitted, and may finish although the disk is full.
        if added > UNCHECKED_BYTES:
            with suppress(Unavailable):  # the next commit deals with an outage of the store
                await self._storage.check(session.tenant)
        needed = memory_for(self._branch_size + added)
        if not self._waiting and not self._memory.try_resize(needed):
            await self._wait_for(needed)

    async def _wait_for(self, needed: int) -> None:
        """The run has its conversation already, so failing it would free nothing sooner. It only slows."""
        self._waiting = True  # one agent waits at a time, since they all have the one share
        try:
            with suppress(RateLimited, Unavailable):
                await self._memory.wait_for(needed)
        finally:
            self._waiting = False
        self._memory.resize(needed)
