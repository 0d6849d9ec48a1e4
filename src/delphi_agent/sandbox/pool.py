"""What all sandboxes of a node share: memory, descriptors, and room for saved outputs.

Memory is counted as it is used. As a tenant's use grows, three things happen, in this order:

1. Its new sandboxes and commands wait their turn, by the rule of `Budget`.
2. Its largest sandbox is stopped. Killing one process would not do, since /tmp is memory too.
3. The kernel kills one of its processes. That takes cgroups, and happens only if step 2 came too late.
"""

import asyncio
import atexit
import contextvars
import hashlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from delphi_agent.capacity.budget import HELD_PER_FREE, Budget, Share
from delphi_agent.capacity.plan import MB, Capacity
from delphi_agent.errors import DelphiError
from delphi_agent.sandbox.base import Limits, OnWait, SandboxError, in_megabytes
from delphi_agent.sandbox.cgroups import Cgroups
from delphi_agent.sandbox.leftovers import shared_name

# Parts of the pool's memory.
TENANT_STOPS_AT = 13 / 16
TENANT_LIMIT = 7 / 8  # also of its tasks
POOL_STOPS_AT = 7 / 8
LARGE = 1 / 16  # a sandbox of this size is the kernel's first choice

CPU_WEIGHT = 50  # of all sandboxes together, where the server has 100
WAIT_SECONDS = 30.0
TELL_SECONDS = 0.5  # a caller hears of a longer wait
SURVEY_SECONDS = 0.5
FASTEST_GROWTH = (os.cpu_count() or 1) * (4 << 30)  # bytes per second


class Place:
    """What one sandbox holds of the pool."""

    def __init__(self, slot: Share, memory: Share, stop: Callable[[str], None]) -> None:
        self.slot, self.memory = slot, memory
        self.least = memory.amount  # it never counts for less
        self.tenant = _group_name(memory.tenant)
        self.cgroups: Cgroups | None = None
        self.stop: Callable[[str], None] | None = stop  # None once it is stopping


class _Use(NamedTuple):
    tenant: str
    amount: int
    place: Place | None  # None for a sandbox of another worker


