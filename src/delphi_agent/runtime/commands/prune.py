"""The command `prune`, which gives up the old versions of a session's files and frees their space.

The session stops pointing to data before the data is deleted. So a prune that is cut short loses nothing, and
sending it again finishes it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from delphi_agent.errors import DiskFull
from delphi_agent.runtime.commands.context import CommandContext, Outcome
from delphi_agent.runtime.events.streams import Stream
from delphi_agent.runtime.scheduling.locks import Locks
from delphi_agent.runtime.sessions import pruning
from delphi_agent.runtime.sessions.lease import SessionLease
from delphi_agent.runtime.sessions.repository import Sessions
from delphi_agent.runtime.sessions.update import Update
from delphi_agent.store.records import Session
from delphi_agent.tenancy.storage import Storage
from delphi_agent.workspace.workspaces import Workspaces


@dataclass(frozen=True)
class Pruner:
    """Handles prune, under the session's lock."""

    workspaces: Workspaces
    sessions: Sessions
    locks: Locks
    storage: Storage

    async def prune(self, context: CommandContext) -> Stream:
        if earlier := await context.earlier_answer(self.sessions):
            return earlier
        async with self.locks.hold(context.caller, context.session_id) as lease:
            if outcome := context.earlier_outcome(lease.session):
                return context.answer(lease.session, outcome)
            key = lease.session.key
            before = await self.workspaces.stored_bytes(key)
            # Whole packs go first, since that needs no space and makes some for repacking the rest.
            await self._commit_then_delete(lease, pruning.give_up_versions)
            finished = await self._repack(lease)
            after = await self.workspaces.stored_bytes(key)
            result: Outcome = {"applied": True, "freedBytes": max(0, before - after), "finished": finished}

            def finish(update: Update) -> None:
                update.session.file_bytes = after
                context.audit_command(update, "prune", freedBytes=result["freedBytes"])
                context.remember(update.session, result)

            await lease.commit(finish)
            self.storage.recount(lease.session.tenant)
        return context.answer(lease.session, result)

    async def _repack(self, lease: SessionLease) -> bool:
        """Frees the old data that shares a pack with kept data. False if the disk has no room for that."""
        session = lease.session
        try:
            new_ids = await self.workspaces.repack(session.key, pruning.snapshots_to_keep(session))
            await self._commit_then_delete(lease, lambda latest: pruning.rename_snapshots(latest, new_ids))
        except DiskFull:
            return False
        return True

    async def _commit_then_delete(self, lease: SessionLease, change: Callable[[Session], None]) -> None:
        # The commit shows that this node still held the session when it listed the objects. Were it to list
        # them later, after a pause that cost it the lock, it would delete what the next holder has stored.
        key = lease.session.key
        objects = await self.workspaces.objects_of(key)
        await lease.commit(lambda update: change(update.session))
        await self.workspaces.delete_unneeded(key, objects, pruning.snapshots_to_keep(lease.session))
