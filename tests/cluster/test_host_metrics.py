"""Under --workers, a scrape of any worker gives the whole host."""

from unittest.mock import Mock
from weakref import WeakSet

import psutil
import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from delphi_agent.capacity.budget import Budget
from delphi_agent.capacity.plan import MB
from delphi_agent.sandbox.pool import BUDGET, Pool
from delphi_agent.telemetry.host_metrics import Sum, own_figures
from tests.sandbox.crowd import small_node
from tests.support.api import Session, eventually, fresh
from tests.support.cluster import actuator

RUNS = "delphi_runs_total", "COMPLETED"


def parsed(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def connection_to_each_worker(server):
    found = {}

    def connect():
        session = Session(server)
        found.setdefault(session.get("/actuator/info")["nodeId"][-1], session)
        return len(found) == 2

    eventually(connect, 60)
    return found["0"], found["1"]


def scrape(session):
    return parsed(session.http.get("/actuator/prometheus").raise_for_status().text)


def test_counters_are_the_hosts_and_outlive_a_stuck_or_dead_worker(launch, redis_url):
    server = launch(
        args=["--workers", "2"], REDIS_URL=redis_url, PI_CLUSTER_REDIS_KEY_PREFIX=fresh(), PI_NODE_ID="n"
    )
    first, second = connection_to_each_worker(server)
    for session in (first, second, second):
        assert session.say("hi").answer
    both = scrape(first)
    assert both[RUNS] == scrape(second)[RUNS] == 3
    supervisor = psutil.Process(server.process.pid)
    [victim] = [child for child in supervisor.children() if child.cmdline()[-1] == "1"]
    victim.suspend()
    try:
        assert scrape(first)[RUNS] == scrape(first)[RUNS] == 3
    finally:
        victim.kill()
    size = "delphi_budget_size", "connections"
    eventually(lambda: scrape(first)[size] == both[size] / 2)
    assert scrape(first)[RUNS] == 3
    _, successor = connection_to_each_worker(server)
    assert successor.say("hi").answer
    assert scrape(successor)[RUNS] == scrape(first)[RUNS] == 4
    supervisor.suspend()
    try:
        assert actuator(server, "health/liveness").status_code == 200
        assert first.http.get("/actuator/prometheus").status_code == 503
    finally:
        supervisor.resume()
    eventually(lambda: first.http.get("/actuator/prometheus").is_success)
    server.process.terminate()
    assert server.process.wait(30) == 0
    assert "Traceback" not in server.log.read_text()


def test_what_all_workers_share_is_not_added_up():
    names = ["memory", "data_disk", "sandbox_memory"]
    report = [
        (metric, "", "gauge", [(metric, {"budget": name}, 10) for name in names])
        for metric in ("delphi_budget_size", "delphi_budget_free", "delphi_budget_used")
    ]
    sums = [[sample.value for sample in metric.samples] for metric in Sum([report, report]).collect()]
    assert sums == [[20, 10, 20], [20, 10, 20], [20, 20, 20]]


@pytest.mark.parametrize("has_cgroups", [True, False])
def test_the_workers_figures_for_sandbox_memory_add_up_to_the_hosts(has_cgroups, monkeypatch):
    capacity, reports = small_node(2048 * MB, workers=2), []
    for used in (700 * MB, 0):  # the second worker is idle, so it does not watch the first one's sandboxes
        monkeypatch.setattr(Budget, "everywhere", WeakSet())
        pool = Pool(capacity, Mock() if has_cgroups else None)
        pool.memory.book("acme", used)
        reports.append(own_figures())
    figures = parsed(generate_latest(Sum(reports)).decode())
    size, used, free = (
        figures[f"delphi_budget_{name}", "sandbox_memory"] for name in ("size", "used", "free")
    )
    assert size == pytest.approx(capacity.sandbox_memory * BUDGET)
    assert (used, free) == (700 * MB, size - 700 * MB)
