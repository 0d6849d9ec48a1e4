"""Runs outlive an owner that is killed or frozen."""

import json
import os
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.support.api import Session, bash, call, eventually, fresh, script, slow, words
from tests.support.cluster import actuator, freeze, on_both_stores, queue, read_on, stored, thaw
from tests.support.mcp_server import HttpServer

UNKNOWN = "outcome is unknown"


@pytest.fixture(scope="module")
def crm():
    with HttpServer() as server:
        yield server


@pytest.fixture(scope="module")
def cluster_settings(crm):
    agents = {"sales": {"mcp-servers": {"crm": {"url": crm.url}}}, "careful": {"tools": {"bash": "ask"}}}
    return {"agents": agents}


def in_second_call(session):
    second = bash("echo two >> log; echo begun; sleep 1.5")
    run = session.start(bash("echo one >> log"), second, bash("cat log"), {"text": "done"})
    while "begun" not in run.until("tool_updated")["data"]["partial"]:
        pass
    return run


def crash(cluster, session):
    session.node.kill()
    cluster.expire_lease(session)


@on_both_stores
def test_another_node_resumes_when_the_lease_ends_and_effects_show_once(cluster, there):
    here = there.on(cluster.join(PI_CLUSTER_LEASE_TTL_MS="2000"))
    run = in_second_call(here)
    waiting = queue(here, bash("echo queued >> log"))
    here.node.kill()
    rest = read_on(there, run).finish()
    assert rest.data("run_resumed") == [{"reason": "takeover", "nodeId": there.node.id}]
    assert (rest.answer, rest.results[-1]["result"].split()) == ("done", ["one", "two"])
    assert {event["runId"] for event in rest.events} == {run.run_id}
    assert there.follow(run.run_id).finish().events == run.events + rest.events
    assert read_on(there, waiting).finish().answer == "ok"
    assert there.file("log").text.split() == ["one", "two", "queued"]
    assert (stored(there, run)["resumes"], stored(there, run)["nodeId"]) == (1, there.node.id)
    assert "delphi_takeovers_total 0" not in actuator(there.node, "prometheus").text


def test_a_lone_node_resumes_its_run_when_it_is_restarted(launch):
    session = Session(launch())
    run = in_second_call(session)
    session.node.kill()
    session = session.on(launch())
    rest = read_on(session, run).finish()
    assert (rest.names[0], rest.answer) == ("resync", "done")
    assert session.file("log").text.split() == ["one", "two"]


def test_a_steer_stored_while_the_owner_is_dead_is_taken(cluster, here, there):
    run = cluster.held_run(here, {"text": "first"})
    here.node.kill()
    assert there.command("steer", "meanwhile").last["applied"] is True
    assert there.say("too soon").last["reason"] == "SESSION_BUSY"
    cluster.model.restore()
    cluster.expire_lease(here)
    assert read_on(there, run).finish().answer == "first"
    assert [(m["text"], m["runId"]) for m in there.messages()[1:]] == [
        ("meanwhile", run.run_id),
        ("first", run.run_id),
    ]


def test_an_outside_call_is_not_repeated_and_the_model_is_told(cluster, here, there, llm):
    run = here.start(call("crm_hang"), {"text": "done"}, agent="sales", tag=(tag := fresh()))
    run.until("tool_updated")
    crash(cluster, here)
    rest = read_on(there, run).finish()
    assert (rest.answer, rest.results[0]["isError"]) == ("done", True)
    assert "tool_updated" not in rest.names  # the call reports progress whenever it is made
    assert UNKNOWN in json.dumps(llm.requests(tag)[-1]["messages"][-1])


def test_an_abort_stored_while_the_owner_is_dead_ends_the_run(cluster, here, there, llm):
    calls = {"tools": [{"name": "crm_hang"}, {"name": "bash", "args": {"command": "touch never"}}]}
    run = here.start(calls, agent="sales", tag=(tag := fresh()))
    run.until("tool_updated")
    here.node.kill()
    assert there.command("abort").last["applied"] is True
    cluster.expire_lease(here)
    rest = read_on(there, run).finish()
    assert (rest.last["status"], len(llm.requests(tag))) == ("ABORTED", 1)
    assert [result["isError"] for result in rest.results] == [True, True]
    assert UNKNOWN in rest.results[0]["result"]
    assert there.file("never").status_code == 404


