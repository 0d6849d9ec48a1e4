"""SIGTERM, for one process and for a server with workers."""

import signal

import psutil
import pytest

from tests.support.api import Session, bash, eventually, slow
from tests.support.cluster import actuator, on_both_stores, parts_down, queue, read_on, stored


def drain(node):
    node.send(signal.SIGTERM)
    eventually(lambda: actuator(node, "health").status_code == 503)


def test_a_draining_node_finishes_its_runs_and_takes_no_more(cluster, here, there):
    idle, doomed = Session(here.node), Session(here.node)
    idle.upload("a", b"a")
    run, other = cluster.held_run(here, {"text": "first"}), cluster.held_run(doomed)
    waiting = queue(there, {"text": "next"})
    drain(here.node)
    assert parts_down(here.node) == {"drain"}
    assert actuator(here.node, "health/liveness").status_code == 200
    refused = [
        idle.post(prompt="hi"),
        here.post(prompt="hi", queueMode="FOLLOWUP"),
        *(idle.post(command=name) for name in ("continue", "compact", "fork")),
        idle.http.put(f"/api/sessions/{idle.id}/files/b", content=b"b"),
        idle.http.delete(f"/api/sessions/{idle.id}"),
    ]
    assert [(each.status_code, each.json()["error"]) for each in refused] == [(503, "draining")] * 7
    assert (idle.file("a").text, stored(here, run)["status"]) == ("a", "RUNNING")
    assert here.command("steer", "one more thing").last["applied"] is True
    assert doomed.command("abort").last["applied"] is True
    assert other.finish().last["status"] == "ABORTED"
    cluster.model.restore()
    assert run.finish().names[-1] == "run_completed"
    assert "one more thing" in [data["text"] for data in run.data("message_end")]
    assert here.node.process.wait(30) == 0
    assert waiting.finish().answer == "next"
    assert stored(there, waiting)["nodeId"] == there.node.id


def test_a_reader_of_another_nodes_run_does_not_hold_up_the_exit(cluster, here, there):
    run = cluster.held_run(there, {"text": "done"})
    reader = here.follow(run.run_id)
    reader.until("message_end")
    here.node.send(signal.SIGTERM)
    assert here.node.process.wait(30) == 0
    list(reader.unread)
    cluster.model.restore()
    assert reader.events + read_on(there, reader).finish().events == run.finish().events


@on_both_stores
def test_at_the_timeout_runs_are_stopped_and_their_files_kept(cluster, there):
    here = there.on(cluster.join(PI_SHUTDOWN_DRAIN_TIMEOUT_SECONDS="1"))
    run = here.start(bash("echo saved > work; echo begun; sleep 60"))
    run.until("tool_updated")
    waiting = queue(there, bash("cat work"))
    here.node.send(signal.SIGTERM)
    assert (run.finish().last["status"], run.last["failureType"]) == ("FAILED", "SHUTDOWN_TIMEOUT")
    assert here.node.process.wait(30) == 0
    assert waiting.finish().results[0]["result"] == "saved\n"


def test_a_lone_node_keeps_its_queue_for_the_next_start(launch):
    session = Session(launch())
    run = session.start(slow(60))
    waiting = queue(session, {"text": "next"})
    drain(session.node)
    session.command("abort")
    assert (run.finish().last["status"], session.node.process.wait(30)) == ("ABORTED", 0)
    list(waiting.unread)
    assert waiting.names == ["queue_updated"]
    assert read_on(session.on(launch()), waiting).finish().answer == "next"


@pytest.fixture
def server(cluster):
    """Two workers, both of which answer."""
    server = cluster.join(args=["--workers", "2"])
    await_workers(server)
    return server


def await_workers(server):
    wanted, seen = {f"{server.id}-0", f"{server.id}-1"}, set()
    eventually(lambda: seen.add(actuator(server, "info").json()["nodeId"]) or seen == wanted, 60)


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    return {f"{server.id}-{child.cmdline()[-1]}": child for child in children}


def test_workers_share_a_port_are_replaced_and_drain(cluster, server, there):
    session = there.on(server)
    run = cluster.held_run(session, {"text": "done"})
    owner = workers_of(server)[stored(there, run)["nodeId"]]
    owner.kill()
    owner.wait(30)
    cluster.expire_lease(session)
    cluster.model.restore()
    assert read_on(there.on(server), run).finish().answer == "done"
    await_workers(server)
    workers = workers_of(server).values()
    assert len(workers) == 2
    run = cluster.held_run(there.on(server), {"text": "last"})
    server.send(signal.SIGTERM)
    eventually(lambda: sum(worker.is_running() for worker in workers) == 1, 30)
    assert actuator(server, "health").status_code == 503
    cluster.model.restore()
    assert (run.finish().answer, server.process.wait(30)) == ("last", 0)


def test_workers_do_not_outlive_their_supervisor(server):
    workers = workers_of(server).values()
    server.kill()
    eventually(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers), 30)
