"""Prometheus metrics, in a registry of their own so that a host application's is left alone.

No label names a tenant, user or session: each value of a label is a series that is kept for ever.
"""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

RUNS = Counter("delphi_runs", "Runs that ended, by final status.", ["status"], registry=REGISTRY)
ACTIVE_RUNS = Gauge("delphi_active_runs", "Runs at work on this node.", registry=REGISTRY)
QUEUE_DEPTH = Gauge("delphi_queue_depth", "Runs that wait for their turn.", registry=REGISTRY)
OPEN_STREAMS = Gauge("delphi_open_streams", "Event streams open on this node.", registry=REGISTRY)
FIRST_TOKEN_SECONDS = Histogram(
    "delphi_first_token_seconds",
    "Time from a model request to its first token.",
    ["model"],
    buckets=(0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60),
    registry=REGISTRY,
)
TOKENS = Counter("delphi_tokens", "Tokens that models used.", ["model", "kind"], registry=REGISTRY)
TOOL_SECONDS = Histogram(
    "delphi_tool_seconds",
    "Time that tool calls took.",
    ["tool", "outcome"],
    buckets=(0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600),
    registry=REGISTRY,
)
TAKEOVERS = Counter("delphi_takeovers", "Runs resumed here after their owner died.", registry=REGISTRY)
REFUSALS = Counter("delphi_refusals", "Requests refused by a limit.", ["reason"], registry=REGISTRY)
AUDIT_ROWS_DROPPED = Counter(
    "delphi_audit_rows_dropped", "Audit rows given up in a long outage of the store.", registry=REGISTRY
)


def render() -> tuple[bytes, str]:
    """The body and the content type of a scrape."""
    return generate_latest(REGISTRY), "text/plain; version=0.0.4; charset=utf-8"
