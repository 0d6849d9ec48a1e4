"""Bulk work gets what other work leaves of a core, in equal parts for each tenant. The clocks are made up."""

from types import SimpleNamespace

import pytest

from delphi_agent.capacity import pacing
from delphi_agent.capacity.pacing import BURST_SECONDS, LEAST_PART, SLICE_SECONDS, Pacer, paced


class Clock:
    now = worked = rested = 0.0
    load = 0.0  # of the event loop's other work

    def work(self, seconds):
        self.now += seconds
        self.worked += seconds

    async def sleep(self, seconds):
        self.now += seconds
        self.rested += seconds
        self.worked += self.load * seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    clocks = SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.worked)
    monkeypatch.setattr(pacing, "time", clocks)
    monkeypatch.setattr(pacing, "asyncio", SimpleNamespace(sleep=clock.sleep))
    monkeypatch.setattr(pacing, "pacer", Pacer())
    return clock


@pytest.mark.parametrize("part", [1, LEAST_PART])
def test_busy_tenants_get_equal_parts_whatever_their_threads(clock, part):
    pacing.pacer.part = part
    ready_at = {("many", n): 0.0 for n in range(16)} | {("one", 0): 0.0}
    worked = {"many": 0.0, "one": 0.0}
    while clock.now < 10:  # as on a machine with a core for every thread
        thread = min(ready_at, key=ready_at.get)
        clock.now = ready_at[thread]
        worked[thread[0]] += SLICE_SECONDS
        ready_at[thread] = clock.now + pacing.pacer.charge(thread[0], SLICE_SECONDS) + SLICE_SECONDS
    assert worked["many"] == pytest.approx(worked["one"], rel=0.25)
    assert sum(worked.values()) == pytest.approx(10 * part, rel=0.2)


@pytest.mark.parametrize(
    ("tenants", "load", "part"), [(2, 0, 1), (2, 0.1, 0.6), (2, 0.9, LEAST_PART), (1, 0.9, 1)]
)
async def test_bulk_work_gets_what_other_work_leaves(clock, tenants, load, part):
    clock.load = load
    await pacing.pacer.watch(lambda: tenants)
    began = clock.now
    async for _ in paced(range(10_000)):
        clock.work(0.001)
    assert 10 / (clock.now - began) == pytest.approx(part, rel=0.05)


async def test_a_short_job_never_waits_beside_a_tenant_in_debt(clock):
    pacing.pacer.part = LEAST_PART
    pacing.pacer.charge("greedy", 5)
    async for _ in paced(range(10)):
        clock.work(BURST_SECONDS / 30)
    assert clock.rested == 0
