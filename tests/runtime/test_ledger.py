"""Audit rows and usage on their way to the store."""

import pytest

from delphi_agent.errors import Unavailable
from delphi_agent.llm.messages import Usage
from delphi_agent.llm.scripted import Step, call
from delphi_agent.tenancy import ledger
from delphi_agent.tenancy.ledger import Account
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
