"""What polling the store costs, and what it does with a session that keeps failing."""

import asyncio
from collections import Counter

import pytest

from delphi_agent.llm.scripted import call
from delphi_agent.runtime.scheduling import backoff, sweep
from delphi_agent.runtime.sessions.repository import new_session
from delphi_agent.runtime.sessions.update import Update
from tests.support.rig import CALLER, open_rig, read_all


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    """Its sweep runs only when the test says."""
    monkeypatch.setattr(sweep, "SWEEP_SECONDS", 3600)
    async with open_rig(tmp_path, pi={"quota": {"defaults": {"max-concurrent-sessions": 1}}}) as opened:
        yield opened


async def sweep_once(rig):
    before = set(rig.node.background.jobs)
    await rig.node.sweep.once()
    await asyncio.gather(*(rig.node.background.jobs - before))


def count_calls(monkeypatch, owner, *methods):
    counts = Counter()

    def counted(method, real):
        async def call(*args):
            counts[method] += 1
            return await real(*args)

        return call

    for method in methods:
        monkeypatch.setattr(owner, method, counted(method, getattr(owner, method)))
    return counts


async def leave_half_made(rig, *ids):
    for id in ids:
        session = new_session(CALLER, id)
        session.state = "creating"
        assert await rig.node.sessions.try_commit(Update(session))


async def left(rig, ids):
    return [id for id in ids if await rig.node.store.session("acme", id)]


async def fill_the_line(rig, ids):
    """Each session gets a run that has been answered, while another run has the only slot."""
    asked = {}
    for id in ids:
        rig.replies.append(call("locate"))
        events = dict(await rig.send(id, prompt="where?", tools=[{"name": "locate"}]))
        asked[id] = events["input_required"]["requests"][0]["toolCallId"]
    gate = rig.hold()
    await rig.start("blocker", prompt="go")
    await gate.reached.wait()
    streams = []
    for id in ids:
        answer = {"toolCallId": asked[id], "result": id}
        streams.append(await rig.start(id, command="respond", commandArgs={"responses": [answer]}))
        await rig.node.scheduler.advance(f"acme:{id}")
        await asyncio.sleep(0.002)  # places in the line are in milliseconds
    return gate, streams


def resumed_in_order(rig, ids):
    return [request.messages[-1].text for request in rig.model.requests[-len(ids) :]]


async def test_runs_in_line_cost_no_reads_and_start_without_the_sweep(rig, monkeypatch):
    ids = [f"s{n}" for n in range(20, 0, -1)]
    gate, streams = await fill_the_line(rig, ids)
    await rig.node.scheduler.advance("acme:s1")
    reads = count_calls(monkeypatch, rig.node.sessions, "load")
    await sweep_once(rig)
    assert reads == {}
    gate.open()
    assert {(await read_all(stream))[-1][0] for stream in streams} == {"run_completed"}
    assert resumed_in_order(rig, ids) == ids


async def test_a_lost_line_is_rebuilt_in_its_order(rig):
    ids = ["c", "a", "b"]
    gate, streams = await fill_the_line(rig, ids)
    for id in ids:
        await rig.node.coordinator.leave_line("acme", f"acme:{id}")
    await sweep_once(rig)
    gate.open()
    for stream in streams:
        await read_all(stream)
    assert resumed_in_order(rig, ids) == ids


async def test_a_round_reads_one_page_and_the_next_goes_on_from_there(rig, monkeypatch):
    monkeypatch.setattr(sweep, "PAGE", 3)
    ids = list("abcdefg")
    await leave_half_made(rig, *ids)
    for expected in ("defg", "g", ""):
        await sweep_once(rig)
        assert await left(rig, ids) == list(expected)


async def test_a_session_that_keeps_failing_is_tried_ever_more_rarely(rig, monkeypatch):
    clock, attempts, purge = [0.0], [], rig.node.store.purge
    monkeypatch.setattr(backoff, "monotonic", lambda: clock[0])

    async def failing(session):
        if session.id == "broken" and clock[0] < 100:
            attempts.append(clock[0])
            raise RuntimeError("a fault of the adapter")
        await purge(session)

    monkeypatch.setattr(rig.node.store, "purge", failing)
    await leave_half_made(rig, "broken", "sound")
    for half_seconds in range(200):
        clock[0] = half_seconds / 2
        await sweep_once(rig)
    assert attempts == [0, 0.5, 1.5, 3.5, 7, 13.5, 26.5, 52.5, 82.5]
    assert await left(rig, ["broken", "sound"]) == ["broken"]
    clock[0] += backoff.LONGEST_PAUSE_SECONDS
    await sweep_once(rig)
    assert await left(rig, ["broken"]) == []
