"""Approvals and client-side tools."""

import signal
import sqlite3
import time
from contextlib import closing
from datetime import datetime

import pytest

from tests.support.agents import (
    CAREFUL,
    LOCATE,
    answer,
    audit,
    numbered_call,
    post_answers,
    refusal,
    respond,
    together,
    waiting,
)
from tests.support.api import Session, Stream, bash, call, eventually, fresh, pool, script, slow
from tests.support.servers import running_delphi

SETTINGS = {
    "agents": {"careful": CAREFUL, "numbering": {**CAREFUL, "model-id": "gpt"}},
    "defaults": {"agent": "careful"},
    "quota": {"overrides": {"single": {"max-concurrent-sessions": 1}}},
}
COUNT = bash("echo ran >> log")
DAY_MS = 24 * 3600 * 1000


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_process):
    with running_delphi(tmp_path_factory.mktemp("approvals"), model_process, SETTINGS) as server:
        yield server


@pytest.fixture
def session(server, llm):
    return Session(server)


def times_run(session):
    log = session.file("log")
    return log.text.count("ran") if log.is_success else 0


def outcomes(stream):
    return [(result["result"].strip(), result["isError"]) for result in stream.results]


def test_an_allowed_call_runs_and_the_answer_streams_the_rest(session):
    asked = session.run(COUNT, {"text": "Done"})
    [request] = waiting(asked)
    assert (request["kind"], request["toolName"]) == ("approval", "bash")
    assert request["args"] == {"command": "echo ran >> log"}
    assert abs(datetime.fromisoformat(request["expiresAt"]).timestamp() - time.time() - DAY_MS / 1000) < 120
    run = session.get(f"/api/runs/{asked.run_id}", wait=30)
    assert (run["status"], run["pendingInputs"], times_run(session)) == ("WAITING", [request], 0)

    rest = respond(session, answer(request, "allow"))
    assert rest.names[:3] == ["run_resumed", "tool_started", "tool_completed"]
    assert (rest.run_id, rest.answer, times_run(session)) == (asked.run_id, "Done", 1)
    assert session.get(f"/api/runs/{asked.run_id}")["pendingInputs"] == []
    [row] = audit(session, "input_answered")
    assert (row["userId"], row["details"]["toolName"], row["details"]["decision"]) == (
        "user-1",
        "bash",
        "allow",
    )
    assert session.follow(asked.run_id).finish().names.count("input_required") == 1


def test_a_denied_call_does_not_run_and_the_model_hears_why(session, llm):
    tag = fresh()
    [request] = waiting(session.run(COUNT, tag=tag))
    rest = respond(session, answer(request, "deny", message="Not on Fridays."))
    assert (rest.results[0]["isError"], rest.answer, times_run(session)) == (True, "ok", 0)
    assert "Not on Fridays." in str(llm.requests(tag)[1]["messages"][-1])
    assert eventually(lambda: audit(session, "tool_call"))[0]["details"]["outcome"] == "denied"


def test_the_calls_of_one_reply_wait_for_the_last_answer_and_keep_their_order(session):
    calls = together(call("write", path="a", content="1"), bash("cat a"), call("locate"), COUNT)
    first, second, third = waiting(session.run(calls, tools=[LOCATE]))
    assert [request["kind"] for request in (first, second, third)] == ["approval", "tool", "approval"]
    partial = respond(session, answer(third, "deny"), answer(second, result="Oslo"))
    assert (partial.names, partial.last["pendingInputs"]) == (["ack"], [first])
    assert session.file("a").status_code == 404
    assert refusal(post_answers(session, answer(third, "allow")))[0] == 409
    rest = respond(session, answer(first, "allow"))
    assert outcomes(rest)[1:3] == [("1", False), ("Oslo", False)]
    assert (rest.results[3]["isError"], times_run(session)) == (True, 0)


def test_a_run_can_wait_again_and_again(session):
    stream = session.run(COUNT, call("locate"), COUNT, {"text": "1"}, tools=[LOCATE], outputSchema={})
    for fields in ({"decision": "allow"}, {"result": "Oslo"}, {"decision": "allow"}):
        stream = respond(session, answer(waiting(stream)[0], **fields))
    assert (stream.last["output"], times_run(session)) == (1, 2)


@pytest.mark.parametrize(
    ("fields", "seen"),
    [
        ({"result": {"city": "Oslo"}}, ('{"city":"Oslo"}', False)),
        ({"result": False}, ("false", False)),
        ({"result": ""}, ("", False)),
        ({"result": "No signal", "isError": True}, ("No signal", True)),
    ],
)
def test_a_clients_result_goes_to_the_model(session, fields, seen):
    [request] = waiting(session.run(call("locate", exact=True), tools=[LOCATE]))
    assert (request["kind"], request["args"]) == ("tool", {"exact": True})
    rest = respond(session, answer(request, **fields))
    assert (outcomes(rest), rest.answer) == ([seen], "ok")


