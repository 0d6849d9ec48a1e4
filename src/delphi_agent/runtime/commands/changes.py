"""The changes that a caller makes to a session by hand: making it, its files, its name, and deleting it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from delphi_agent.data import new_id, now_ms
from delphi_agent.errors import BadRequest, Conflict, NotFound, TooLarge
from delphi_agent.protocol.requests import NewSession
from delphi_agent.protocol.views import EntryView, SessionView
from delphi_agent.runtime.commands.run_input import options_of
from delphi_agent.runtime.scheduling.locks import Locks
from delphi_agent.runtime.sessions import transitions
from delphi_agent.runtime.sessions.lease import SessionLease
from delphi_agent.runtime.sessions.repository import Sessions
from delphi_agent.runtime.sessions.update import Update
from delphi_agent.runtime.sessions.views import entry_view, session_view
from delphi_agent.store.records import Entry, RunInput
from delphi_agent.tenancy.identity import Caller
from delphi_agent.tenancy.ledger import Ledger
from delphi_agent.tenancy.names import check_namespace
from delphi_agent.tenancy.storage import Storage
from delphi_agent.tenancy.tenants import Tenants
from delphi_agent.workspace.packs import Room
from delphi_agent.workspace.tree import Snapshot

# Makes a new snapshot, given the session's key, its present snapshot, the workspace limit in bytes, and the
# check on the bytes that it may store.
FileChange = Callable[[str, str | None, int, Room], Awaitable[Snapshot]]


@dataclass(frozen=True)
class Changes:
    """Handles the session and file routes that write."""

    tenants: Tenants
    sessions: Sessions
    locks: Locks
    ledger: Ledger
    storage: Storage

    async def create(self, caller: Caller, request: NewSession) -> SessionView:
        check_namespace(caller.tenant, request.namespace)
        options, tenant = options_of(request), await self.tenants.get(caller.tenant)
        tenant.agent_for(options).check_overrides(RunInput(options=options))
        await self.storage.check(caller.tenant)

        def make_ready(update: Update) -> None:
            update.session.options, update.session.state = options, "ready"
            update.audit(caller, "session_created")

        async with self.locks.hold(caller, request.session_id or new_id("session"), create=True) as lease:
            if lease.session.state != "creating":
                raise Conflict("A session with that id exists already.", "session_exists")
            await self._join_project(lease, request.project_key)
            await lease.commit(make_ready)
        return session_view(lease.session)

    async def change_files(
        self,
        caller: Caller,
        session_id: str,
        action: str,
        change: FileChange,
        create: bool = False,
        project: str | None = None,
    ) -> EntryView:
        """Stores the new snapshot as an entry of the tree. `action` names the change in the audit log."""
        limit = (await self.tenants.get(caller.tenant)).quota.workspace_limit

        def add_entry(update: Update) -> Entry:
            transitions.change_files(update.session, snapshot, now_ms())
            update.session.state = "ready"
            update.audit(caller, action, files=[path[:256] for path in snapshot.changed])
            return update.append(type="files", files=snapshot.changed)

        async with self.locks.hold(caller, session_id, create) as lease:
            if lease.session.state == "creating":
                await self._join_project(lease, project)
            try:
                if action != "file_deleted":  # an upload that changes nothing still adds an entry
                    await self.storage.check(caller.tenant)
                async with self.storage.room(lease.session) as room:
                    snapshot = await change(lease.session.key, lease.session.snapshot, limit, room)
            except (BadRequest, Conflict, NotFound, TooLarge) as error:
                self.ledger.note_refusal(caller, session_id, error.code.upper(), change=action)
                raise
            return entry_view(await lease.commit(add_entry))

    async def _join_project(self, lease: SessionLease, project: str | None) -> None:
        # Nobody else writes a session that is being created, so the holder's next commit stores this too.
        lease.session.project_key = project or None
        await self.sessions.inherit_files(lease.session)

    async def rename(self, caller: Caller, session_id: str, name: str) -> SessionView:
        await self.storage.check(caller.tenant)

        def rename(update: Update) -> None:
            update.session.options.name = name
            update.audit(caller, "session_renamed")

        session, _ = await self.sessions.update(await self.sessions.find(caller, session_id), rename)
        return session_view(session)

    async def delete(self, caller: Caller, session_id: str) -> None:
        """Marks the session as deleted. Leaving the lock then purges it."""

        def mark(update: Update) -> bool:
            if update.session.busy:
                return False
            update.session.state, update.session.updated_at = "deleted", now_ms()
            update.audit(caller, "session_deleted")
            return True

        async with self.locks.hold(caller, session_id) as lease:
            if not await lease.commit(mark):
                raise Conflict(
                    "A run was just queued in this session. Wait for it, or abort it.", "session_busy"
                )
