import asyncio
from types import SimpleNamespace

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

from delphi_agent.capacity.budget import Budget, current_tenant
from delphi_agent.errors import RateLimited
from delphi_agent.telemetry import metrics


def test_a_scrape_holds_what_was_counted():
    model = 'a "quoted"\nmodel'
    metrics.TOKENS.labels(model=model, kind="input").inc(7)
    metrics.TOOL_SECONDS.labels(tool="scraped", outcome="ok").observe(0.2)
    body, content_type = metrics.render()
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(body.decode())
        for sample in family.samples
    }
    assert content_type.startswith("text/plain; version=0.0.4")
    assert samples["delphi_tokens_total", "input", model] == 7
    assert [samples["delphi_tool_seconds_bucket", le, "ok", "scraped"] for le in ("0.1", "0.25")] == [0, 1]
    assert samples["process_resident_memory_bytes",] > 1e6
    assert b"delphi_" not in prometheus_client.generate_latest()


def value(name, **labels):
    return metrics.REGISTRY.get_sample_value(name, labels)


async def test_budgets_are_summed_by_name_without_their_tenants():
    one, other = Budget("tested", 4, "things"), Budget("tested", 10, "things")
    disks = [Budget("tested_disk", 7, "space") for _ in range(2)]
    current_tenant.set("secret-tenant")
    with await one.take(3), await other.take(2), await disks[0].take(1), await disks[1].take(1):
        waiting = asyncio.create_task(one.take(3, timeout=0.01))
        await asyncio.sleep(0)
        shown = [
            value(f"delphi_budget_{name}", budget="tested") for name in ("size", "used", "free", "waiting")
        ]
        assert shown == [14, 5, 9, 1]
        assert [value(f"delphi_budget_{n}", budget="tested_disk") for n in ("size", "used", "free")] == [
            7,
            2,
            6,
        ]
        assert b"secret-tenant" not in metrics.render()[0]
        with pytest.raises(RateLimited):
            await waiting
    assert value("delphi_budget_refusals_total", budget="tested") == 1
    assert value("delphi_budget_wait_seconds_total", budget="tested") > 0


async def test_a_blocked_loop_shows_as_lag(monkeypatch):
    before, clock = value("delphi_event_loop_lag_seconds_sum"), iter([0, 3 + metrics.LAG_PROBE_SECONDS])
    monkeypatch.setattr(metrics, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    await metrics.measure_lag()
    assert value("delphi_event_loop_lag_seconds_sum") - before == pytest.approx(3)