@pytest.mark.parametrize(
    "fields", [{"result": "x" * 500_000}, {"decision": "deny", "message": "x" * 500_000}]
)
def test_an_answer_is_cut_like_any_output(session, fields):
    [request] = waiting(session.run(call("locate"), tools=[LOCATE]))
    assert 40_000 < len(respond(session, answer(request, **fields)).results[0]["result"]) < 60_000


def test_nobody_is_asked_about_bad_arguments(session):
    run = session.run(together(call("bash"), call("locate", exact="perhaps")), tools=[LOCATE])
    assert [result["isError"] for result in run.results] == [True, True]
    assert "command" in run.results[0]["result"]


def test_bad_answers_change_nothing(session):
    approval, tool = waiting(session.run(together(COUNT, call("locate")), tools=[LOCATE]))
    allow = answer(approval, "allow")
    for answers, status, cause in [
        ([], 400, "responses"),
        ([allow, {"toolCallId": "other", "decision": "allow"}], 400, tool["toolCallId"]),
        ([answer(approval, "perhaps")], 400, "decision"),
        ([answer(approval, result="done")], 400, "decision"),
        ([allow, answer(tool, "allow")], 400, "result"),
        ([allow, answer(approval, "deny")], 400, "toolCallId"),
        ([allow, answer(tool, result="x" * (2 << 20))], 413, "1 MiB"),
    ]:
        found, message = refusal(post_answers(session, *answers))
        assert (found, cause in message) == (status, True), message
    assert post_answers(Session(session.node, user="user-2", id=session.id), allow).status_code == 404
    assert post_answers(Session(session.node, "other", id=session.id), allow).status_code == 404
    assert respond(session, allow, answer(tool, result="Oslo")).answer == "ok"
    assert refusal(post_answers(session, answer(approval, "deny")))[0] == 409
    assert (session.say("more").answer, times_run(session)) == ("ok", 1)


def test_twenty_answers_at_once_run_the_tool_once(session):
    [request] = waiting(session.run(COUNT))
    decisions = ["allow"] * 19 + ["deny"]
    responses = list(pool.map(lambda decision: post_answers(session, answer(request, decision)), decisions))
    statuses = [response.status_code for response in responses]
    assert sorted(statuses) == [200] + [409] * 19
    assert Stream(responses[statuses.index(200)]).finish().answer == "ok"
    winner = decisions[statuses.index(200)]
    assert times_run(session) == (winner == "allow")
    assert [row["details"]["decision"] for row in audit(session, "input_answered")] == [winner]


def test_an_answer_repeated_under_its_key_attaches_to_the_run(session):
    [request] = waiting(session.run(COUNT, {"text": "Done"}))
    for _ in range(2):
        assert (
            respond(session, answer(request, "allow"), headers={"Idempotency-Key": session.id}).answer
            == "Done"
        )
    assert times_run(session) == 1


def test_an_answer_does_not_approve_a_later_call_with_the_same_id(session):
    steps = numbered_call("bash", command="true"), numbered_call("bash", command="echo ran >> log")
    [first] = waiting(session.run(*steps, agent="numbering"))
    [second] = waiting(respond(session, answer(first, "allow")))
    assert (second["args"], times_run(session)) == ({"command": "echo ran >> log"}, 0)
    assert post_answers(session, answer(first, "allow")).status_code in (400, 409)  # a double click
    assert (respond(session, answer(second, "deny")).answer, times_run(session)) == ("ok", 0)


def test_a_waiting_run_keeps_its_session_busy_but_holds_no_slot(server, llm):
    session, other = Session(server, "single"), Session(server, "single")
    [request] = waiting(session.run(COUNT))
    assert session.say("more").last["reason"] == "SESSION_BUSY"
    assert session.post(command="fork").status_code == 409
    working = other.start(slow(30))
    working.until("run_started")
    rest = Stream(post_answers(session, answer(request, "allow")))
    assert times_run(session) == 0  # now it needs the slot that the other run has
    other.command("abort")
    working.finish()
    assert (rest.finish().answer, times_run(session)) == ("ok", 1)


def test_an_abort_ends_a_waiting_run(session):
    asked = session.run(COUNT)
    assert session.command("abort").last["applied"]
    assert refusal(post_answers(session, answer(waiting(asked)[0], "allow")))[0] == 409
    replayed = session.follow(asked.run_id).finish()
    assert (replayed.last["status"], replayed.results[0]["isError"]) == ("ABORTED", True)
    assert (session.say("more").answer, times_run(session)) == ("ok", 0)


def test_an_interrupt_replaces_a_waiting_run(session):
    asked = session.run(COUNT)
    assert session.run({"text": "Other"}, queueMode="INTERRUPT").answer == "Other"
    assert (session.get(f"/api/runs/{asked.run_id}")["status"], times_run(session)) == ("ABORTED", 0)