def test_unfinished_subagents_fail(cluster, here, there):
    spawn = call("subagent_spawn", role="REVIEWER", task=script(slow(60)))
    run = here.start(spawn, call("subagent_result", subagentId="$SUBAGENT"), {"text": "done"})
    child = run.until("subagent_started")["subagentId"]
    while run.until("tool_started")["data"]["toolName"] != "subagent_result":
        pass
    crash(cluster, here)
    rest = read_on(there, run).finish()
    assert [e["subagentId"] for e in rest.events if e["name"] == "subagent_failed"] == [child]
    assert (json.loads(rest.results[-1]["result"])["status"], rest.answer) == ("FAILED", "done")


def test_an_approval_holds_no_lease_and_outlives_the_node_that_asked(cluster, here, there):
    run = here.run(bash("echo once >> log"), {"text": "done"}, agent="careful")
    eventually(lambda: not cluster.redis.admin.exists(cluster.lease_key(here)), 5)
    here.node.kill()
    [request] = stored(there, run)["pendingInputs"]
    rest = there.command("respond", responses=[{"toolCallId": request["toolCallId"], "decision": "allow"}])
    assert (rest.answer, there.file("log").text) == ("done", "once\n")
    assert stored(there, run)["resumes"] == 0


def test_a_run_is_resumed_three_times_at_most(launch):
    session = Session(launch())
    run = session.start(slow(60))
    run.until("message_delta")
    for _ in range(3):
        session.node.kill()
        session = session.on(launch())
        session.follow(run.run_id).until("run_resumed")
    session.node.kill()
    session = session.on(launch())
    rest = session.follow(run.run_id).finish()
    assert (rest.last["failureType"], rest.data("run_resumed")) == ("RECOVERY_EXHAUSTED", [])
    assert stored(session, run)["resumes"] == 3
    assert session.run({"text": "goes on"}).answer == "goes on"


def freeze_between_writes(cluster, node):
    """A process that is frozen inside a write to SQLite blocks the others."""
    freeze(node)
    if "MONGODB_URI" not in cluster.env:
        with closing(cluster.sqlite()) as database:
            try:
                database.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:
                thaw(node)
                return False
    return True


@on_both_stores
def test_a_frozen_owner_adds_nothing_when_it_wakes(cluster, here, there):
    talker = Session(here.node)
    calling, talking = in_second_call(here), talker.start(slow(2))
    talking.until("message_delta")
    eventually(lambda: freeze_between_writes(cluster, here.node))
    cases = [(there, calling), (talker.on(there.node), talking)]

    def state(session, run):
        entries = session.get(f"/api/sessions/{session.id}/entries", tree=True)
        return entries, session.get(f"/api/sessions/{session.id}"), session.follow(run.run_id).finish().events

    for session, _ in cases:
        cluster.expire_lease(session)
    assert [read_on(session, run).finish().answer for session, run in cases] == ["done", words(40)]
    before = [state(session, run) for session, run in cases]
    thaw(here.node)
    eventually(lambda: "delphi_active_runs 0" in actuator(here.node, "prometheus").text)
    assert [state(session, run) for session, run in cases] == before
    # The old owner's clients get the successor's events too.
    assert [run.finish().events for _, run in cases] == [events for _, _, events in before]
    following = here.run(bash("cat log"))
    assert following.results[0]["result"].split() == ["one", "two"]
    whole_session = there.follow(None, after=calling.events[-1]["id"])
    assert next(whole_session.unread) == following.events[0]


def test_the_container_of_a_dead_node_is_removed(cluster, there, docker):
    here = there.on(cluster.join(PI_SANDBOX="docker", **docker))

    def containers():
        argv = ["docker", "ps", "--all", "--format={{.Names}}"]
        names = subprocess.check_output(argv, env=os.environ | docker, text=True).split()
        return [name for name in names if f"-{here.node.process.pid}-" in name]

    run = in_second_call(here)
    assert len(containers()) == 1
    here.node.process.kill()  # the server alone, and not the programs that it started
    cluster.expire_lease(here)
    assert read_on(there, run).finish().results[-1]["result"].split() == ["one", "two"]
    eventually(lambda: not containers(), 30)
