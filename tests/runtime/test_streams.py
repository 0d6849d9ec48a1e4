"""Heartbeats, and readers that fall behind."""

import asyncio

from delphi_agent.llm.scripted import call, say
from delphi_agent.runtime.events import readers
from tests.support.rig import read_all


async def test_a_silent_stream_gets_a_comment_every_15_seconds(rig):
    gate, sent = rig.hold(), asyncio.Queue()
    run = await rig.start(prompt="go")
    run.close()
    await gate.reached.wait()
    headers = [(b"host", b"localhost"), (b"x-tenant-id", b"acme"), (b"x-user-id", b"user-1")]
    scope = {"type": "http", "method": "GET", "path": "/api/chat/events", "headers": headers}
    scope["query_string"] = f"runId={run.run_id}".encode()
    serving = asyncio.create_task(rig.app(scope, asyncio.Future, sent.put))
    while b'"assistant"' not in (await sent.get()).get("body", b""):
        pass
    [follower] = rig.node.readers.all()
    for _ in range(2):
        for _ in range(15):
            follower.tick()  # as the node does each second
        assert (await asyncio.wait_for(sent.get(), 10))["body"] == b": keep-alive\n\n"
    gate.open()
    await serving
    assert rig.node.readers.all() == []


async def test_a_reader_that_stops_gets_no_growing_queue_and_misses_nothing(rig):
    rig.replies += [call("ls")] * 100
    stalled = await rig.start(prompt="go")
    assert (await rig.get(f"/api/runs/{stalled.run_id}", wait=60))["status"] == "COMPLETED"
    waiting = await stalled.read()
    assert len(waiting) < 2 * readers.MOST_WAITING
    names = [event.name for event in waiting] + [name for name, _ in await read_all(stalled)]
    assert (names.count("tool_completed"), names.count("resync"), names[-1]) == (100, 0, "run_completed")


async def test_a_reader_that_the_log_has_left_behind_is_told_to_resync(rig):
    first = await rig.start(prompt="early")
    await read_all(first)
    rig.replies += [call("ls")] * 40 + [say("x" * 150_000) + call("ls")] * 30
    stalled = await rig.start(prompt="go")
    await rig.get(f"/api/runs/{stalled.run_id}", wait=60)
    names = [name for name, _ in await read_all(stalled)]
    assert (names[0], names.count("resync"), names[-1]) == ("run_started", 1, "run_completed")

    replay = await rig.http.get("/api/chat/events", params={"runId": first.run_id})
    assert [line for line in replay.text.splitlines() if line.startswith("event:")] == [
        "event: resync",
        "event: run_completed",
    ]
