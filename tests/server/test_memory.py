"""Bodies, transfers, pages and events draw on the memory budget, and give it back."""

import asyncio
import gc
import io
import json
import os
import tarfile
import tracemalloc
from contextlib import contextmanager

import pytest

from delphi_agent.capacity.plan import MB
from delphi_agent.llm.scripted import call, say
from delphi_agent.runtime.events import readers
from delphi_agent.server import peers
from delphi_agent.server.streams import Download
from tests.support.coordination import until

OTHER = {"X-Tenant-Id": "other"}


@contextmanager
def traced():
    """Gives a function that tells how many of the bytes allocated in here are still held."""
    tracemalloc.start()
    try:
        yield lambda: gc.collect() * 0 + tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


async def test_unfinished_bodies_wait_in_line_and_small_ones_pass_them(served):
    served.memory.size = 100 * MB
    await served.rig.send(prompt="hi")
    for _ in range(5):
        await served.connect(served.head("POST /api/chat/stream", 6 * MB) + b"{")
    await until(lambda: served.memory.waiting == 3)
    assert served.memory.used == 60 * MB
    for body in ({"command": "abort"}, {"prompt": "x" * 100_000}):
        assert (await served.http.post("/api/chat/stream", json={"sessionId": "main", **body})).is_success
    assert (await served.http.post("/api/runs", json={"prompt": "x" * MB}, headers=OTHER)).is_success


async def test_a_chunked_body_is_counted_as_it_comes(served):
    client = await served.connect(served.head("POST /api/runs", more="Transfer-Encoding: chunked\r\n"))
    held = []
    for size in (1000, 100_000, MB):
        await client.send(b"%x\r\n%s\r\n" % (size, b" " * size))
        await until(lambda size=size: size == 1000 or served.memory.used > size)
        held.append(served.memory.used)
    assert 0 == held[0] < held[1] < MB < held[2]
    await client.send(b'f\r\n{"prompt":"hi"}\r\n0\r\n\r\n')
    assert b"202" in await client.read(b"}")


async def test_uploads_wait_before_the_lock_and_then_are_refused(served, monkeypatch):
    served.memory.size = 16 * MB
    await served.connect(served.head("PUT /api/sessions/first/files/a", 20 * MB))
    await until(lambda: served.memory.used == 10 * MB)
    monkeypatch.setattr(peers, "WAIT_SECONDS", 1)
    waiting = asyncio.create_task(served.http.put("/api/sessions/main/workspace.tar.gz", content=b"x" * MB))
    await until(lambda: served.memory.waiting)
    assert (await served.rig.send(prompt="hi"))[-1][0] == "run_completed"
    assert (await served.http.put("/api/sessions/main/files/small", content=b"x")).is_success
    refused = await waiting
    assert (refused.status_code, refused.json()["error"]) == (429, "share_used")
    assert refused.headers["retry-after"]


async def test_only_so_many_bodies_may_wait(served):
    served.memory.size, served.peers.waiting_bodies.size = 16 * MB, 4
    clients = [
        await served.connect(served.head(f"PUT /api/sessions/s{n}/files/a", 20 * MB)) for n in range(5)
    ]
    assert b"429" in await clients[-1].read(b"}")
    assert served.memory.waiting == 3


@pytest.mark.parametrize("line", ["POST /api/chat/stream", "PUT /api/sessions/main/files/a"])
@pytest.mark.parametrize(("each_second", "cut_off"), [(0, True), (100, True), (5000, False)])
async def test_a_body_has_an_idle_limit_and_a_least_rate(served, line, each_second, cut_off):
    client = await served.connect(served.head(line, MB))
    await until(lambda: any(peer._reading for peer in served.peers._watched))
    for _ in range(40):
        await client.send(b" " * each_second)
        await asyncio.sleep(0.003)
        served.peers.tick()
    if cut_off:
        assert b"4096 bytes a second" in await client.read(b"}")
    assert bool(served.memory.used) != cut_off


