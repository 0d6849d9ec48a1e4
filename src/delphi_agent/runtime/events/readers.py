"""Reading a session's log. Each reader has its own cursor, and gets each event once and in order.

New events are pushed to a reader that is up to date. One that has fallen behind reads the log, and asks the
store what the log cannot tell it. Wherever events may be missing, the reader gets `resync`.
"""

import asyncio
from collections.abc import Sequence
from itertools import islice

from delphi_agent.capacity.budget import Budget
from delphi_agent.coordination.base import Coordinator, Event
from delphi_agent.data import Record
from delphi_agent.errors import Unavailable
from delphi_agent.protocol import events
from delphi_agent.runtime.events import frames
from delphi_agent.runtime.events.streams import HEARTBEAT_SECONDS
from delphi_agent.store.base import Store
from delphi_agent.store.records import RunState, Session
from delphi_agent.store.runs import find_run

PAGE = 256
# What is pushed to a reader that is not reading. It gets the rest from the log later.
MOST_WAITING = 128
MOST_WAITING_BYTES = 64 << 10
# A session's readers past the first few are woken in small groups, so that other work runs in between.
CROWD = 8
GROUP = 16
GROUP_GAP_SECONDS = 0.002
FIRST_EVENTS = ("run_started", "queue_updated", "resync")  # what a run's events may begin with


