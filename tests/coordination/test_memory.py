"""The process stays flat, however many runs it has seen."""

import asyncio
import tracemalloc

import orjson
import pytest

from delphi_agent.coordination import memory, memory_logs
from delphi_agent.coordination.memory import MemoryCoordinator
from tests.support.coordination import Recorder, drafts, leased, until, values

TOTAL = 1 << 20


@pytest.fixture
async def node(monkeypatch):
    monkeypatch.setattr(memory_logs, "TOTAL_BYTES", TOTAL)
    monkeypatch.setattr(memory, "ENDINGS_KEPT", 100)
    monkeypatch.setattr(memory, "SWEEP_SECONDS", 0.01)
    node, listener = MemoryCoordinator("node-1"), Recorder()
    listener.on_events = lambda *_: None
    await node.open(listener, "store-1")
    yield node
    await node.close()


@pytest.mark.parametrize("events", [1, 20])
async def test_real_memory_keeps_to_the_total(node, events):
    tracemalloc.start()
    try:
        for n in range(3000):
            lease = await leased(node, f"session-{n:024}", f"run-{n:028}", pool=f"tenant-{n}")
            await node.join_line(lease.pool, {"waits": n})
            await node.leave_line(lease.pool, "waits")
            envelope = b"%250d" % n
            last = [("delta", envelope, orjson.dumps({"delta": "x" * 28})) for _ in range(events)]
            await node.finish(lease.name, lease.log, lease.holder, last)
        used = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert TOTAL * 0.7 < used < TOTAL * 1.2


async def test_the_least_recently_written_log_goes_first_and_a_run_keeps_its_own(node):
    running = await leased(node, "running")
    await node.append([(running, drafts(*range(4), size=TOTAL // 20))])
    for n, log in enumerate(["a", "b", "a", "c", "d"]):
        await node.finish(log, log, f"ended-{n}", drafts(n, size=TOTAL // 5))
    assert [values(await node.tail(log, 1)) for log in "abcd"] == [["2"], [], ["3"], ["4"]]
    assert await node.append([(running, drafts(4))]) == [True]
    assert values(await node.read("running", 0, 10)) == ["3", "4"]


async def test_what_is_left_behind_is_swept(node, monkeypatch):
    monkeypatch.setattr(memory, "RATE_WINDOW_MS", 20)
    monkeypatch.setattr(memory_logs, "LOG_AGE_MS", 20)
    await node.append([(await leased(node, ttl_ms=100, pool="acme"), drafts(1))])
    await node.throttle("acme", 5)
    await until(lambda: not (node._grants or node._pools or node._leased_logs or node._requests))
    assert await node.tail("s", 1) == []


async def test_the_rate_window_slides(node, monkeypatch):
    now = 0
    monkeypatch.setattr(memory, "monotonic", lambda: now)
    waits = []
    for now in 0, 40, 50, 60, 61:  # noqa: B007
        waits.append(await node.throttle("acme", 2))
        await asyncio.sleep(0)
    assert waits == [0, 0, 10, 0, 39]
