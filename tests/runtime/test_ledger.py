"""Audit rows and usage on their way to the store."""

import asyncio

import pytest

from delphi_agent.errors import Unavailable
from delphi_agent.llm.messages import Usage
from delphi_agent.llm.scripted import Step, call
from delphi_agent.runtime.sessions.repository import new_session
from delphi_agent.runtime.sessions.update import Update
from delphi_agent.tenancy import ledger
from delphi_agent.tenancy.identity import Caller
from delphi_agent.tenancy.ledger import Account
from delphi_agent.tenancy.reports import Period
from tests.support.rig import CALLER


async def test_a_steps_usage_is_stored_with_the_step(rig):
    rig.replies.append(call("ls") + Step(usage=Usage(input_tokens=100, output_tokens=7)))
    gate = rig.hold()
    await rig.start(prompt="go")
    await gate.reached.wait()
    [row] = await rig.node.store.usage("acme", ledger.today(), ledger.today())
    assert (row.input_tokens, row.output_tokens, row.requests, row.tool_calls) == (100, 7, 1, 1)
    gate.open()


async def test_rows_wait_out_an_outage_and_count_once(rig, monkeypatch):
    async def away(write):
        raise Unavailable("away")

    with monkeypatch.context() as patch:
        patch.setattr(rig.node.store, "commit", away)
        rig.node.ledger.audit(CALLER, None, "noted")
        rig.node.ledger.spend(Account(CALLER, rig.model.model), Usage(input_tokens=5))
        with pytest.raises(Unavailable):
            await rig.node.ledger.flush()
    assert [row["action"] for row in await rig.get("/api/audit")] == ["noted"]
    assert (await rig.get("/api/usage/today"))["totalInputTokens"] == 5


async def test_the_daily_total_counts_at_once_and_restarts_with_the_day(rig, monkeypatch):
    books = rig.node.ledger
    assert await books.tokens_today("acme") == 0
    books.spend(Account(CALLER, rig.model.model), Usage(input_tokens=5, output_tokens=2))
    assert (await books.tokens_today("acme"), await books.tokens_today("rival")) == (7, 0)
    monkeypatch.setattr(ledger, "today", lambda: "2999-01-01")
    assert await books.tokens_today("acme") == 0


@pytest.mark.parametrize("error", [Unavailable("late"), RuntimeError("a bug"), asyncio.CancelledError()])
@pytest.mark.parametrize("took_effect", [False, True])
async def test_any_failed_commit_keeps_other_tenants_rows_and_counts_them_once(
    rig, monkeypatch, error, took_effect
):
    node, rival, commit = rig.node, Caller("rival", "user-2"), rig.node.store.commit

    async def failing(write):
        if took_effect:
            await commit(write)
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(node.store, "commit", failing)
        node.ledger.audit(rival, None, "noted")
        for _ in range(3):
            node.ledger.spend(Account(rival, rig.model.model), Usage(input_tokens=1000))
            with pytest.raises(type(error)):
                await node.sessions.try_commit(Update(new_session(CALLER, "main")))
    rows = await node.reports.audit("rival", Period.parse(None, None), None, 10)
    assert [row.action for row in rows.items] == ["noted"]
    assert (await node.reports.usage_today("rival")).total_input_tokens == 3000


async def test_a_row_that_no_store_takes_does_not_block_the_commits_that_carry_it(rig):
    rig.node.ledger.audit(CALLER, None, "odd", name="\ud800", count=1 << 70)
    rig.node.ledger.spend(Account(CALLER, rig.model.model), Usage(input_tokens=1 << 70, output_tokens=-5))
    [row] = await rig.get("/api/audit")
    assert (row["action"], "ud800" in row["details"]["text"]) == ("odd", True)
    usage = await rig.get("/api/usage/today")
    assert (usage["totalInputTokens"], usage["totalOutputTokens"]) == (ledger.MOST_TOKENS, 0)


async def test_totals_go_on_after_their_tallies_are_forgotten(rig, monkeypatch):
    monkeypatch.setattr(ledger, "MOST_TALLIES", 0)
    monkeypatch.setattr(ledger, "FLUSH_SECONDS", 0.001)
    for tokens in (100, 20, 3):
        rig.node.ledger.spend(Account(CALLER, rig.model.model), Usage(input_tokens=tokens))
        await rig.node.ledger.tick()
    assert (await rig.get("/api/usage/today"))["totalInputTokens"] == 123
