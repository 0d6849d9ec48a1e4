"""Changes that a caller makes to a session by hand: making it, its files, its name, and removing it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from delphi_agent.data import new_id
from delphi_agent.errors import Conflict
from delphi_agent.protocol.requests import NewSession, check_namespace
from delphi_agent.runtime.node import Node
from delphi_agent.runtime.run import agents as profiles
from delphi_agent.runtime.sessions import repository as sessions
from delphi_agent.runtime.sessions.entries import add_at_head
from delphi_agent.store.base import Write
from delphi_agent.store.records import Entry, RunInput, Session
from delphi_agent.tenancy.identity import Caller
from delphi_agent.workspace.tree import Snapshot


@dataclass
class FileChange:
    key: str
    snapshot: str | None  # to start from
    result: Snapshot = field(init=False)  # for the caller to set
    entry: Entry = field(init=False)  # set once it is stored


@asynccontextmanager
async def files(
    node: Node, caller: Caller, session_id: str, action: str, create: bool = False, project: str | None = None
) -> AsyncIterator[FileChange]:
    """Holds the session while the caller makes a snapshot, then stores that as an entry of the tree."""
    async with sessions.locked(node, caller, session_id, create) as owner:
        start = await _starting_point(node, owner.session, project)
        change = FileChange(start.key, start.snapshot)
        yield change

        def commit(session: Session) -> list[Entry]:
            session.snapshot, session.project_key, session.deleted = (
                change.result.id,
                start.project_key,
                False,
            )
            return [add_at_head(session, type="files", files=change.result.changed)]

        [change.entry] = await owner.commit(commit)
    node.ledger.audit(caller, session_id, action, files=[path[:256] for path in change.result.changed])


async def create(node: Node, caller: Caller, request: NewSession) -> Session:
    check_namespace(caller, request.namespace)
    options = profiles.options_of(request)
    profiles.check_overrides(
        profiles.resolve(node.settings, node.models, caller.tenant, options), RunInput(options=options)
    )
    async with sessions.locked(node, caller, request.session_id or new_id("session"), create=True) as owner:
        if not owner.session.deleted:
            raise Conflict("A session with that id exists already.", "session_exists")
        start = await _starting_point(node, owner.session, request.project_key)

        def commit(session: Session) -> None:
            session.snapshot, session.project_key = start.snapshot, start.project_key
            session.options, session.deleted = options, False

        await owner.commit(commit)
    node.ledger.audit(caller, owner.session.id, "session_created")
    return owner.session


async def _starting_point(node: Node, session: Session, project: str | None) -> Session:
    if session.deleted:  # it is being made
        session = session.model_copy(update={"project_key": project or None})
        await sessions.inherit_files(node, session)
    return session


async def rename(node: Node, caller: Caller, session_id: str, name: str) -> Session:
    while True:
        session = await sessions.find(node, caller, session_id)
        session.options.name = name
        if await node.ledger.commit(Write(session)):
            node.ledger.audit(caller, session_id, "session_renamed")
            return session


async def delete(node: Node, caller: Caller, session_id: str) -> None:
    """Marks the session; leaving the lock then removes all that it owns."""

    def mark(session: Session) -> None:
        session.deleted = not session.busy  # a run may have been queued behind the lock

    async with sessions.locked(node, caller, session_id) as owner:
        await owner.commit(mark)
        if not owner.session.deleted:
            raise Conflict("A run was just queued in this session. Wait for it, or abort it.", "session_busy")
    node.ledger.audit(caller, session_id, "session_deleted")
