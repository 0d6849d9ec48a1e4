"""The coordinator of a single process."""

import asyncio
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Literal

from delphi_agent.coordination.base import Draft, Event, Lease, Listener
from delphi_agent.coordination.limits import RATE_WINDOW_MS
from delphi_agent.coordination.memory_line import Line
from delphi_agent.coordination.memory_logs import MemoryLogs
from delphi_agent.tasks import cancel_all

ENDINGS_KEPT = 4096  # enough to recognise a repeated `finish`, which follows the first within seconds
SWEEP_SECONDS = 10


@dataclass(slots=True)
class _Grant:
    """The coordinator's own record of a lease that it has given out."""

    holder: str
    token: int
    pool: str | None
    log: str | None
    ends: float


class MemoryCoordinator:
    """Coordinates the runs of one process without Redis. A call is atomic because it never awaits."""

    name = "memory"

    def __init__(self, node_id: str) -> None:
        self._node_id = node_id
        self._grants: dict[str, _Grant] = {}
        self._pools: dict[str, set[str]] = {}  # the names of the leases in each pool
        self._lines: dict[str, Line] = {}  # by pool; an empty line is deleted
        self._leased_logs: set[str | None] = set()
        self._token = 0  # one counter serves every name
        self._endings: OrderedDict[str, int] = OrderedDict()  # the last event's id, by run
        self._requests: defaultdict[str, deque[float]] = defaultdict(deque)  # by tenant: when each expires
        self._tasks: list[asyncio.Task[None]] = []

    async def open(self, listener: Listener, store_id: str) -> None:
        self._listener = listener
        self._logs = MemoryLogs(listener.on_events, self._leased_logs.__contains__)
        self._tasks = [asyncio.create_task(self._keep_sweeping(), name="coordinator sweep")]

    async def close(self) -> None:
        await cancel_all(self._tasks)

    async def ping(self) -> None:
        pass

    async def acquire(self, lease: Lease, floor: int, slots: int) -> Literal["taken", "busy", "full"]:
        now = monotonic()
        held = self._held(lease, now)
        if not held and self._holder(lease.name):
            return "busy"
        if lease.pool is not None and not self._has_room(lease.pool, lease.name, slots, held):
            return "full"
        self._free(lease.name)
        if lease.pool is not None:
            self._pools.setdefault(lease.pool, set()).add(lease.name)
            self._leave_line(lease.pool, lease.name)
        lease.token = self._token = max(self._token, floor) + 1
        ends = now + lease.ttl_ms / 1000
        self._grants[lease.name] = _Grant(lease.holder, lease.token, lease.pool, lease.log, ends)
        if lease.log is not None:
            self._leased_logs.add(lease.log)
            self._logs.advance(lease.cursor)
            lease.cursor = self._logs.end(lease.log)
        return "taken"

    async def renew(self, leases: Sequence[Lease]) -> list[bool]:
        now = monotonic()
        held = [self._held(lease, now) for lease in leases]
        for lease, still in zip(leases, held, strict=True):
            if still:
                self._grants[lease.name].ends = now + lease.ttl_ms / 1000
        return held

    async def release(self, lease: Lease) -> None:
        if self._held(lease, monotonic()):
            self._wake_line(self._free(lease.name))

    async def join_line(self, pool: str, names: Mapping[str, int]) -> None:
        if names:
            line = self._lines.setdefault(pool, Line())
            for name, since in names.items():
                line.join(name, since)

    async def leave_line(self, pool: str, name: str) -> None:
        self._leave_line(pool, name)

    async def front_of_line(self, pool: str, slots: int) -> list[str]:
        line = self._lines.get(pool)
        return line.first(slots - self._slots_in_use(pool)) if line else []

    async def owners(self, names: Sequence[str]) -> list[str | None]:
        return [self._node_id if self._holder(name) else None for name in names]

    async def append(self, batches: Sequence[tuple[Lease, Sequence[Draft]]]) -> list[bool]:
        now = monotonic()
        self._logs.advance()
        accepted = []
        for lease, drafts in batches:
            end = None
            if lease.log is not None and self._held(lease, now):
                end = self._logs.write(lease.log, lease.holder, drafts, lease.cursor)
                if end:
                    lease.cursor = end
            accepted.append(end is not None)
        return accepted

    async def announce(self, name: str, log: str, run_id: str, draft: Draft) -> int | None:
        if self._holder(name) == run_id or run_id in self._endings:
            return None
        self._logs.advance()
        return self._logs.write(log, run_id, [draft])

    async def finish(self, name: str, log: str, run_id: str, drafts: Sequence[Draft]) -> int:
        pool = self._free(name) if self._holder(name) == run_id else None
        if run_id not in self._endings:
            self._logs.advance()
            self._endings[run_id] = self._logs.write(log, run_id, drafts) or 0
            if len(self._endings) > ENDINGS_KEPT:
                self._endings.popitem(last=False)
        self._wake_line(pool)
        return self._endings[run_id]

    async def read(self, log: str, start: int, limit: int) -> list[Event]:
        return self._logs.read(log, start, limit)

    async def tail(self, log: str, limit: int) -> list[Event]:
        return self._logs.tail(log, limit)

    async def drop(self, log: str) -> None:
        self._logs.drop(log)

    def watch(self, log: str) -> None:
        asyncio.get_running_loop().call_soon(self._listener.on_signal, "watching", log)

    def unwatch(self, log: str) -> None:
        pass

    async def signal(self, node: str | None, topic: str, subject: str) -> None:
        if node in (None, self._node_id):
            self._listener.on_signal(topic, subject)

    async def throttle(self, tenant: str, per_minute: int) -> float:
        now = monotonic()
        window = self._requests[tenant]
        while window and window[0] <= now:
            window.popleft()
        if len(window) >= per_minute:
            return window[-per_minute] - now if per_minute else RATE_WINDOW_MS / 1000
        window.append(now + RATE_WINDOW_MS / 1000)
        return 0

    def _holder(self, name: str) -> str | None:
        grant = self._grants.get(name)
        return grant.holder if grant and grant.ends > monotonic() else None

    def _held(self, lease: Lease, now: float) -> bool:
        grant = self._grants.get(lease.name)
        return (
            grant is not None
            and grant.token == lease.token
            and grant.holder == lease.holder
            and grant.ends > now
        )

    def _has_room(self, pool: str, name: str, slots: int, held: bool) -> bool:
        """Whether `name` may have a slot now. `held` says that it is taking its own lease again."""
        if held and name in self._pools.get(pool, ()):
            return self._slots_in_use(pool) <= slots
        line = self._lines.get(pool)
        room = slots - (line.ahead_of(name) if line else 0)
        # Look for ended leases only when the pool seems full, because that visits every lease in it.
        return len(self._pools.get(pool, ())) < room or self._slots_in_use(pool) < room

    def _slots_in_use(self, pool: str) -> int:
        self._free_ended(list(self._pools.get(pool, ())))
        return len(self._pools.get(pool, ()))

    def _leave_line(self, pool: str, name: str) -> None:
        if line := self._lines.get(pool):
            line.leave(name)
            if not line:
                del self._lines[pool]

    def _wake_line(self, pool: str | None) -> None:
        if pool is not None and pool in self._lines:
            self._listener.on_signal("line", pool)

    def _free(self, name: str) -> str | None:
        """Forgets the lease. Returns the pool in which it had a slot, if any."""
        grant = self._grants.pop(name, None)
        if not grant:
            return None
        self._leased_logs.discard(grant.log)
        if grant.pool is not None:
            self._pools[grant.pool].remove(name)
            if not self._pools[grant.pool]:
                del self._pools[grant.pool]
        return grant.pool

    def _free_ended(self, names: list[str]) -> None:
        for name in names:
            if not self._holder(name):
                self._free(name)

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self._free_ended(list(self._grants))
            self._logs.expire()
            now = monotonic()
            for tenant, window in list(self._requests.items()):
                if not window or window[-1] <= now:
                    del self._requests[tenant]
