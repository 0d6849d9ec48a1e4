"""What all sandboxes of a node share: memory, descriptors, and room for saved outputs.

Memory is counted as it is used. As a tenant's use grows, three things happen, in this order:

1. Past its share, by the rule of `Budget`, its new sandboxes and commands wait their turn.
2. When the budget is used up, the largest sandbox of the largest tenant is stopped. Killing one process would
   not do, since /tmp is memory too.
3. If that came too late, the kernel kills a process. Its limits take cgroups, and lie above the budget.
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

from delphi_agent.capacity.budget import Budget, Share, room_to_grow
from delphi_agent.capacity.plan import MB, Capacity
from delphi_agent.errors import DelphiError
from delphi_agent.sandbox.base import Limits, OnWait, SandboxError, in_megabytes
from delphi_agent.sandbox.cgroups import Cgroups
from delphi_agent.sandbox.leftovers import shared_name

# Parts of the memory that the kernel allows the pool.
BUDGET = 13 / 16  # the rest is for what grows between two looks
TENANT_LIMIT = 7 / 8  # also of its tasks
LARGE = 1 / 16  # a sandbox of this size is the kernel's first choice

CPU_WEIGHT = 25  # of all sandboxes together, where the server has 100
WAIT_SECONDS = 30.0
TELL_SECONDS = 0.5  # a caller hears of a longer wait
SURVEY_SECONDS = 0.5
SHORTEST_PAUSE = 0.005
FASTEST_GROWTH = (os.cpu_count() or 1) * (4 << 30)  # bytes per second


class Place:
    """What one sandbox holds of the pool."""

    def __init__(self, slot: Share, memory: Share, stop: Callable[[str], None]) -> None:
        self.slot, self.memory = slot, memory
        self.least = memory.amount  # it never counts for less
        self.tenant = _group_name(memory.tenant)
        self.cgroups: Cgroups | None = None
        self.cpu_quota = 0
        self.braked = False
        self.stop: Callable[[str], None] | None = stop  # None once it is stopping

    def brake(self, on: bool) -> None:
        """Takes nearly all its processor time away, or gives it back."""
        if self.cgroups and on != self.braked:
            self.braked = on
            with suppress(OSError):  # it has just ended
                self.cgroups.limit_cpu(0 if on else self.cpu_quota)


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
        return room_to_grow(self.free, self.held.get(tenant, 0) + elsewhere)


class Pool:
    def __init__(self, capacity: Capacity, own: Cgroups | None = None, memory: int | None = None) -> None:
        """`own` are the server's cgroups. `memory` is that of the sandboxes' machine, if it is another."""
        self.limit = min(capacity.sandbox_memory, memory or capacity.sandbox_memory)
        size = int(self.limit * BUDGET)
        self._slots, self._tasks, self._workers = capacity.sandboxes, capacity.sandbox_tasks, capacity.workers
        # Without cgroups a worker cannot see the others' sandboxes, so each keeps to its own part.
        self.memory = _Memory(size, self._workers) if own else _Memory(size // self._workers, 1)
        # Held in memory, and then in the host's temporary folder, which may be memory too.
        self.outputs = Budget("saved_outputs", capacity.memory.size // 4, "room for saved outputs")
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
            self._elsewhere, self.memory.elsewhere = [], Counter()  # nobody would keep these up to date
            self.memory.serve_lines()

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
        tenant, size = self.cgroups.below(place.tenant), self.limit
        for tries_left in reversed(range(3)):
            try:
                if place.tenant not in self._made:
                    self.cgroups.make_parent(size, self._tasks, CPU_WEIGHT)
                    tenant.make_parent(int(size * TENANT_LIMIT), int(self._tasks * TENANT_LIMIT))
                    self._made.add(place.tenant)
                place.cpu_quota, place.cgroups = limits.cpu_quota, tenant.child(limits)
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
            if self.memory.free < 0:
                self._relieve()

    def sweep(self) -> None:
        """Call it in a thread."""
        if self._own and self.cgroups:
            self._own.sweep()
            self._made.clear()
            self.cgroups.remove_unused(keep_self=True)

    async def _watch(self, cgroups: Cgroups) -> None:
        """Reads one total, more often as memory gets short, and each sandbox only if that total has grown."""
        due, surveyed, grown = time.monotonic() + SURVEY_SECONDS, 0, 0
        while True:
            pause = (self.memory.free - grown) / FASTEST_GROWTH
            await asyncio.sleep(min(max(pause, SHORTEST_PAUSE), SURVEY_SECONDS / 2))
            total = cgroups.memory_of_programs()
            surveyed = min(surveyed, total)
            grown = total - surveyed
            if grown > max(self.memory.free // 2, MB) or time.monotonic() > due:
                growing = await self._survey(cgroups)
                self._relieve()
                # A stopped sandbox takes a while to free its memory. Others must not fill the pool meanwhile.
                short = self.memory.free < 0
                for place in self._places:
                    place.brake(short and bool(place.stop) and (place.braked or place in growing))
                surveyed, grown, due = total, 0, time.monotonic() + SURVEY_SECONDS / (20 if short else 1)

    async def _survey(self, cgroups: Cgroups) -> set[Place]:
        """Measures every sandbox, and returns those that have grown."""
        growing = set()
        for count, place in enumerate(list(self._places), 1):
            if place.cgroups and place in self._places:
                before, now = place.memory.amount, place.cgroups.memory_used(place.least)
                place.memory.resize(now)
                if now > before + MB:
                    growing.add(place)
                if now > self.limit * LARGE >= before:
                    _offer_to_kernel(place.cgroups)
            if count % 32 == 0:
                await asyncio.sleep(0)
        if self._workers > 1:
            await self._survey_other_workers(cgroups)
        return growing

    async def _survey_other_workers(self, cgroups: Cgroups) -> None:
        uses = []
        for tenant in cgroups.children():
            for group in tenant.children():
                if f"-{os.getpid()}-" not in group.name:
                    uses.append(_Use(tenant.name, group.memory_used(), None))
                    if len(uses) % 32 == 0:
                        await asyncio.sleep(0)
        self._elsewhere, self.memory.elsewhere = uses, _by_tenant(uses)
        self.memory.serve_lines()

    def _relieve(self) -> None:
        """Stops sandboxes until the rest fit.

        All workers see the same sizes, so they choose the same sandbox, and the one that has it stops it.
        """
        own = (_Use(place.tenant, place.memory.amount, place) for place in self._places if place.stop)
        uses = [*own, *self._elsewhere]
        while (totals := _by_tenant(uses)).total() > self.memory.whole:
            [(tenant, held)] = totals.most_common(1)
            largest = max((use for use in uses if use.tenant == tenant), key=lambda use: use.amount)
            uses.remove(largest)
            if largest.place and (stop := largest.place.stop):
                largest.place.stop = None
                largest.place.brake(False)  # dying takes processor time too
                stop(
                    "The sandbox was stopped: the server is short of memory for commands, and this tenant "
                    f"had the largest share, {in_megabytes(held)} of {in_megabytes(self.memory.whole)}. "
                    f"This sandbox used {in_megabytes(largest.amount)}, /tmp included. Its processes and "
                    "/tmp are gone, and /workspace is kept. Use less memory, or run less at a time."
                )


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
