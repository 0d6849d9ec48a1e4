"""Runs draw on the node's memory for their conversations and for the lists of their files."""

import asyncio
import io
import tarfile

import pytest

from delphi_agent.capacity import budget
from delphi_agent.errors import RateLimited
from delphi_agent.llm.scripted import call
from delphi_agent.protocol.requests import ChatRequest, parse
from delphi_agent.tenancy.identity import Caller
from tests.support.rig import CALLER, read_all

PROMPT = "x" * 150_000  # takes a little over 300 KB of the budget


async def until(check):
    async with asyncio.timeout(30):
        while not check():
            await asyncio.sleep(0.005)


async def upload_many_files(rig, session):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for n in range(600):
            tar.addfile(tarfile.TarInfo(f"f{n}"))
    await rig.http.put(f"/api/sessions/{session}/workspace.tar.gz", content=archive.getvalue())


async def test_a_long_conversation_waits_for_its_tenants_share_and_others_do_not(rig):
    for session in ("first", "second"):
        await rig.send(session, prompt=PROMPT)
    memory = rig.node.capacity.conversations
    memory.size = 700_000
    gate = rig.hold()
    first = await rig.start("first", prompt="more")
    await gate.reached.wait()
    second = await rig.start("second", prompt="more")
    await until(lambda: memory.waiting)

    other = await rig.node.chat.handle(Caller("other", "user"), parse(ChatRequest, {"prompt": PROMPT}))
    assert (await read_all(other))[-1][0] == "run_completed"
    assert (await rig.send("short", prompt="hi"))[-1][0] == "run_completed"
    assert memory.waiting == 1
    gate.open()
    assert [(await read_all(run))[-1][0] for run in (first, second)] == ["run_completed"] * 2
    await until(lambda: memory.used == 0)


async def test_a_large_prompt_is_refused_while_its_tenant_has_no_room(rig, monkeypatch):
    memory = rig.node.capacity.conversations
    monkeypatch.setattr(budget.Budget.take, "__defaults__", (1, 0.01))
    budget.current_tenant.set(CALLER.tenant)
    with await memory.take(memory.size), pytest.raises(RateLimited, match="memory for conversations"):
        await rig.start(prompt=PROMPT)
    assert await rig.get("/api/sessions") == []


async def test_a_conversation_larger_than_the_whole_budget_still_runs(rig):
    rig.node.capacity.conversations.size = 1000
    for _ in range(2):
        rig.node.branches._cached.clear()
        assert (await rig.send(prompt=PROMPT))[-1][0] == "run_completed"


async def test_runs_with_many_files_take_turns_when_memory_is_short(rig):
    for session in ("first", "second"):
        await upload_many_files(rig, session)
    memory = rig.node.capacity.memory
    memory.size = 700_000
    rig.replies.append(call("ls"))
    gate = rig.hold()
    first = await rig.start("first", prompt="go")
    await gate.reached.wait()
    rig.replies.append(call("ls"))
    second = await rig.start("second", prompt="go")
    await until(lambda: memory.waiting)
    gate.open()
    for run in (first, second):
        assert "f1\n" in dict(await read_all(run))["tool_completed"]["result"]
    await until(lambda: memory.used == 0)


async def test_a_run_that_makes_more_files_than_it_may_remember_loses_none(rig):
    rig.node.capacity.memory.size = 100_000
    rig.replies += [call("bash", command="touch f{1..600}"), call("bash", command="rm f1; echo a > f2")]
    events = await rig.send(prompt="go")
    assert [data["files"] for name, data in events if name == "tool_completed"][1] == ["f1", "f2"]
    assert len(await rig.get("/api/sessions/main/files")) == 599
    await until(lambda: rig.node.capacity.memory.used == 0)


async def test_a_download_that_nobody_reads_gives_its_memory_back(rig):
    await upload_many_files(rig, "main")
    memory = rig.node.capacity.memory
    download = await rig.node.workspaces.export(*await rig.node.queries.snapshot_at(CALLER, "main", None))
    assert memory.used > 300_000
    del download
    await until(lambda: memory.used == 0)
