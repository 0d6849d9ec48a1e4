"""What a caller reads: the events of a run or a session, each once and in order, from its own cursor."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from delphi_agent.coordination.base import Coordinator, Event
from delphi_agent.errors import Unavailable
from delphi_agent.runtime.events import frames as events
from delphi_agent.runtime.sessions.transitions import find_run
from delphi_agent.store.base import Store
from delphi_agent.store.records import RunState, Session

HEARTBEAT_SECONDS = 15
PAGE = 256
MOST_WAITING = 128  # events handed to a reader that is not reading; beyond them it goes back to the log


class Stream(Protocol):
    run_id: str | None
    done: bool

    async def read(self) -> Sequence[Event]:
        """The next events, or none after 15 s of silence."""

    def close(self) -> None: ...


class DirectStream:
    """A stream of events for the caller alone, which may take a while to come."""

    run_id: str | None = None

    def __init__(self, answer: Sequence[Event] | asyncio.Task[Sequence[Event]]) -> None:
        self._answer, self.done = answer, False

    async def read(self) -> Sequence[Event]:
        if not isinstance(self._answer, asyncio.Task):
            self.done = True
            return self._answer
        self.done = bool((await asyncio.wait([self._answer], timeout=HEARTBEAT_SECONDS))[0])
        return self._answer.result() if self.done else ()

    def close(self) -> None:
        self.done = True


class Readers:
    """This node's open streams. It hands them live events, and has the idle ones poll."""

    def __init__(self, store: Store, coordinator: Coordinator) -> None:
        self.store, self.coordinator = store, coordinator
        self.closed = False
        self.local_runs: set[str] = set()  # their events need no subscription
        self.by_log: dict[str, list[Follower]] = {}  # a list is replaced when a follower leaves it

    def on_events(self, log: str, previous: int, new: Sequence[Event]) -> None:
        for follower in self.by_log.get(log, ()):
            follower.push(previous, new)

    async def end_of(self, log: str) -> int:
        """The cursor from which only what happens next is read."""
        newest = await self.coordinator.tail(log, 1)
        return newest[0].id if newest else 0

    def look_again(self, log: str) -> None:
        for follower in self.by_log.get(log, ()):
            follower.poll()

    def add(self, follower: "Follower") -> None:
        self.by_log.setdefault(follower.log, []).append(follower)
        self._watch_for(follower)

    def remove(self, follower: "Follower") -> None:
        others = self.by_log[follower.log] = [f for f in self.by_log[follower.log] if f is not follower]
        if follower.watching and not any(other.watching for other in others):
            self.coordinator.unwatch(follower.log)
        if not others:
            del self.by_log[follower.log]

    def _watch_for(self, follower: "Follower") -> None:
        if not follower.watching and follower.run_id not in self.local_runs:
            if not any(other.watching for other in self.by_log[follower.log]):
                self.coordinator.watch(follower.log)
            follower.watching = True

    def all(self) -> list["Follower"]:
        return [follower for followers in self.by_log.values() for follower in followers]

    def close(self) -> None:
        """Each stream still gives what it has. Its client then reads on from another node."""
        self.closed = True
        for follower in self.all():
            follower.close()

    async def tick(self) -> None:
        await asyncio.sleep(1)
        for follower in self.all():
            self._watch_for(follower)
            follower.tick()