@pytest.mark.parametrize("embedded", [False, True])
async def test_a_stalled_reader_is_cut_off_in_any_server_but_not_in_the_program_itself(served, embedded):
    await served.rig.send(prompt="hi")
    headers = [(b"host", b"localhost"), (b"x-tenant-id", b"acme"), (b"x-user-id", b"user-1")]
    scope = {"type": "http", "method": "GET", "path": "/api/chat/events", "headers": headers}
    scope |= {"query_string": b"sessionId=main"} | ({} if embedded else {"server": ("host", 80)})
    stalled = asyncio.Event()

    async def send(message):
        if message.get("body"):
            stalled.set()
            await asyncio.Future()

    serving = asyncio.create_task(served.rig.app(scope, asyncio.Future, send))
    await stalled.wait()
    await served.run_out_of_patience(lambda: True)
    await asyncio.wait([serving], timeout=0.1 if embedded else 10)
    assert serving.done() == (served.rig.node.readers.all() == []) == (not embedded)
    serving.cancel()


async def test_a_downloads_generator_is_closed_when_its_client_leaves(served):
    closed, sent = [], asyncio.Event()

    async def chunks():
        try:
            yield b"x"
        finally:
            closed.append(True)

    async def send(message):
        if message.get("body"):
            sent.set()
            await asyncio.Future()

    async def receive():
        await sent.wait()
        return {"type": "http.disconnect"}

    response = Download(chunks(), {})
    await served.peers.serve(response, {"method": "GET"}, receive, send)
    assert closed


async def test_large_pages_wait_for_memory_and_small_ones_do_not(served):
    served.memory.size = 4 * MB
    await served.rig.send(prompt="x" * MB)
    await served.rig.send("small", prompt="hi")
    stalled = await served.connect(served.head("GET /api/sessions/main/entries"))
    await until(lambda: served.memory.used > 2 * MB)
    waiting = asyncio.create_task(served.http.get("/api/sessions/main/entries"))
    await until(lambda: served.memory.waiting)
    assert len((await served.http.get("/api/sessions/small/entries")).json()) == 2
    stalled.socket.close()
    assert (await waiting).json()[0]["text"] == "x" * MB


async def test_stalled_readers_share_one_copy_of_a_large_event_and_get_it_whole(served):
    await served.rig.send(prompt="x" * 2 * MB)
    with traced() as held:
        clients = [
            await served.connect(served.head("GET /api/chat/events?sessionId=main")) for _ in range(20)
        ]
        await until(lambda: sum(each.flow.write_paused for each in served.sockets.open) == 20)
        assert held() < 20 * 300_000
    assert 2 * MB < served.memory.used < 3 * MB
    assert b"run_completed" in await clients[0].read(b"run_completed")
    [run] = await served.rig.get("/api/sessions/main/runs")
    lines = (await served.http.get("/api/chat/events", params={"runId": run["id"]})).text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert [e["data"]["text"] for e in events if e["name"] == "message_end"] == ["x" * 2 * MB, "ok"]


async def test_what_is_pushed_to_a_stalled_reader_is_bounded_in_bytes(served):
    served.rig.replies.append(say("x" * 500_000))
    stalled = await served.rig.start(prompt="go")
    await served.rig.get(f"/api/runs/{stalled.run_id}", wait=60)
    assert sum(len(event.data) for event in await stalled.read()) <= readers.MOST_WAITING_BYTES
    stalled.close()


async def test_a_crowd_of_readers_is_woken_in_groups_and_misses_nothing(served):
    rig, woken = served.rig, []
    gate = rig.hold()
    run = await rig.start(prompt="go")
    await gate.reached.wait()
    session = await rig.node.store.session("acme", "main")
    cursor, most = await rig.node.readers.end_of(session.key), 0

    async def follow():
        follower = readers.Follower(
            rig.node.readers, session, "u", run.run_id, cursor, midway=True, live=True
        )
        names = []
        while not follower.done:
            names += [event.name for event in await follower.read()]
            woken.append(follower)
        return names

    crowd = asyncio.gather(*(follow() for _ in range(300)))
    await asyncio.sleep(0)
    gate.open()
    while not crowd.done():
        await asyncio.sleep(0)
        most = max(most, len(woken))
        woken.clear()
    assert most <= readers.CROWD + readers.GROUP
    assert {tuple(names) for names in crowd.result()} == {("message_delta", "message_end", "run_completed")}
    run.close()


