"""One tenant's file work leaves threads and processor time for another's."""

import asyncio
import threading
import time

import pytest

from delphi_agent.capacity import file_work
from delphi_agent.capacity.budget import Budget, current_tenant
from delphi_agent.capacity.file_work import checkpoint, in_thread, limit_long_jobs


def start(tenant, work):
    async def run():
        current_tenant.set(tenant)
        return await in_thread(work)

    return asyncio.create_task(run())


async def until(check):
    async with asyncio.timeout(30):
        while not check():
            await asyncio.sleep(0.005)


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


async def test_a_tenant_with_many_stuck_jobs_leaves_threads_for_others(gate):
    stuck = [start("greedy", gate.wait) for _ in range(200)]
    assert await start("quiet", lambda: "done") == "done"
    assert not any(task.done() for task in stuck)
    gate.set()
    await asyncio.gather(*stuck)


async def test_long_jobs_wait_for_a_place_and_others_keep_theirs(gate):
    limit_long_jobs(places := Budget("test", 2, "places"))

    def busy():
        began = time.thread_time()
        while time.thread_time() < began + 2 * file_work.LONG_SECONDS:
            checkpoint()
        gate.wait()

    greedy = [start("greedy", busy) for _ in range(3)]
    await until(lambda: places.waiting == 2)
    assert places.held == {"greedy": 1}
    assert await start("greedy", lambda: "short") == "short"
    assert await start("quiet", lambda: checkpoint(long=True) or "long") == "long"
    gate.set()
    await asyncio.gather(*greedy)
    assert places.used == 0


async def test_a_job_that_waits_for_a_place_can_be_cancelled():
    limit_long_jobs(places := Budget("test", 1, "places"))
    went_on = []
    with await places.take():
        job = start("a", lambda: (checkpoint(long=True), went_on.append(True)))
        await until(lambda: places.waiting)
        job.cancel()
        await asyncio.wait([job])
    assert (job.cancelled(), went_on, places.used) == (True, [], 0)
