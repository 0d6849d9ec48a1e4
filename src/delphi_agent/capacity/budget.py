"""One resource of a node, shared among its tenants.

One rule shares every resource: a tenant may hold up to three times what it leaves free. So a tenant that is
alone can use three quarters, each further busy tenant lowers the ceiling for all, and there is always
something left for a tenant that holds little. Switches share their packet buffers this way, as a "dynamic
threshold".
"""

import asyncio
import time
from collections import deque
from contextvars import ContextVar
from typing import ClassVar, NamedTuple, Self
from weakref import WeakSet

from delphi_agent.errors import DelphiError, RateLimited, Unavailable

HELD_PER_FREE = 3
WAIT_SECONDS = 10.0
RETRY_AFTER_SECONDS = 2

# Whose work this is. A request sets it once it knows its caller, and a run when it starts. Tasks inherit it.
current_tenant: ContextVar[str] = ContextVar("current_tenant", default="")


def room_to_grow(free: int, held: int) -> int:
    """How much more a tenant may take before it holds HELD_PER_FREE times what is left. May be negative."""
    return (HELD_PER_FREE * free - held) // (HELD_PER_FREE + 1)


class Share:
    """What one request, run or sandbox holds of a budget. Leaving `with` gives it back."""

    def __init__(self, budget: "Budget", tenant: str) -> None:
        self.budget, self.tenant, self.amount = budget, tenant, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.resize(0)

    @property
    def room(self) -> int:
        """By how much it may grow now. Negative if its tenant holds too much."""
        return self.budget.room(self.tenant)

    def resize(self, amount: int) -> None:
        """Records what is in use, whether it fits or not."""
        change, self.amount = amount - self.amount, amount
        self.budget.book(self.tenant, change)

    def try_resize(self, amount: int) -> bool:
        fits = amount <= self.amount or amount - self.amount <= self.room
        if fits:
            self.resize(amount)
        return fits

    async def wait_for(self, amount: int, timeout: float | None = WAIT_SECONDS) -> None:
        """Gives back what it has, and waits for its tenant's turn to take `amount`. See `Budget.take`."""
        if self.amount:
            self.release()
        await self.budget.fill(self, amount, timeout)

    def release(self) -> None:
        self.resize(0)


class _Waiter(NamedTuple):
    share: Share
    amount: int
    served: asyncio.Future[None]


class Budget:
    """Lends out parts of `size`. Use it only on the event loop."""

    everywhere: ClassVar["WeakSet[Budget]"] = WeakSet()  # for the metrics

    def __init__(self, name: str, size: int, what: str, most_each: int | None = None) -> None:
        """`what` names the resource in refusals. `most_each` is a fixed ceiling for one tenant."""
        self.name, self.size, self.what = name, size, what
        self.used = 0
        self.held: dict[str, int] = {}  # by tenant
        self.refusals = 0
        self.seconds_waited = 0.0
        self._most_each = most_each
        self._lines: dict[str, deque[_Waiter]] = {}  # by tenant, the one served longest ago first
        self.everywhere.add(self)

    @property
    def free(self) -> int:
        return self.size - self.used

    @property
    def largest_share(self) -> int:
        """The most that a tenant may hold when no other tenant holds anything."""
        return max(1, room_to_grow(self.size, held=0))

    @property
    def waiting(self) -> int:
        return sum(not waiter.served.done() for line in self._lines.values() for waiter in line)

    def room(self, tenant: str) -> int:
        """How much more the tenant may take now. Negative if it holds too much."""
        held = self.held.get(tenant, 0)
        if not held:
            return self.free  # its first share may be the last that there is
        room = room_to_grow(self.free, held)
        return room if self._most_each is None else min(room, self._most_each - held)

    def share(self) -> Share:
        """An empty share of the current tenant, for a use that is measured as it goes."""
        return Share(self, current_tenant.get())

    async def take(self, amount: int = 1, timeout: float | None = WAIT_SECONDS) -> Share:
        """Waits for the current tenant's turn. Past the timeout it raises the error of `refusal`.

        Work that has been accepted and must not fail, such as storing a run's files, passes no timeout.
        """
        share = self.share()
        await self.fill(share, amount, timeout)
        return share

    async def fill(self, share: Share, amount: int, timeout: float | None) -> None:
        amount = min(amount, self.largest_share)  # a larger amount would wait for ever
        if share.tenant in self._lines or not share.try_resize(amount):
            await self._wait(share, amount, timeout)

    def refusal(self, tenant: str) -> DelphiError:
        """429 if the tenant is at its own share, and 503 if others have used the resource up."""
        self.refusals += 1
        error: DelphiError
        if self.held.get(tenant, 0) * len(self.held) >= self.used > 0:
            message = f"This tenant has its full share of the server's {self.what}. Send less at a time."
            error = RateLimited(message, "share_used")
        else:
            error = Unavailable(f"The server is short of {self.what}. Try again shortly.", "overloaded")
        error.retry_after = RETRY_AFTER_SECONDS
        return error

    def book(self, tenant: str, change: int) -> None:
        self.used += change
        if held := self.held.get(tenant, 0) + change:
            self.held[tenant] = held
        else:
            self.held.pop(tenant, None)
        if change < 0 and self._lines:
            self.serve_lines()

    def serve_lines(self) -> None:
        """Gives what is free to those who wait: first to the tenant that holds least, and then by turns."""
        while ready := [tenant for tenant in list(self._lines) if self._next_fits(tenant)]:
            tenant = min(ready, key=lambda name: self.held.get(name, 0))
            line = self._lines[tenant] = self._lines.pop(tenant)  # this moves it to the back
            share, amount, served = line.popleft()
            share.resize(amount)
            served.set_result(None)

    def _next_fits(self, tenant: str) -> bool:
        """Also drops the waiters that have left, and a line that is empty."""
        line = self._lines[tenant]
        while line and line[0].served.done():
            line.popleft()
        if not line:
            del self._lines[tenant]
        return bool(line) and line[0].amount <= self.room(tenant)

    async def _wait(self, share: Share, amount: int, timeout: float | None) -> None:
        served, began = asyncio.get_running_loop().create_future(), time.monotonic()
        self._lines.setdefault(share.tenant, deque()).append(_Waiter(share, amount, served))
        try:
            async with asyncio.timeout(timeout):
                await served
        except BaseException as error:
            share.release()  # it may have been served just as it left
            self.serve_lines()  # a smaller wish behind it may fit
            if isinstance(error, TimeoutError):
                raise self.refusal(share.tenant) from None
            raise
        finally:
            self.seconds_waited += time.monotonic() - began
