"""The interface that every coordinator implements.

A coordinator may lose all of its data, because the runtime can rebuild it from the store. It raises
Unavailable when its server is unreachable, reconnects by itself, and never repeats a write whose outcome it
does not know.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

SEQ_BITS = 20  # an event id "<ms>-<seq>" is held as ms << SEQ_BITS | seq; 0 stands before every event
SEQ_MASK = (1 << SEQ_BITS) - 1


def format_id(event_id: int) -> str:
    return f"{event_id >> SEQ_BITS}-{event_id & SEQ_MASK}"


class Event(NamedTuple):
    """One event of a session's log. Ids increase within a log."""

    id: int
    name: str
    run_id: str
    envelope: bytes  # the JSON members common to all events of one agent, which share this object
    data: bytes  # JSON


new_event = tuple.__new__  # new_event(Event, fields) takes half the time of Event(*fields)
Draft = tuple[str, bytes, bytes]  # an event's name, envelope and data


@dataclass(slots=True)
class Lease:
    """An exclusive hold on a name, which shows that its holder is alive. It ends unless it is renewed."""

    name: str  # "<tenant>:<session id>"
    holder: str  # a run id, or the id of a command that locks the session
    ttl_ms: int
    pool: str | None = None  # the lease takes one of this pool's slots
    log: str | None = None  # the event log that the holder will write
    token: int = 0  # the fencing token, set by `acquire`
    cursor: int = 0  # the id of the log's last event: set by `acquire`, and moved by `append`
    epoch: int = 0  # set by `acquire`, so that `append` can tell whether the server has restarted since


class Listener(Protocol):
    """Receives a node's events and signals from its coordinator. Neither method may block or raise."""

    def on_events(self, log: str, previous: int, events: Sequence[Event]) -> None:
        """Receives new events of a log. `previous` is the id of the event before them, or 0 in an empty log.

        After a break (see `Coordinator.read`), `previous` is neither 0 nor the id of any event.

        Events that this node appends always arrive, before the append returns. Those of other nodes arrive
        only while the log is watched, and may be missed.
        """

    def on_signal(self, topic: str, subject: str) -> None:
        """Receives what a node sent with `signal`, and three topics from the coordinator itself.

        "watching", with a log: the subscription that `watch` asked for now stands.
        "line", with a pool: this node has freed a slot for which somebody is in line.
        "reconnected", with "": signals from other nodes may have been missed, and now arrive again.
        """


class Coordinator(Protocol):
    """What the nodes of a cluster share: leases and slots, event logs, signals and rate limits."""

    name: str

    async def open(self, listener: Listener, store_id: str) -> None:
        """Raises ConfigError if a live node with another store uses the same keys."""

    async def close(self) -> None: ...

    async def ping(self) -> None: ...

    async def acquire(self, lease: Lease, floor: int, slots: int) -> Literal["taken", "busy", "full"]:
        """Takes the lease, a slot of its pool and a fencing token, in one atomic step.

        The token is above `floor` and above all earlier tokens for that name. The answer is "busy" if another
        holder has the lease. It is "full" unless the slots in use and the names ahead in the pool's line are
        together fewer than `slots`. A name that is not in line has the whole line ahead of it, and a name
        leaves the line when it gets its slot.

        A holder may take its own lease again, for a new token. It has a slot already, so it skips the line.
        """

    async def renew(self, leases: Sequence[Lease]) -> list[bool]:
        """Extends each lease whose holder and token still match, and returns which ones did."""

    async def release(self, lease: Lease) -> None:
        """Frees the lease and its slot, if holder and token still match.

        If that frees a slot and the pool's line is not empty, this node's listener is told
        `on_signal("line", pool)` before the call returns. `finish` does the same.
        """

    async def join_line(self, pool: str, names: Mapping[str, int]) -> None:
        """Puts lease names in line for the pool's slots, each with the time in ms since which it is ready.

        The line is ordered by time, then by name. A name that is in line already gets the time given.
        """

    async def leave_line(self, pool: str, name: str) -> None:
        """Takes the name out of the pool's line, if it is there."""

    async def front_of_line(self, pool: str, slots: int) -> list[str]:
        """The first names in line, as many as the pool has free slots. They stay in line."""

    async def owners(self, names: Sequence[str]) -> list[str | None]:
        """The node that holds each lease."""

    async def append(self, batches: Sequence[tuple[Lease, Sequence[Draft]]]) -> list[bool]:
        """Appends each batch to its lease's log as events of the run `lease.holder`, in one round trip.

        A batch is refused if its lease is not held, or if the log now ends before `lease.cursor`, or if the
        server may have lost writes since the lease was taken. The holder must then take its lease again.
        """

    async def announce(self, name: str, log: str, run_id: str, draft: Draft) -> int | None:
        """Appends an event about a queued run, unless that run holds the lease `name` or has finished."""

    async def finish(self, name: str, log: str, run_id: str, drafts: Sequence[Draft]) -> int:
        """In one step: appends a run's last events, and frees the lease `name` and its slot if that run holds
        them. Returns the last event's id. A repeat appends nothing and returns the same id."""

    async def read(self, log: str, start: int, limit: int) -> list[Event]:
        """Events with id >= start, oldest first. A log keeps its newest events, bounded in bytes and age.

        A log has a break wherever events may have been lost, as when Redis restarts with older data. A page
        never spans a break, and includes the event at `start` only if no break directly follows it. So to
        read on, pass the id of the last event seen: if that event is missing, others may be too. Passing that
        id plus one can skip the last event before a break.
        """

    async def tail(self, log: str, limit: int) -> list[Event]:
        """The newest events, newest first, regardless of breaks."""

    async def drop(self, log: str) -> None: ...

    def watch(self, log: str) -> None:
        """Asks for other nodes' events. Once the subscription stands, on_signal("watching", log) is told."""

    def unwatch(self, log: str) -> None: ...

    async def signal(self, node: str | None, topic: str, subject: str) -> None:
        """Sends a signal to one node, or with None to all nodes including this one. It may be lost."""

    async def throttle(self, tenant: str, per_minute: int) -> float:
        """Counts a request and returns 0. If the last minute is at the limit, returns the seconds to wait."""
