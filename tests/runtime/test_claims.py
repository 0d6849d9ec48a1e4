"""The commit that starts a run."""

import asyncio

import pytest

from delphi_agent.errors import Unavailable
from delphi_agent.runtime.commands import prompt
from tests.support.rig import CALLER, read_all


async def test_a_run_is_counted_and_audited_by_the_commit_that_starts_it(rig, monkeypatch):
    writes, commit = [], rig.node.store.commit

    async def watched(write):
        writes.append(write)
        return await commit(write)

    monkeypatch.setattr(rig.node.store, "commit", watched)
    await rig.send(prompt="hi")
    [claim] = [write for write in writes if write.new_runs]
    assert [row.action for row in claim.audit_if_stored] == ["run_started"]
    assert [row.requests for row in claim.usage_if_stored] == [1]


async def test_a_slow_claim_that_loses_is_made_again_and_counted_once(rig, monkeypatch):
    await rig.http.post("/api/sessions", json={"sessionId": "main"})
    monkeypatch.setattr(prompt, "BUSY_TIMEOUT_SECONDS", 0.01)
    commit, lost = rig.node.store.commit, []

    async def overtaken_once(write):
        if write.new_runs and not lost:
            lost.append(write)
            await rig.node.changes.rename(CALLER, "main", "in between")
            await asyncio.sleep(0.05)
        return await commit(write)

    monkeypatch.setattr(rig.node.store, "commit", overtaken_once)
    assert (await rig.send(prompt="hi"))[-1][0] == "run_completed"
    assert len(lost) == 1
    assert await rig.texts() == ["hi", "ok"]
    assert (await rig.get("/api/usage/today"))["totalRequests"] == 1
    assert [row["action"] for row in await rig.get("/api/audit")].count("run_started") == 1


async def test_a_claim_that_loses_for_good_leaves_no_trace(rig, monkeypatch):
    await rig.http.post("/api/sessions", json={"sessionId": "main"})
    commit = rig.node.store.commit

    async def overtaken(write):
        if write.new_runs:
            await rig.node.changes.rename(CALLER, "main", "in between")
            rig.node.scheduler.draining = True
        return await commit(write)

    monkeypatch.setattr(rig.node.store, "commit", overtaken)
    with pytest.raises(Unavailable):
        await rig.send(prompt="hi")
    assert (await rig.get("/api/usage/today"))["totalRequests"] == 0
    assert {row["action"] for row in await rig.get("/api/audit")} == {"session_created", "session_renamed"}


@pytest.mark.parametrize("took_effect", [False, True])
async def test_a_claim_whose_outcome_is_unknown_counts_only_if_it_was_stored(rig, monkeypatch, took_effect):
    commit = rig.node.store.commit

    async def in_doubt(write):
        if not (write.new_runs and write.session.id == "doubtful"):
            return await commit(write)
        if took_effect:
            await commit(write)
        await rig.send("meanwhile", prompt="hi")
        raise Unavailable("late")

    monkeypatch.setattr(rig.node.store, "commit", in_doubt)
    await rig.send("before", prompt="hi")
    with pytest.raises(Unavailable):
        await rig.send("doubtful", prompt="hi")
    await rig.send("after", prompt="hi")
    assert (await rig.get("/api/usage/today"))["totalRequests"] == 3 + took_effect
    assert [row["action"] for row in await rig.get("/api/audit")].count("run_started") == 3 + took_effect


async def test_prompts_that_wait_for_a_lock_keep_their_order(rig):
    await rig.send(prompt="first")
    async with rig.node.changes.locks.hold(CALLER, "main"):
        streams = [await rig.start(prompt=text, queueMode="FOLLOWUP") for text in "123"]
        assert len((await rig.get("/api/sessions/main"))["queuedRunIds"]) == 3
    for stream in streams:
        assert (await read_all(stream))[-1][0] == "run_completed"
    assert (await rig.texts())[2::2] == ["1", "2", "3"]


async def test_fields_of_a_newer_version_survive_runs_and_commands(rig):
    await rig.send(prompt="hi")

    def add_fields(update):
        update.session.futureField = {"a": [1]}
        update.session.options.futureOption = "kept"

    await rig.node.sessions.update(await rig.node.sessions.find(CALLER, "main"), add_fields)
    await rig.send(prompt="steer", command="steer")
    await rig.send(prompt="more", name="renamed")
    await rig.command("compact", keep=0)
    await rig.http.put("/api/sessions/main/files/a", content=b"1")
    stored = (await rig.node.store.session("acme", "main")).model_dump()
    assert (stored["futureField"], stored["options"]["futureOption"]) == ({"a": [1]}, "kept")
    assert stored["options"]["name"] == "renamed"
