"""Reading sessions, entries, runs and events, as far as the caller may see them."""

import asyncio
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from delphi_agent.coordination.base import format_id
from delphi_agent.errors import BadRequest, NotFound, Unavailable
from delphi_agent.protocol.views import EntryView, RunView, SessionView
from delphi_agent.runtime.events import frames as events
from delphi_agent.runtime.events.streams import Follower
from delphi_agent.runtime.node import Node
from delphi_agent.runtime.sessions import repository as sessions
from delphi_agent.runtime.sessions import transitions as runs
from delphi_agent.runtime.sessions.entries import find_entry, size_of, walk
from delphi_agent.store.records import Run, Session
from delphi_agent.tenancy.identity import Caller

T = TypeVar("T")
MAX_PAGE_BYTES = 16 << 20
BAD_CURSOR = "The cursor must be the X-Next-Cursor of an earlier page."


class Page(NamedTuple, Generic[T]):
    items: Iterable[T]
    next_cursor: str | None


def id_cursor(prefix: str, cursor: str | None) -> str | None:
    if cursor and not re.fullmatch(f"{prefix}_[0-9a-f]+", cursor):
        raise BadRequest(BAD_CURSOR)
    return cursor or None


async def list_sessions(
    node: Node, caller: Caller, project: str | None, cursor: str | None, limit: int
) -> Page[SessionView]:
    before = None
    if cursor:
        if not (parts := re.fullmatch(r"([0-9]{1,15})\.([\w-]{1,128})", cursor)):
            raise BadRequest(BAD_CURSOR)
        before = int(parts[1]), parts[2]
    user = None if node.settings.quota(caller.tenant).share_sessions else caller.user
    found = await node.store.sessions(caller.tenant, user, project, before, limit)
    following = f"{found[-1].updated_at}.{found[-1].id}" if len(found) == limit else None
    return Page(map(SessionView.of, found), following)


async def list_entries(
    node: Node,
    caller: Caller,
    session_id: str,
    tree: bool,
    subagent_id: str | None,
    cursor: str | None,
    limit: int,
) -> Page[EntryView]:
    """The newest entries before the cursor, oldest first."""
    session = await sessions.find(node, caller, session_id)
    everything = tree or subagent_id is not None
    start = session.newest if everything else session.head
    if cursor:
        last = await find_entry(node.store, session, cursor)
        start = last.previous_id if everything else last.parent_id
    found: list[EntryView] = []
    size = 0
    async for entry in walk(node.store, session.key, start, everything):
        if entry.subagent_id == subagent_id:
            if len(found) == limit or size > MAX_PAGE_BYTES:
                return Page(found[::-1], found[-1].id)
            size += size_of(entry.message)
            found.append(EntryView.of(entry))
            if entry.subagent and entry.subagent.status == "RUNNING":
                break  # its first entry
    return Page(found[::-1], None)


async def snapshot_at(
    node: Node, caller: Caller, session_id: str, entry_id: str | None
) -> tuple[str, str | None]:
    """The session's key, and its snapshot now or at an entry."""
    session = await sessions.find(node, caller, session_id)
    if entry_id:
        return session.key, (await find_entry(node.store, session, entry_id)).snapshot
    return session.key, session.snapshot


async def list_runs(
    node: Node, caller: Caller, session_id: str, cursor: str | None, limit: int
) -> Page[RunView]:
    session = await sessions.find(node, caller, session_id)
    stored = await node.store.runs(session.key, id_cursor("run", cursor), limit)
    found = [await runs.current(node.store, session, run) for run in stored]
    return Page(
        [await _view(node, session, run) for run in found if run],
        stored[-1].id if len(stored) == limit else None,
    )


async def _find_run(node: Node, caller: Caller, run_id: str) -> tuple[Session, Run]:
    stored = await node.store.run(run_id) if re.fullmatch(r"\w{1,64}", run_id, re.ASCII) else None
    if stored and stored.tenant == caller.tenant:
        with suppress(NotFound):
            session = await sessions.find(node, caller, stored.session_id)
            belongs = session.key == stored.session_key or session.open_run(run_id)
            if belongs and (run := await runs.current(node.store, session, stored)):
                return session, run
    raise NotFound("There is no such run.")


async def get_run(node: Node, caller: Caller, run_id: str, wait: float = 0) -> RunView:
    """Waits up to `wait` seconds for the run to end, or to need input."""
    deadline = time.monotonic() + wait
    session, run = await _find_run(node, caller, run_id)
    if wait and not run.state.ended and run.state.status != "WAITING":
        with suppress(Unavailable):
            cursor = await node.readers.end_of(session.key)
            follower = Follower(
                node.readers, session, caller.user, run_id, cursor, midway=True, command="wait"
            )
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(deadline - time.monotonic()):
                        while not follower.done:
                            await follower.read()
            finally:
                follower.close()
        session, run = await _find_run(node, caller, run_id)
    return await _view(node, session, run)


async def _view(node: Node, session: Session, run: Run) -> RunView:
    if run.state.ended and not run.state.terminal_event_id:
        run.state.terminal_event_id = await _logged_ending(node, session, run.id)
    return RunView.of(run)


async def _logged_ending(node: Node, session: Session, run_id: str) -> str | None:
    """A last event reaches the log a moment before its id reaches the store."""
    with suppress(Unavailable):
        for event in await node.coordinator.tail(session.key, 32):
            if event.run_id == run_id and event.name in events.RUN_ENDINGS:
                return format_id(event.id)
    return None


async def follow(
    node: Node, caller: Caller, session_id: str | None, run_id: str | None, last_event_id: str | None
) -> Follower | None:
    """The events after a cursor. None if the run's last event is not among them."""
    cursor = events.parse_id(last_event_id) if last_event_id else 0
    if run_id:
        session, run = await _find_run(node, caller, run_id)
        if session_id and session_id != session.id:
            raise NotFound("There is no such run in that session.")
        if cursor and run.state.ended:
            ending = run.state.terminal_event_id or await _logged_ending(node, session, run_id)
            if ending and cursor >= events.parse_id(ending):
                return None
    elif session_id:
        session = await sessions.find(node, caller, session_id)
    else:
        raise BadRequest("Give a sessionId, a runId, or both.")
    return Follower(node.readers, session, caller.user, run_id or None, cursor, midway=cursor > 0)
