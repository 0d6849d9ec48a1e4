"""Reading sessions, entries, runs and events, as far as the caller may see them."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Sized
from contextlib import closing, suppress

from delphi_agent.coordination.base import Coordinator, format_id
from delphi_agent.errors import BadRequest, NotFound, Unavailable
from delphi_agent.protocol.pages import Page, id_cursor, match_cursor
from delphi_agent.protocol.views import EntryView, RunView, SessionView
from delphi_agent.runtime.events import frames
from delphi_agent.runtime.events.readers import Follower, Readers
from delphi_agent.runtime.sessions.blobs import STEER_PREVIEW
from delphi_agent.runtime.sessions.entries import find_entry, size_of, walk
from delphi_agent.runtime.sessions.pruning import files_at
from delphi_agent.runtime.sessions.repository import Sessions
from delphi_agent.runtime.sessions.views import entry_view, run_view, session_view
from delphi_agent.store.base import Store
from delphi_agent.store.records import Entry, Run, Session
from delphi_agent.store.runs import with_current_state
from delphi_agent.tenancy.identity import Caller
from delphi_agent.tenancy.tenants import Tenants

MAX_PAGE_BYTES = 16 << 20
FIRST_READ, LARGEST_READ = 100, 200  # rows


def _next_read(rows: Sized) -> int:
    """The store gives few rows at a time if they are large, and asking for many more would waste its time."""
    return min(2 * len(rows), LARGEST_READ)


class Queries:
    """Answers the requests that change nothing. None of them needs a lease."""

    def __init__(
        self, store: Store, coordinator: Coordinator, tenants: Tenants, sessions: Sessions, readers: Readers
    ) -> None:
        self._store, self._coordinator, self._tenants = store, coordinator, tenants
        self._sessions, self._readers = sessions, readers

    async def session(self, caller: Caller, session_id: str) -> SessionView:
        return session_view(await self._sessions.find(caller, session_id))

    async def sessions(
        self, caller: Caller, project: str | None, cursor: str | None, limit: int
    ) -> Page[SessionView]:
        before = None
        if cursor:
            parts = match_cursor(r"([0-9]{1,15})\.([\w-]{1,128})", cursor)
            before = int(parts[1]), parts[2]
        shared = (await self._tenants.get(caller.tenant)).quota.share_sessions
        user = None if shared else caller.user
        views: list[SessionView] = []
        size, count = 0, FIRST_READ
        while found := await self._store.sessions(
            caller.tenant, user, project, before, min(count, limit - len(views))
        ):
            views += map(session_view, found)
            size += STEER_PREVIEW * sum(len(session.steers) for session in found)
            before, count = (found[-1].updated_at, found[-1].id), _next_read(found)
            if len(views) == limit or size > MAX_PAGE_BYTES:
                return Page(views, f"{before[0]}.{before[1]}")
        return Page(views, None)

    async def entries(
        self,
        caller: Caller,
        session_id: str,
        tree: bool,
        subagent_id: str | None,
        cursor: str | None,
        limit: int,
    ) -> Page[EntryView]:
        """The newest entries before the cursor, oldest first."""
        session = await self._sessions.find(caller, session_id)
        everything = tree or subagent_id is not None
        start = session.newest if everything else session.head
        if cursor:
            last = await find_entry(self._store, session, cursor)
            start = last.previous_id if everything else last.parent_id
        found: list[EntryView] = []
        size = 0
        async for entry in walk(self._store, session.key, start, everything):
            if entry.subagent_id == subagent_id:
                if len(found) == limit or size > MAX_PAGE_BYTES:
                    return Page(found[::-1], found[-1].id)
                size += size_of(entry.message)
                found.append(entry_view(entry))
                if entry.subagent and entry.subagent.status == "RUNNING":
                    break  # this is the subagent's first entry
        return Page(found[::-1], None)

    def from_head(self, session: Session) -> AsyncIterator[Entry]:
        """The entries from the head back to the root."""
        return walk(self._store, session.key, session.head)

    async def snapshot_at(
        self, caller: Caller, session_id: str, entry_id: str | None
    ) -> tuple[str, str | None]:
        """The session's key, and its snapshot now or at an entry."""
        session = await self._sessions.find(caller, session_id)
        if entry_id:
            return session.key, files_at(session, await find_entry(self._store, session, entry_id))
        return session.key, session.snapshot

    async def runs(self, caller: Caller, session_id: str, cursor: str | None, limit: int) -> Page[RunView]:
        session = await self._sessions.find(caller, session_id)
        views: list[RunView] = []
        before, size, count = id_cursor("run", cursor), 0, FIRST_READ
        while stored := await self._store.runs(session.key, before, min(count, limit - len(views))):
            for run in stored:
                if current := await with_current_state(self._store, session, run):
                    views.append(await self._run_view(session, current))
                    size += len(current.state.final_text or "")
            before, count = stored[-1].id, _next_read(stored)
            if len(views) == limit or size > MAX_PAGE_BYTES:
                return Page(views, before)
        return Page(views, None)

    async def run(self, caller: Caller, run_id: str, wait: float = 0) -> RunView:
        """Waits up to `wait` seconds for the run to end, or to need input."""
        deadline = time.monotonic() + wait
        session, run = await self._find_run(caller, run_id)
        if wait and not run.state.ended and run.state.status != "WAITING":
            with suppress(Unavailable, TimeoutError):
                cursor = await self._readers.end_of(session.key)
                follower = Follower(
                    self._readers, session, caller.user, run_id, cursor, midway=True, command="wait"
                )
                with closing(follower):
                    async with asyncio.timeout(deadline - time.monotonic()):
                        while not follower.done:
                            await follower.read()
            session, run = await self._find_run(caller, run_id)
        return await self._run_view(session, run)

    async def follow(
        self, caller: Caller, session_id: str | None, run_id: str | None, last_event_id: str | None
    ) -> Follower | None:
        """The events after a cursor. None if the cursor is at the run's last event, or past it."""
        cursor = frames.parse_id(last_event_id) if last_event_id else 0
        if run_id:
            session, run = await self._find_run(caller, run_id)
            if session_id and session_id != session.id:
                raise NotFound("There is no such run in that session.")
            if cursor and run.state.ended:
                ending = run.state.terminal_event_id or await self._logged_ending(session, run_id)
                if ending and cursor >= frames.parse_id(ending):
                    return None
        elif session_id:
            session = await self._sessions.find(caller, session_id)
        else:
            raise BadRequest("Give a sessionId, a runId, or both.")
        return Follower(self._readers, session, caller.user, run_id or None, cursor, midway=cursor > 0)

    async def _find_run(self, caller: Caller, run_id: str) -> tuple[Session, Run]:
        stored = await self._store.run(run_id) if re.fullmatch(r"\w{1,64}", run_id, re.ASCII) else None
        if stored and stored.tenant == caller.tenant:
            with suppress(NotFound):
                session = await self._sessions.find(caller, stored.session_id)
                belongs = session.key == stored.session_key or session.open_run(run_id)
                if belongs and (run := await with_current_state(self._store, session, stored)):
                    return session, run
        raise NotFound("There is no such run.")

    async def _run_view(self, session: Session, run: Run) -> RunView:
        if run.state.ended and not run.state.terminal_event_id:
            run.state.terminal_event_id = await self._logged_ending(session, run.id)
        return run_view(run)

    async def _logged_ending(self, session: Session, run_id: str) -> str | None:
        """The id of a run's last event, which is in the log a moment before it is in the store."""
        with suppress(Unavailable):
            for event in await self._coordinator.tail(session.key, 32):
                if event.run_id == run_id and event.name in frames.RUN_ENDINGS:
                    return format_id(event.id)
        return None
