import prometheus_client
from prometheus_client.parser import text_string_to_metric_families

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
