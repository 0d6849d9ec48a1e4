"""The commit that starts a run."""

import asyncio
from dataclasses import replace

import pytest

from delphi_agent.errors import Unavailable
from delphi_agent.runtime.commands import prompt
from tests.support.rig import CALLER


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


async def test_rows_that_a_store_without_transactions_fails_to_write_are_sent_again(rig, monkeypatch):
    commit = rig.node.store.commit

    async def session_only(write):
        return await commit(replace(write, audit_if_stored=(), usage_if_stored=()))

    monkeypatch.setattr(rig.node.store, "commit", session_only)
    await rig.send(prompt="hi")
    assert (await rig.get("/api/usage/today"))["totalRequests"] == 1
    assert sorted(row["action"] for row in await rig.get("/api/audit")) == ["run_ended", "run_started"]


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
