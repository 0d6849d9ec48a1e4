"""The commit that starts a run."""

import asyncio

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