class Follower:
    """Follows a session's log. With a run id it gives that run's events, and ends with the last of them."""

    def __init__(
        self,
        readers: Readers,
        session: Session,
        user: str,
        run_id: str | None,
        cursor: int,
        *,
        midway: bool = False,  # the caller has the events up to the cursor
        live: bool = False,  # nothing follows the cursor yet
        command: str | None = None,  # ends with an `ack` of this command when the run waits for input
        opening: Sequence[Event] = (),
    ) -> None:
        self.log, self.run_id, self.done, self.watching = session.key, run_id, False, False
        self._readers, self._command = readers, command
        self._tenant, self._session_id, self._user = session.tenant, session.id, user
        self._cursor = cursor  # the last event taken from the log
        self._midway = midway or run_id is None
        self._ready = list(opening)
        self._behind = self._ask_store = not live
        self._gap_at = 0
        self._asked = False
        self._quiet = self._silent = 0  # seconds since the log moved, and since the caller got anything
        self._waiter: asyncio.Future[None] | None = None
        self._closed = False
        readers.add(self)
        if readers.closed:
            self.close()

    def push(self, previous: int, new: Sequence[Event]) -> None:
        if previous == self._cursor and len(self._ready) < MOST_WAITING:
            self._take(new)
        elif new[-1].id > self._cursor:
            self._behind = True
        self._wake()

    def poll(self) -> None:
        self._behind = self._ask_store = True
        self._wake()

    def tick(self) -> None:
        self._quiet += 1
        self._silent += 1
        if self.watching and (self._quiet in (2, 3) or self._quiet % 5 == 0):
            self.poll()
        elif self._silent >= HEARTBEAT_SECONDS:
            self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def read(self) -> Sequence[Event]:
        while not (self._ready or self._closed or self._silent >= HEARTBEAT_SECONDS):
            try:
                if self._behind:
                    await self._read_log()
                elif self._ask_store:
                    await self._read_store()
                else:
                    self._waiter = asyncio.get_running_loop().create_future()
                    await self._waiter
            except Unavailable:
                pass  # the next poll tries again
        ready, self._ready, self._silent, self.done = self._ready, [], 0, self._closed
        return ready

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._readers.remove(self)
            self._wake()

    def _take(self, new: Sequence[Event]) -> None:
        self._cursor, self._quiet = new[-1].id, 0
        if self.run_id is None:
            self._ready += new
            return
        for event in new:
            if event.run_id != self.run_id:
                continue
            name = event.name
            if not self._midway:
                self._midway = True
                if name not in ("run_started", "queue_updated", "resync"):
                    self._say_resync()
            self._ready.append(event)
            if name in events.RUN_ENDINGS:
                return self.close()
            if name == "input_required":
                self._asked = self._ask_store = True

    async def _read_log(self) -> None:
        self._behind, start = False, self._cursor
        found = await self._readers.coordinator.read(self.log, start, PAGE)
        if self._closed or self._cursor != start:
            self._behind = True
            return
        # A log has no holes, so nothing is missing as long as it still holds the event at the cursor.
        if start and self._midway and start != self._gap_at and not (found and found[0].id == start):
            self._gap_at = start
            self._say_resync()
        if new := [event for event in found if event.id > start]:
            self._behind = True
            self._take(new)

    async def _read_store(self) -> None:
        """Finds what a log cannot tell: that its events have expired, or that the session is gone."""
        self._ask_store, store = False, self._readers.store
        if self.run_id is None:
            session = await store.session(self._tenant, self._session_id)
            if not session or session.deleted or session.key != self.log:
                self._end(
                    events.unlogged_event("ack", self._envelope(), {"command": "delete", "applied": True})
                )
        elif not (found := await find_run(store, self._tenant, self.run_id)):
            self._end(events.unlogged_event("ack", self._envelope(), {"command": "delete", "applied": True}))
        elif found.state.terminal_event_id or found.state.status == "WAITING":
            cursor = self._cursor
            try:
                await self._read_log()
            except Unavailable:
                if not found.state.ended:
                    raise
            if self._cursor != cursor:
                self._ask_store = True
            elif found.state.terminal_event_id:
                self._end_from_store(found.state, events.parse_id(found.state.terminal_event_id))
            else:
                await self._tell_waiting(found.state)

    def _end_from_store(self, run: RunState, event_id: int) -> None:
        if not self._closed and not (self._midway and self._gap_at and self._gap_at == self._cursor):
            self._say_resync()
        name, envelope, data = events.last_event(self._envelope(), run)
        self._end(Event(event_id, name, run.id, envelope, data))

    async def _tell_waiting(self, run: RunState) -> None:
        if run.id in self._readers.local_runs:
            return  # it has not let go of its lease and slot yet
        if not self._asked:
            newest = await self._readers.coordinator.tail(self.log, PAGE)
            last = next((event for event in newest if event.run_id == run.id), None)
            if not self._asked and not (last and last.name == "input_required"):
                self._ready.append(
                    events.unlogged_event("input_required", self._envelope(), events.input_required(run))
                )
            self._asked = True
        if self._asked and self._command:
            data = {"command": self._command, "applied": True, "status": "WAITING"}
            self._end(events.unlogged_event("ack", self._envelope(), data))

    def _say_resync(self) -> None:
        name, envelope, data = events.resync(self._envelope())
        self._ready.append(Event(0, name, "", envelope, data))

    def _end(self, last: Event) -> None:
        if not self._closed:
            self._ready.append(last)
            self.close()

    def _envelope(self) -> bytes:
        return events.envelope_of(self._tenant, self._user, self._session_id, self.run_id)