def test_steers_and_queued_runs_wait_with_it(session):
    asked = session.run(COUNT, {"text": "First"})
    queued = session.start({"text": "Second"}, queueMode="FOLLOWUP")
    queued.until("queue_updated")
    assert session.command("steer", "Be brief").last["applied"]
    assert session.get(f"/api/runs/{asked.run_id}")["status"] == "WAITING"
    assert respond(session, answer(waiting(asked)[0], "allow")).answer == "First"
    assert queued.finish().answer == "Second"
    roles = [entry["role"] for entry in session.messages()]
    assert roles == ["user", "assistant", "tool", "user", "assistant", "user", "assistant"]
    assert session.messages()[3]["text"] == "Be brief"


def test_going_back_to_an_approved_call_asks_again(session):
    respond(session, answer(waiting(session.run(COUNT))[0], "allow"))
    session.command("navigate", entryId=session.messages()[1]["id"])
    assert (len(waiting(session.command("continue"))), times_run(session)) == (1, 0)


def test_a_subagent_can_use_neither_an_approval_nor_a_clients_tool(session, llm):
    tag = fresh()
    task = script(together(COUNT, call("locate")), tag=tag)
    run = session.run(call("subagent_spawn", role="CODER", mode="sync", task=task), tools=[LOCATE])
    assert (run.answer, times_run(session)) == ("ok", 0)
    assert not {"bash", "locate"} & {tool["name"] for tool in llm.requests(tag)[0]["tools"]}
    results = [e["data"] for e in run.events if e["name"] == "tool_completed" and e["subagentId"]]
    assert [result["result"][:6] for result in results] == ["Denied"] * 2


def test_a_subagents_report_outlasts_a_wait(session):
    spawn = call("subagent_spawn", role="REVIEWER", task=script({"text": "Fine", "wait": 0.3}))
    [request] = waiting(session.run(spawn, COUNT, call("subagent_result", subagentId="$SUBAGENT")))
    assert "Fine" in respond(session, answer(request, "allow")).results[-1]["result"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_wait_outlives_the_server_and_holds_no_clock(launch, how):
    first = launch(SETTINGS)
    session = Session(first)
    asked = session.run(
        call("write", path="a", content="kept"), together(bash("cat a"), call("locate")), tools=[LOCATE]
    )
    approval, tool = waiting(asked)
    respond(session, answer(approval, "allow"))
    first.send(how)
    assert first.process.wait(30) == (0 if how == signal.SIGTERM else -how)
    age(first, "$.active.startedAt", "$.active.createdAt", by=DAY_MS // 2)
    session = session.on(launch(SETTINGS))
    assert session.get(f"/api/runs/{asked.run_id}")["pendingInputs"] == [tool]
    watching = session.follow(asked.run_id)
    assert watching.until("input_required")["data"]["requests"] == [tool]
    rest = respond(session, answer(tool, result="Oslo"))
    assert watching.finish().answer == "ok"
    assert (rest.run_id, outcomes(rest), rest.answer) == (
        asked.run_id,
        [("kept", False), ("Oslo", False)],
        "ok",
    )


def age(server, *paths, by):
    """Moves times in the stored sessions of a stopped server into the past."""
    with closing(sqlite3.connect(server.cwd / ".delphi/delphi.db")) as db, db:
        for path in paths:
            change = "json_set(body, :path, json_extract(body, :path) - :by)"
            db.execute(f"UPDATE sessions SET body = {change}", {"path": path, "by": by})
        db.execute("UPDATE sessions SET wake_at = json_extract(body, '$.active.waitsUntil')")


def test_after_a_day_silence_is_a_denial(launch):
    first = launch(SETTINGS)
    session = Session(first)
    asked = session.run(together(COUNT, bash("touch never")))
    answered, ignored = waiting(asked)
    respond(session, answer(answered, "allow"))
    first.kill()
    age(first, "$.active.waitsUntil", by=DAY_MS)
    session = session.on(launch(SETTINGS))
    assert refusal(post_answers(session, answer(ignored, "allow")))[0] == 409
    eventually(lambda: session.get(f"/api/runs/{asked.run_id}")["status"] == "COMPLETED", 30)
    assert (times_run(session), session.file("never").status_code) == (1, 404)
    denial = session.messages()[3]
    assert (denial["isError"], "in time" in denial["text"]) == (True, True)


def test_any_node_takes_the_answer_and_only_one_does(launch, redis_url):
    cluster = {"REDIS_URL": redis_url, "PI_CLUSTER_REDIS_KEY_PREFIX": fresh()}
    sessions = [Session(launch(SETTINGS, **cluster), id="shared") for _ in range(2)]
    [request] = waiting(sessions[0].run(COUNT, COUNT))
    responses = list(pool.map(lambda each: post_answers(each, answer(request, "allow")), sessions * 10))
    [winner] = [response for response in responses if response.status_code == 200]
    [request] = waiting(Stream(winner).finish())
    sessions[0].node.kill()
    assert (respond(sessions[1], answer(request, "allow")).answer, times_run(sessions[1])) == ("ok", 2)