class Readers:
    """This node's followers. It pushes new events to them, and makes the quiet ones poll."""

    def __init__(self, store: Store, coordinator: Coordinator) -> None:
        self.store, self.coordinator = store, coordinator
        self.closed = False
        self.local_runs: set[str] = set()  # at work on this node, so their events need no subscription
        self.by_log: dict[str, dict[Follower, None]] = {}  # each a set that keeps its order
        self.log_reads = Budget("log_reads", 32, "time for reading events", most_each=8)
        self._to_wake: dict[Follower, None] = {}

    def on_events(self, log: str, previous: int, new: Sequence[Event]) -> None:
        for follower in tuple(self.by_log.get(log, ())):  # a copy, since a follower may end
            follower.push(previous, new)

    async def end_of(self, log: str) -> int:
        """The cursor at which a reader gets only the events that are yet to come."""
        newest = await self.coordinator.tail(log, 1)
        return newest[0].id if newest else 0

    def look_again(self, log: str) -> None:
        for follower in self.by_log.get(log, ()):
            follower.poll()

    def add(self, follower: "Follower") -> None:
        followers = self.by_log.setdefault(follower.log, {})
        follower.in_crowd = len(followers) >= CROWD
        followers[follower] = None
        self._watch_for(follower)

    def remove(self, follower: "Follower") -> None:
        others = self.by_log[follower.log]
        del others[follower]
        if follower.watching and not any(other.watching for other in others):
            self.coordinator.unwatch(follower.log)
        if not others:
            del self.by_log[follower.log]

    def wake_soon(self, follower: "Follower") -> None:
        if not self._to_wake:
            asyncio.get_running_loop().call_later(GROUP_GAP_SECONDS, self._wake_group)
        self._to_wake[follower] = None

    def _wake_group(self) -> None:
        for follower in list(islice(self._to_wake, GROUP)):
            del self._to_wake[follower]
            follower.wake_now()
        if self._to_wake:
            asyncio.get_running_loop().call_later(GROUP_GAP_SECONDS, self._wake_group)

    def _watch_for(self, follower: "Follower") -> None:
        if not follower.watching and follower.run_id not in self.local_runs:
            if not any(other.watching for other in self.by_log[follower.log]):
                self.coordinator.watch(follower.log)
            follower.watching = True

    def all(self) -> list["Follower"]:
        return [follower for followers in self.by_log.values() for follower in followers]

    def close(self) -> None:
        """Each follower still gives the events that it has. Its client then reads on from another node."""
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
        self._behind = not live  # the log may have events that were not pushed here, so it must be read
        self._ask_store = not live  # the log may lack the run's ending, so the store must be asked
        self._from_start = run_id is None and not cursor  # the caller expects all of the session's events
        self._gap_at = 0  # the cursor at which `resync` was last given
        self._asked = False  # whether the caller has been given `input_required`
        self._quiet = 0  # seconds since the log moved
        self._silent = 0  # seconds since the caller got anything
        self._waiter: asyncio.Future[None] | None = None
        self._reading = False
        self._unread_bytes = 0  # pushed since the caller last read
        self._closed = self.in_crowd = False
        readers.add(self)
        if readers.closed:
            self.close()

    def push(self, previous: int, new: Sequence[Event]) -> None:
        if not self._reading:
            self._unread_bytes += sum([len(event.data) for event in new])
        has_room = len(self._ready) < MOST_WAITING and self._unread_bytes <= MOST_WAITING_BYTES
        if previous == self._cursor and not self._from_start and has_room:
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
            if self.in_crowd:
                self._readers.wake_soon(self)
            else:
                self._waiter.set_result(None)

    def wake_now(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def read(self) -> Sequence[Event]:
        self._reading, self._unread_bytes = True, 0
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
        self._reading = False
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
                if name not in FIRST_EVENTS:
                    self._give(events.Resync())
            self._ready.append(event)
            if name in frames.RUN_ENDINGS:
                return self.close()
            if name == "input_required":
                self._asked = self._ask_store = True

    async def _read_log(self) -> None:
        with await self._readers.log_reads.take(timeout=None):
            self._behind, start = False, self._cursor
            found = await self._readers.coordinator.read(self.log, start, PAGE)
            if len(found) > 1:
                await asyncio.sleep(0)  # or nobody would take turns at a log that is in this process
        if self._from_start:
            if await self._lacks_beginning(found):
                self._give(events.Resync())
            self._from_start = False
        if self._closed or self._cursor != start:  # events were pushed meanwhile
            self._behind = True
            return
        # The log gives the event at the cursor only if nothing after it is missing.
        if start and self._midway and start != self._gap_at and not (found and found[0].id == start):
            self._gap_at = start
            self._give(events.Resync())
        if new := [event for event in found if event.id > start]:
            self._behind = True
            self._take(new)

    async def _lacks_beginning(self, oldest: Sequence[Event]) -> bool:
        """Whether the session has had events before the oldest that its log still holds."""
        if oldest and oldest[0].name not in FIRST_EVENTS:
            return True
        earlier = await self._readers.store.runs(self.log, oldest[0].run_id if oldest else None, 2)
        return any(run.state.ended for run in earlier)

    async def _read_store(self) -> None:
        """Finds out what a log cannot tell: that its events have expired, or that the session is gone."""
        self._ask_store, store = False, self._readers.store
        if self.run_id is None:
            session = await store.session(self._tenant, self._session_id)
            if not session or session.state != "ready" or session.key != self.log:
                self._end_with(events.Ack(command="delete", applied=True))
        elif not (found := await find_run(store, self._tenant, self.run_id)):
            self._end_with(events.Ack(command="delete", applied=True))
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
                self._end_from_store(found.state, frames.parse_id(found.state.terminal_event_id))
            else:
                await self._tell_waiting(found.state)

    def _end_from_store(self, run: RunState, event_id: int) -> None:
        """Gives the last event of a run whose events the log no longer has."""
        if self._closed:
            return
        if not (self._midway and self._gap_at and self._gap_at == self._cursor):
            self._give(events.Resync())
        name, envelope, data = frames.draft(self._envelope(), frames.last_event(run))
        self._ready.append(Event(event_id, name, run.id, envelope, data))
        self.close()

    async def _tell_waiting(self, run: RunState) -> None:
        if run.id in self._readers.local_runs:
            return  # it has not freed its lease and its slot yet, and this follower is polled once it has
        if not self._asked:
            newest = await self._readers.coordinator.tail(self.log, PAGE)
            last = next((event for event in newest if event.run_id == run.id), None)
            if not self._asked and not (last and last.name == "input_required"):
                self._give(events.InputRequired(requests=run.pending_inputs))
            self._asked = True
        if self._command:
            ack = {"command": self._command, "applied": True, "status": "WAITING"}
            self._end_with(events.Ack.model_validate(ack))

    def _give(self, event: Record) -> None:
        if not self._closed:
            self._ready.append(frames.unlogged_event(self._envelope(), event))

    def _end_with(self, event: Record) -> None:
        self._give(event)
        self.close()

    def _envelope(self) -> bytes:
        return frames.envelope_of(self._tenant, self._user, self._session_id, self.run_id)
