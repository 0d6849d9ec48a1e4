"""Prometheus metrics, in a registry of their own so that a host application's is left alone.

No label names a tenant, user or session: each value of a label is a series that is kept for ever.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from delphi_agent.capacity.budget import Budget

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
LAG_PROBE_SECONDS = 0.1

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
LOG_LINES_DROPPED = Counter(
    "delphi_log_lines_dropped", "Log lines given up because stderr did not take them.", registry=REGISTRY
)
CONNECTIONS_DROPPED = Counter(
    "delphi_connections_dropped", "Connections that the server cut off.", ["reason"], registry=REGISTRY
)
LOOP_LAG_SECONDS = Histogram(
    "delphi_event_loop_lag_seconds",
    "How late a timer fired, sampled ten times a second.",
    buckets=(0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5),
    registry=REGISTRY,
)

# By the attribute of Budget that each one shows.
_BUDGET_METRICS = {
    "size": (GaugeMetricFamily, "delphi_budget_size", "What the budget has in all."),
    "used": (GaugeMetricFamily, "delphi_budget_used", "What tenants hold of it."),
    "free": (GaugeMetricFamily, "delphi_budget_free", "What is left of it."),
    "waiting": (GaugeMetricFamily, "delphi_budget_waiting", "Requests and jobs that wait for it."),
    "seconds_waited": (CounterMetricFamily, "delphi_budget_wait_seconds", "Time spent waiting for it."),
    "refusals": (CounterMetricFamily, "delphi_budget_refusals", "Requests refused for lack of it."),
}


def is_host_wide(metric: str, budget: str) -> bool:
    """Whether every node of a host sees the same figure, which must then not be added up."""
    return budget.endswith("_disk") and metric in ("delphi_budget_size", "delphi_budget_free")


def _figure(budget: Budget, attribute: str) -> float:
    if (budget.name, attribute) == ("sandbox_memory", "free"):
        # Each worker reports what is left of its own part, which is negative while it uses another's too.
        # These add up to the host's figure. `budget.free` would not, since it may count all the parts.
        return budget.size - budget.used
    value: float = getattr(budget, attribute)
    return value


class _Budgets(Collector):
    """Reads the budgets at each scrape, so that using one costs nothing more."""

    def collect(self) -> Iterator[Metric]:
        by_name = defaultdict(list)
        for budget in list(Budget.everywhere):
            by_name[budget.name].append(budget)
        for attribute, (kind, metric, description) in _BUDGET_METRICS.items():
            family = kind(metric, description, labels=["budget"])
            for name, budgets in sorted(by_name.items()):
                values = [_figure(budget, attribute) for budget in budgets]
                family.add_metric([name], max(values) if is_host_wide(metric, name) else sum(values))
            yield family


REGISTRY.register(_Budgets())


async def measure_lag() -> None:
    began = time.monotonic()
    await asyncio.sleep(LAG_PROBE_SECONDS)
    LOOP_LAG_SECONDS.observe(max(0, time.monotonic() - began - LAG_PROBE_SECONDS))


def render() -> tuple[bytes, str]:
    """The body and the content type of a scrape of this process."""
    return generate_latest(REGISTRY), CONTENT_TYPE
