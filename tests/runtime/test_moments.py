"""Steers, aborts and prompts that arrive at an awkward moment."""

import asyncio

import pytest

from delphi_agent.agent.context import STOP_NOTE
from delphi_agent.llm.scripted import call, say
from delphi_agent.runtime.run.meter import Meter
from tests.support.rig import Gate, open_rig, read_all


def hold_commit(rig, monkeypatch, matches):
    """The first commit that matches waits at the gate, before it is stored."""
    gate, commit = Gate(), rig.node.store.commit

    async def held(write):
        if write.session and not gate.reached.is_set() and matches(write):
            await gate.then()
        return await commit(write)

    monkeypatch.setattr(rig.node.store, "commit", held)
    return gate


def is_ending(write):
    return bool(write.session.outbox)


async def test_a_steer_joins_before_the_next_model_call(rig):
    gate = rig.hold(say("first") + call("ls"))
    run = await rig.start(prompt="go")
    await gate.reached.wait()
    await rig.send(prompt="one", queueMode="STEER")
    await rig.send(prompt="two", command="steer")
    gate.open()
    await read_all(run)
    assert [m.role for m in rig.model.requests[1].messages] == ["user", "assistant", "tool", "user", "user"]
    assert (await rig.texts())[3:] == ["one", "two", "ok"]


async def test_a_steer_that_beats_the_ending_is_answered_by_that_run(rig, monkeypatch):
    gate = hold_commit(rig, monkeypatch, is_ending)
    rig.replies += ["first", "second"]
    run = await rig.start(prompt="go")
    await gate.reached.wait()
    assert (await rig.send(prompt="wait", queueMode="STEER"))[0][1]["decision"] == "STEERED"
    gate.open()
    assert (await read_all(run))[-1][1]["finalText"] == "second"
    assert await rig.texts() == ["go", "first", "wait", "second"]


async def test_a_steer_that_the_ending_beats_becomes_a_run(rig, monkeypatch):
    model, gate = rig.hold(), hold_commit(rig, monkeypatch, lambda write: write.session.steers)
    run = await rig.start(prompt="go")
    steer = asyncio.create_task(rig.send(prompt="wait", queueMode="STEER"))
    await gate.reached.wait()
    model.open()
    await read_all(run)
    gate.open()
    assert (await steer)[-1][0] == "run_completed"
    assert await rig.texts() == ["go", "held", "wait", "ok"]


async def test_an_abort_that_beats_the_ending_counts(rig, monkeypatch):
    gate = hold_commit(rig, monkeypatch, is_ending)
    run = await rig.start(prompt="go")
    await gate.reached.wait()
    assert (await rig.command("abort"))["applied"] is True
    gate.open()
    assert (await read_all(run))[-1][1]["status"] == "ABORTED"


async def test_a_follow_up_that_beats_the_ending_runs(rig, monkeypatch):
    gate = hold_commit(rig, monkeypatch, is_ending)
    await rig.start(prompt="go")
    await gate.reached.wait()
    later = await rig.start(prompt="later", queueMode="FOLLOWUP")
    gate.open()
    assert (await read_all(later))[-1][0] == "run_completed"
    assert await rig.texts() == ["go", "ok", "later", "ok"]


@pytest.mark.parametrize("commit", range(1, 12))
async def test_an_abort_before_any_commit_of_a_run_leaves_nothing_open(rig, monkeypatch, commit):
    commits = iter(range(100))
    gate = hold_commit(rig, monkeypatch, lambda write: next(commits) == commit)
    child = call("subagent_spawn", role="CODER", task="write", mode="sync")
    rig.replies += [child + call("ls"), call("write", path="a", content="1"), "written", "done"]
    run = await rig.start(prompt="go")
    await gate.reached.wait()
    assert (await rig.command("abort"))["applied"] is True
    gate.open()
    events = await read_all(run)
    names = [name for name, _ in events]
    assert events[-1][1]["status"] == "ABORTED"
    assert names.count("tool_started") == names.count("tool_completed")
    assert names.count("subagent_started") == names.count("subagent_completed") + names.count(
        "subagent_failed"
    )
    assert rig.node.subagent_slots.held == {}
    rig.replies.clear()
    assert (await rig.send(prompt="again"))[-1][1]["finalText"] == "ok"


async def test_nothing_is_said_before_it_is_stored(rig, monkeypatch):
    gate = hold_commit(rig, monkeypatch, lambda write: any(entry.files for entry in write.entries))
    rig.replies.append(call("write", path="a", content="1"))
    run = await rig.start(prompt="go")
    await gate.reached.wait()
    names = []
    while "tool_started" not in names:
        names += [event.name for event in await run.read()]
    assert "tool_completed" not in names
    assert await rig.get("/api/sessions/main/files") == []
    gate.open()
    assert (await read_all(run))[0][0] == "tool_completed"


async def test_what_arrives_during_a_compaction_is_delivered_afterwards(rig):
    await rig.send(prompt="go")
    gate = rig.hold("SUMMARY", summary=True)
    compaction = await rig.start(command="compact", commandArgs={"keep": 0})
    await gate.reached.wait()
    await rig.send(prompt="steer", command="steer")
    later, refused = await asyncio.gather(
        rig.start(prompt="later", queueMode="FOLLOWUP"), rig.send(prompt="no")
    )
    assert refused[0][1]["reason"] == "SESSION_BUSY"
    gate.open()
    assert (await read_all(compaction))[0][1]["applied"] is True
    assert (await read_all(later))[-1][0] == "run_completed"
    texts = await rig.texts()
    assert (texts[:3], sorted(texts[3:5]), texts[5:]) == (["go", "ok", "SUMMARY"], ["later", "steer"], ["ok"])


async def test_a_failed_compaction_says_so_and_frees_the_session(rig):
    await rig.send(prompt="go")
    rig.summaries.append(" ")
    ack = await rig.command("compact", keep=0)
    assert (ack["applied"], ack["error"]) == (False, "compaction_failed")
    await rig.send(prompt="more")
    assert await rig.texts() == ["go", "ok", "more", "ok"]


async def test_the_next_run_can_start_as_soon_as_one_has_ended(rig):
    for n in range(50):
        assert (await rig.send(prompt=str(n)))[-1][0] == "run_completed"
    assert {run["status"] for run in await rig.get("/api/sessions/main/runs")} == {"COMPLETED"}


@pytest.mark.parametrize("moment", ["prepare", "quota check"])
async def test_a_stop_before_the_model_is_called_still_parts_the_two_prompts(rig, monkeypatch, moment):
    gate = Gate()
    await rig.send(prompt="earlier")
    owner, method = (rig.node.branches, "take") if moment == "prepare" else (Meter, "check_limits")
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, lambda *args: gate.then())
        run = await rig.start(prompt="delete it all")
        await gate.reached.wait()
        await rig.command("abort")
        assert (await read_all(run))[-1][1]["status"] == "ABORTED"
    await rig.send(prompt="hello")
    assert [message.text for message in rig.model.requests[-1].messages[2:]] == [
        "delete it all",
        STOP_NOTE,
        "hello",
    ]


async def test_a_compaction_has_the_time_limit_of_a_run(tmp_path):
    async with open_rig(tmp_path, run_max_ttl_ms=500) as rig:
        await rig.send(prompt="go")
        rig.hold(summary=True)
        ack = await rig.command("compact", keep=0)
        assert (ack["applied"], ack["message"]) == (False, "The summary was not done within 500 ms.")
        assert (await rig.http.delete("/api/sessions/main")).status_code == 204
