"""Finding, making and changing sessions."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar

from delphi_agent.data import new_id, now_ms
from delphi_agent.errors import NotFound, Unavailable
from delphi_agent.protocol.requests import check_session_id
from delphi_agent.runtime.sessions import transitions
from delphi_agent.runtime.sessions.blobs import complete_steers, move_long_texts
from delphi_agent.runtime.sessions.update import Change, Update
from delphi_agent.store.base import Store, Write
from delphi_agent.store.records import Session
from delphi_agent.telemetry import metrics
from delphi_agent.tenancy.identity import Caller
from delphi_agent.tenancy.ledger import Ledger
from delphi_agent.tenancy.storage import Storage
from delphi_agent.tenancy.tenants import Tenants
from delphi_agent.workspace.workspaces import Workspaces

T = TypeVar("T")


class NoSession(NotFound):
    """The session does not exist, is somebody else's, or was deleted while it was being changed."""

    def __init__(self, session_id: str) -> None:
        super().__init__(f"There is no session {session_id}.")


def new_session(caller: Caller, session_id: str, project_key: str | None = None) -> Session:
    now = now_ms()
    return Session(
        tenant=caller.tenant,
        id=session_id,
        key=new_id("s"),
        user_id=caller.user,
        project_key=project_key,
        created_at=now,
        updated_at=now,
        file_bytes=0,
    )


class Sessions:
    """The only way in which the runtime writes a session."""

    def __init__(
        self, store: Store, ledger: Ledger, tenants: Tenants, workspaces: Workspaces, storage: Storage
    ) -> None:
        self._store, self._ledger, self._tenants, self._workspaces = store, ledger, tenants, workspaces
        self._storage = storage

    async def load(self, tenant: str, session_id: str) -> Session | None:
        """The session in whatever state it is, and whoever it belongs to."""
        return await self._store.session(tenant, session_id)

    async def find(self, caller: Caller, session_id: str) -> Session:
        """The session as a caller may see it. Raises NoSession."""
        session = await self.load(caller.tenant, check_session_id(session_id))
        if not session or session.state != "ready":
            raise NoSession(session_id)
        await self.check_access(caller, session)
        return session

    async def check_access(self, caller: Caller, session: Session) -> None:
        if (
            session.user_id != caller.user
            and not (await self._tenants.get(caller.tenant)).quota.share_sessions
        ):
            raise NoSession(session.id)

    async def update(self, session: Session, change: Change[T]) -> tuple[Session, T]:
        """Applies `change` and stores it. Returns the stored session, and what `change` returned.

        If somebody else has written since `session` was read, `change` runs again on the newer session.
        """
        while True:
            update = Update(session)
            result = change(update)
            if await self.try_commit(update):
                return session, result
            newer = await self.load(session.tenant, session.id)
            if not newer or newer.key != session.key or newer.state == "deleted":
                raise NoSession(session.id)
            session = newer

    async def try_commit(self, update: Update) -> bool:
        """One compare-and-set. A caller that loses it must read the session again, and decide anew."""
        ended = update.newly_ended()
        for run in ended:
            update.audit_run(run, "run_ended", status=run.status, failureType=run.failure_type)
        if update.long_steers:
            await complete_steers(self._store, update)
        write = Write(
            update.session,
            update.entries,
            update.new_runs,
            update.ended_runs,
            audit_if_stored=update.audit_rows,
            blobs=move_long_texts(update.session),
            newly_ended=ended,
        )
        text_bytes = update.session.text_bytes
        if not await self._ledger.commit(write, update.request_by):
            return False
        self._storage.count(update.session.tenant, update.session.text_bytes - text_bytes)
        for run in ended:
            metrics.RUNS.labels(run.status).inc()
        return True

    async def inherit_files(self, session: Session) -> None:
        """Gives a new session the files that its user changed last in its project."""
        if not session.project_key:
            return
        if source := await self._store.latest_in_project(
            session.tenant, session.user_id, session.project_key
        ):
            snapshot = source.last_changed_snapshot
            copied = await self.copy_snapshots(source, session, [snapshot]) if snapshot else 0
            transitions.copy_files(session, snapshot, source.files_changed_at, copied)

    async def copy_snapshots(self, source: Session, new: Session, snapshots: Iterable[str]) -> int:
        """Gives a new session its own copy of them, and returns their bytes. Raises StorageFull."""
        try:
            async with self._storage.room(new) as room:
                return await self._workspaces.copy(source.key, new.key, snapshots, room)
        except Unavailable:  # the source may have been pruned or deleted halfway
            with suppress(Unavailable):
                await self._workspaces.delete(new.key)
            raise

    async def drop_inherited_files(self, session: Session) -> None:
        """For a new session that was not stored after all."""
        if session.snapshot:
            await self._workspaces.delete(session.key)
            self._storage.recount(session.tenant)