@pytest.mark.parametrize("path", ["/api/chat/stream", "/api/ag-ui"])
async def test_a_body_is_freed_while_its_stream_goes_on(served, path):
    await served.rig.send(prompt="hi")
    gate = served.rig.hold()
    if "ag-ui" in path:
        history = [{"id": f"m{n}", "role": "assistant", "content": "word " * 8000} for n in range(100)]
        messages = [*history, {"id": "new", "role": "user", "content": "go"}]
        body = json.dumps({"threadId": "main", "runId": "r", "messages": messages}).encode()
        await served.http.post(path, json={})  # imports the protocol's types
    else:
        body = json.dumps({"sessionId": "main", "prompt": "go"}).encode() + b" " * 4 * MB
    with traced() as held:
        client = await served.connect(served.head(f"POST {path}", len(body)))
        await client.send(body)
        await client.read(b"data: ")
        await gate.reached.wait()
        assert held() < 1.5 * MB
    assert served.memory.used < MB / 2
    gate.open()


async def test_a_connection_that_took_a_large_body_is_not_used_again(served):
    small = await served.http.put("/api/sessions/main/files/a", content=b"x")
    large = await served.http.put("/api/sessions/main/files/a", content=os.urandom(2 * MB))
    assert (small.headers.get("connection"), large.headers.get("connection")) == (None, "close")


async def test_events_that_fit_no_budget_cut_their_readers_off(served):
    for name in "abc":
        await served.rig.send(name, prompt="x" * MB)
    overdraft = served.peers.loans.overdraft
    served.memory.size, overdraft.size = 3 * MB // 2, 3 * MB // 2
    clients = []
    for name in "abc":
        clients.append(await served.connect(served.head(f"GET /api/chat/events?sessionId={name}")))
        await clients[-1].read(b"200 OK")
    assert b"run_completed" not in await clients[2].read()
    assert (served.memory.used // MB, overdraft.used // MB) == (1, 1)
    for _ in range(6):
        served.peers.tick()
        await asyncio.sleep(0.01)
    assert (served.memory.used // MB, overdraft.used) == (1, 0)  # the overdraft is only for quick readers


async def test_a_large_record_waits_for_memory(served):
    served.rig.replies.append("x" * MB)
    run = (await served.http.post("/api/runs", json={"prompt": "go"})).json()
    await served.rig.get(f"/api/runs/{run['id']}", wait=30)
    served.memory.size = 3 * MB // 2
    for _ in range(3):
        await served.connect(served.head(f"GET /api/runs/{run['id']}"))
    await until(lambda: served.memory.waiting == 2)
    for client in served.clients:
        client.socket.close()


async def test_ag_ui_sends_a_large_state_back_whole_once_there_is_memory(served):
    await served.rig.send(prompt="hi")
    gate = served.rig.hold(call("task_planning", task="t", steps=[{"title": "s", "status": "pending"}]))
    state = {"text": "word " * 200_000, "plan": "old"}
    messages = [{"id": "m", "role": "user", "content": "go"}]
    body = {"threadId": "main", "runId": "r", "messages": messages, "state": state}
    answer = asyncio.create_task(served.http.post("/api/ag-ui", json=body))
    await gate.reached.wait()
    size, served.memory.size = served.memory.size, 1000
    with served.memory.share() as others:
        others.resize(1000)
        gate.open()
        await until(lambda: served.memory.waiting)
        served.memory.size = size
    events = [json.loads(line[6:]) for line in (await answer).text.splitlines() if line.startswith("data: ")]
    [snapshot] = [event["snapshot"] for event in events if event["type"] == "STATE_SNAPSHOT"]
    assert (snapshot["text"], snapshot["plan"]["task"]) == (state["text"], "t")


async def test_a_flood_of_uploads_and_exports_all_get_their_turn(served):
    """Each also needs memory for its session's list of files, while others wait in line."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for number in range(300):
            tar.addfile(tarfile.TarInfo(f"f{number}"))
    served.memory.size = 32 * MB

    async def use(session):
        url = f"/api/sessions/{session}/workspace.tar.gz"
        answers = [await served.http.put(url, content=archive.getvalue()) for _ in range(2)]
        return [answer.status_code for answer in (*answers, await served.http.get(url))]

    assert await asyncio.gather(*(use(f"s{n}") for n in range(8))) == [[200] * 3] * 8