class _Memory(Budget):
    """Its `size` and `used` are this worker's part. What is free depends on the other workers too."""

    def __init__(self, whole: int, workers: int) -> None:
        super().__init__("sandbox_memory", whole // workers, "memory for commands")
        self.whole = whole
        self.elsewhere: Counter[str] = Counter()  # by the name of the tenant's group

    @property
    def free(self) -> int:
        return self.whole - self.used - self.elsewhere.total()

    def room(self, tenant: str) -> int:
        if not (self.elsewhere and (elsewhere := self.elsewhere[_group_name(tenant)])):
            return super().room(tenant)
        return (HELD_PER_FREE * self.free - self.held.get(tenant, 0) - elsewhere) // (HELD_PER_FREE + 1)


class Pool:
    def __init__(self, capacity: Capacity, own: Cgroups | None = None, memory: int | None = None) -> None:
        """`own` are the server's cgroups. `memory` is that of the sandboxes' machine, if it is another."""
        size = min(capacity.sandbox_memory, memory or capacity.sandbox_memory)
        self._slots, self._tasks, self._workers = capacity.sandboxes, capacity.sandbox_tasks, capacity.workers
        # Without cgroups a worker cannot see the others' sandboxes, so each keeps to its own part.
        self.memory = _Memory(size, self._workers) if own else _Memory(size // self._workers, 1)
        # Held in memory, and then in the host's temporary folder, which may be memory too.
        self.outputs = Budget("saved_outputs", capacity.memory.size // 4, "room for saved outputs")
        self.most_each = int(self.memory.whole * TENANT_STOPS_AT)
        self.cgroups = own and own.below(
            shared_name(os.getppid() if self._workers > 1 else os.getpid(), size)
        )
        self._own = own
        self._made: set[str] = set()  # the tenants whose groups are known to be set up
        self._places: set[Place] = set()
        self._elsewhere: list[_Use] = []
        self._watcher: asyncio.Task[None] | None = None
        if self.cgroups:
            atexit.register(self.cgroups.remove_unused)

    async def enter(self, least: int, stop: Callable[[str], None], on_wait: OnWait | None) -> Place:
        """Waits for the current tenant's turn. `stop` is called with the reason if the sandbox has to go."""
        with _waiting(on_wait), ExitStack() as undo:
            slot = undo.enter_context(await self._slots.take(1, WAIT_SECONDS))
            place = Place(slot, await self.memory.take(least, WAIT_SECONDS), stop)
            undo.pop_all()
        self._places.add(place)
        if self.cgroups and (not self._watcher or self._watcher.done()):
            self._watcher = asyncio.create_task(self._watch(self.cgroups), context=contextvars.Context())
        return place

    def leave(self, place: Place) -> None:
        self._places.discard(place)
        place.stop = None
        place.memory.release()
        place.slot.release()
        if self._watcher and not self._places:
            self._watcher.cancel()
            self._watcher = None

    async def wait_for_turn(self, place: Place, on_wait: OnWait | None) -> None:
        """Goes before a command. A tenant's largest sandbox never waits, so that it can finish or tidy up."""
        if place.memory.room >= 0:
            return
        if any(
            other.tenant == place.tenant and other.memory.amount > place.memory.amount
            for other in self._places
        ):
            with _waiting(on_wait):
                (await self.memory.take(1, WAIT_SECONDS)).release()

    def make_cgroups(self, place: Place, limits: Limits) -> Cgroups:
        """Makes the sandbox's group, and those that enclose it. Call it in a thread."""
        assert self.cgroups
        tenant, size = self.cgroups.below(place.tenant), self.memory.whole
        for tries_left in reversed(range(3)):
            try:
                if place.tenant not in self._made:
                    self.cgroups.make_parent(size, self._tasks, CPU_WEIGHT)
                    tenant.make_parent(int(size * TENANT_LIMIT), int(self._tasks * TENANT_LIMIT))
                    self._made.add(place.tenant)
                place.cgroups = tenant.child(limits)
                break
            except OSError:
                self._made.discard(place.tenant)  # a sweep, here or in another worker, removed an empty group
                if not tries_left:
                    raise
        assert place.cgroups
        return place.cgroups

    def record(self, place: Place, used: int) -> None:
        """For a sandbox without cgroups, which measures itself."""
        if place in self._places:
            place.memory.resize(place.least + used)
            if self.memory.used > self.most_each:
                self._relieve()

    def sweep(self) -> None:
        """Call it in a thread."""
        if self._own and self.cgroups:
            self._own.sweep()
            self._made.clear()
            self.cgroups.remove_unused(keep_self=True)

    async def _watch(self, cgroups: Cgroups) -> None:
        """Reads one total, more often as memory gets short, and each sandbox only if that total has grown."""
        due, surveyed, headroom = time.monotonic() + SURVEY_SECONDS, 0, self.most_each
        left = headroom
        while True:
            await asyncio.sleep(min(max(left / FASTEST_GROWTH, 0.005), SURVEY_SECONDS / 2))
            total = cgroups.memory_of_programs()
            surveyed = min(surveyed, total)
            if total - surveyed > max(headroom // 2, MB) or time.monotonic() > due:
                await self._survey(cgroups)
                due, surveyed, headroom = time.monotonic() + SURVEY_SECONDS, total, self._relieve()
            left = headroom - (total - surveyed)

    async def _survey(self, cgroups: Cgroups) -> None:
        for count, place in enumerate(list(self._places), 1):
            if place.cgroups and place in self._places:
                was = place.memory.amount
                place.memory.resize(place.cgroups.memory_used(place.least))
                if place.memory.amount > self.memory.whole * LARGE >= was:
                    _offer_to_kernel(place.cgroups)
            if count % 32 == 0:
                await asyncio.sleep(0)
        if self._workers > 1:
            elsewhere = []
            for tenant in cgroups.children():
                for group in tenant.children():
                    if f"-{os.getpid()}-" not in group.name:
                        elsewhere.append(_Use(tenant.name, group.memory_used(), None))
                        if len(elsewhere) % 32 == 0:
                            await asyncio.sleep(0)
            self._elsewhere, self.memory.elsewhere = elsewhere, _by_tenant(elsewhere)
            self.memory.serve_lines()

    def _relieve(self) -> int:
        """Stops sandboxes until the rest fit, and returns by how much those may still grow.

        All workers see the same sizes, so they choose the same sandbox, and the one that has it stops it.
        """
        own = (_Use(place.tenant, place.memory.amount, place) for place in self._places if place.stop)
        uses = [*own, *self._elsewhere]
        while uses:
            totals = _by_tenant(uses)
            [(tenant, held)] = totals.most_common(1)
            headroom = min(self.most_each - held, int(self.memory.whole * POOL_STOPS_AT) - totals.total())
            if headroom >= 0:
                return headroom
            largest = max((use for use in uses if use.tenant == tenant), key=lambda use: use.amount)
            uses.remove(largest)
            if largest.place and (stop := largest.place.stop):
                largest.place.stop = None
                stop(
                    "The sandbox was stopped: the server is short of memory for commands, and this tenant "
                    f"had the largest share, {in_megabytes(held)} of {in_megabytes(self.memory.whole)}. "
                    f"This sandbox used {in_megabytes(largest.amount)}, /tmp included. Its processes and "
                    "/tmp are gone, and /workspace is kept. Use less memory, or run less at a time."
                )
        return self.most_each


def _by_tenant(uses: list[_Use]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for use in uses:
        totals[use.tenant] += use.amount
    return totals


def _group_name(tenant: str) -> str:
    return "tenant-" + hashlib.sha256(tenant.encode(errors="replace")).hexdigest()[:16]


def _offer_to_kernel(cgroups: Cgroups) -> None:
    """The kernel kills the largest process, and does not count files in /tmp. This corrects its choice."""
    for pid in cgroups.processes():
        with suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "wb", 0) as file:
            file.write(b"1000")


@contextmanager
def _waiting(on_wait: OnWait | None) -> Iterator[None]:
    notice = "[Waiting for a turn: the server's sandboxes are busy.]\n"
    telling = on_wait and asyncio.get_running_loop().call_later(TELL_SECONDS, on_wait, notice)
    try:
        yield
    except DelphiError as error:
        message = f"The command did not run: its turn did not come in {WAIT_SECONDS:g} s. {error.message}"
        raise SandboxError(message) from None
    finally:
        if telling:
            telling.cancel()
