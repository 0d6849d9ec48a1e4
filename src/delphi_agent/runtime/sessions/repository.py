"""Finding a caller's session, making a new one, and locking one for a change."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from delphi_agent.data import new_id, now_ms
from delphi_agent.errors import Conflict, NotFound, Unavailable
from delphi_agent.protocol.requests import check_session_id
from delphi_agent.runtime.node import Node
from delphi_agent.runtime.scheduling import deletion, scheduler
from delphi_agent.runtime.sessions.lease import Fenced, SessionLease, lock_lease
from delphi_agent.store.records import Session
from delphi_agent.tenancy.identity import Caller

RETRY_SECONDS = 0.02


def may_see(node: Node, caller: Caller, session: Session) -> bool:
    return session.user_id == caller.user or node.settings.quota(caller.tenant).share_sessions


def not_found(session_id: str) -> NotFound:
    return NotFound(f"There is no session {session_id}.")


async def find(node: Node, caller: Caller, session_id: str) -> Session:
    session = await node.store.session(caller.tenant, check_session_id(session_id))
    if not session or session.deleted or not may_see(node, caller, session):
        raise not_found(session_id)
    return session


def new(caller: Caller, session_id: str, project_key: str | None = None) -> Session:
    now = now_ms()
    return Session(
        tenant=caller.tenant,
        id=session_id,
        key=new_id("s"),
        user_id=caller.user,
        project_key=project_key,
        created_at=now,
        updated_at=now,
    )


async def inherit_files(node: Node, session: Session) -> None:
    """Gives a new session the files of its user's latest session in the project."""
    if session.project_key:
        for latest in await node.store.sessions(
            session.tenant, session.user_id, session.project_key, None, 1
        ):
            if latest.snapshot:
                await node.workspaces.copy(latest.key, session.key, [latest.snapshot])
                session.snapshot = latest.snapshot


@asynccontextmanager
async def locked(
    node: Node, caller: Caller, session_id: str, create: bool = False
) -> AsyncIterator[SessionLease]:
    """Holds an idle session, waiting for another lock if need be.

    A session that this creates is marked deleted until the holder clears the mark. So if the holder fails,
    or its node dies, the session and its files are swept away as if they had never been.
    """
    node.refuse_if_draining()
    owner = await _lock(node, caller, check_session_id(session_id), create)
    try:
        yield owner
        await owner.writer.flush()
    except Fenced as error:
        raise Unavailable(f"The change may not have been stored. {error}") from error
    finally:
        if owner.session.deleted and not owner.fenced:
            with suppress(Unavailable):  # the sweep finishes it
                await deletion.remove_contents(node, owner.session)
        await owner.release()
        if owner.session.queue:
            await scheduler.schedule_next(node, owner.session.lease_name)


async def _lock(node: Node, caller: Caller, session_id: str, create: bool) -> SessionLease:
    deadline = time.monotonic() + node.settings.lock_ttl_ms / 1000
    while time.monotonic() < deadline:
        session = await node.store.session(caller.tenant, session_id)
        if not create and (not session or session.deleted):
            raise not_found(session_id)
        if session and session.deleted:
            if not await deletion.purge(node, session):
                await asyncio.sleep(RETRY_SECONDS)
            continue
        if not session:
            session = new(caller, session_id)
            session.deleted = True
        elif not may_see(node, caller, session):
            raise not_found(session_id)
        elif session.busy:
            raise Conflict("A run is active in this session. Wait for it, or abort it.", "session_busy")
        owner = await SessionLease.claim(node, session, caller.user, lock_lease(node, session))
        if isinstance(owner, SessionLease):
            return owner
        await asyncio.sleep(RETRY_SECONDS)
    raise Conflict("Another change to this session is under way. Try again when it is done.", "session_busy")
