"""Queue modes, steering, and idempotency keys."""

import pytest

from tests.support.api import Session, Stream, fresh, pool, slow
from tests.support.scenes import (
    busy,
    error,
    everything,
    head,
    own_tenant,
    queue,
    seen,
    stop,
    texts,
    url,
)


def key():
    return {"Idempotency-Key": fresh()}


def send(session, headers, name, **args):
    return Stream(session.post(headers, command=name, commandArgs=args)).finish().last


@pytest.mark.parametrize("mode", ["reject", "FollowUp", "INTERRUPT", "steer", "Drop"])
def test_every_mode_runs_at_once_on_an_idle_session(session, mode):
    run = session.say("hi", queueMode=mode)
    assert (run.names[0], run.answer) == ("run_started", "ok")


def test_a_busy_session_refuses_and_stays_as_it_was(session):
    session.upload("a", b"1")
    run = busy(session)
    before = everything(session)
    rejected = session.say("second", name="renamed", modelId="gpt")
    assert (rejected.names, rejected.last["reason"]) == (["quota_rejected"], "SESSION_BUSY")
    dropped = session.say("third", queueMode="DROP", name="renamed")
    assert (dropped.names, dropped.last["applied"]) == (["queue_updated", "ack"], False)
    assert dropped.events[0]["data"] == {"decision": "DROPPED", "queueSize": 0, "activeRunId": run.run_id}
    for response in (
        session.post(command="compact"),
        session.post(command="fork"),
        session.post(command="navigate", commandArgs={"entryId": head(session)}),
        session.http.put(url(session, "/files/b"), content=b"2"),
        session.http.put(url(session, "/workspace.tar.gz"), content=b""),
        session.http.delete(url(session, "/files/a")),
        session.http.delete(url(session)),
    ):
        assert error(response) == (409, "session_busy")
    assert everything(session) == before
    stop(session, run)


def test_twenty_follow_ups_wait_in_order_and_can_be_withdrawn(session):
    run = busy(session)
    waiting = [queue(session, {"text": f"a{n}"}) for n in range(20)]
    assert [w.events[0]["data"]["queueSize"] for w in waiting] == list(range(1, 21))
    assert session.get(url(session))["queuedRunIds"] == [w.run_id for w in waiting]
    assert session.say("one more", queueMode="FOLLOWUP").last["reason"] == "QUEUE_FULL"

    withdrawn = waiting.pop(7)
    stop(session, withdrawn)
    assert withdrawn.names == ["queue_updated", "run_failed"]
    assert session.get(f"/api/runs/{run.run_id}")["status"] == "RUNNING"
    waiting.append(queue(session, {"text": "a20"}))
    stop(session, run)
    expected = [f"a{n}" for n in range(21) if n != 7]
    assert [w.finish().answer for w in waiting] == texts(session, "assistant")[1:] == expected
    assert all({event["runId"] for event in w.events} == {w.run_id} for w in waiting)
    assert len(texts(session, "user")) == 21


def test_interrupt_aborts_and_goes_first(session):
    run = busy(session)
    later = queue(session, {"text": "later"})
    assert session.run({"text": "now"}, queueMode="INTERRUPT").answer == "now"
    assert (run.finish().last["status"], later.finish().answer) == ("ABORTED", "later")
    assert texts(session, "assistant")[1:] == ["now", "later"]


def test_a_queued_runs_options_apply_from_its_turn(session):
    run = busy(session)
    stop(session, queue(session, {}, modelId="tiny", name="withdrawn"))
    later = queue(session, {"text": "later"}, modelId="gpt")
    assert session.get(url(session))["modelId"] is None
    stop(session, run)
    later.finish()
    assert session.messages()[-1]["model"] == "gpt"
    assert session.get(url(session))["name"] is None


def test_of_many_prompts_at_once_one_runs(session):
    runs = list(pool.map(lambda n: session.start(slow(100)), range(8)))
    firsts = [next(run.unread)["name"] for run in runs]
    assert sorted(firsts) == ["quota_rejected"] * 7 + ["run_started"]
    stop(session, runs[firsts.index("run_started")])
    assert len(session.get(url(session, "/runs"))) == 1


def test_many_follow_ups_at_once_all_run(session):
    runs = pool.map(lambda n: session.run({"text": f"a{n}"}, queueMode="FOLLOWUP"), range(12))
    assert [run.answer for run in runs] == [f"a{n}" for n in range(12)]
    assert [m["role"] for m in session.messages()] == ["user", "assistant"] * 12


def test_a_steer_outlives_the_abort_of_its_run(session, llm):
    run = busy(session)
    steered = session.say("use tabs", queueMode="STEER")
    assert (steered.names, steered.last["applied"]) == (["queue_updated", "ack"], True)
    assert steered.events[0]["data"] == {"decision": "STEERED", "queueSize": 0, "activeRunId": run.run_id}
    stop(session, run)
    assert seen(session, llm).count("use tabs") == 1
    assert texts(session, "user").count("use tabs") == 1


def test_steers_on_an_idle_session_wait_for_the_next_run(session):
    session.say("hi")
    for text in ("one", "two"):
        assert session.command("steer", text).last["applied"] is True
    assert len(session.get(url(session, "/runs"))) == 1
    assert session.command("continue").answer == "ok"
    assert texts(session, "user") == ["hi", "one", "two"]


def test_waiting_steers_are_bounded(session):
    session.say("hi")
    assert session.command("steer", "x" * 4_000_000).last["applied"] is True
    assert session.command("steer", "x" * 4_000_000).last["reason"] == "QUEUE_FULL"


def test_a_repeat_attaches_to_the_first_run(session):
    headers = key()
    first = busy(session, headers=headers)
    again = busy(session, headers=headers)
    stop(session, first)
    late = session.run(slow(100), headers=headers)
    assert first.events == again.finish().events == late.events
    assert error(session.post(headers, prompt="another")) == (409, "idempotency_conflict")
    assert len(texts(session, "user")) == 1


@pytest.mark.parametrize("body", [{}, {"sessionId": None}, {"queueMode": "FOLLOWUP"}], ids=str)
def test_repeats_at_once_make_one_run(node, llm, body):
    session, headers = own_tenant(node), key()
    runs = list(pool.map(lambda _: session.run({"text": "once"}, headers=headers, **body), range(8)))
    assert {(run.run_id, run.answer) for run in runs} == {(runs[0].run_id, "once")}
    [found] = session.get("/api/sessions")
    assert len(session.get(f"/api/sessions/{found['id']}/runs")) == 1
    assert session.get("/api/usage/today")["totalRequests"] == 1


def test_a_repeat_neither_queues_nor_steers_twice(session):
    run, queued, steer = busy(session), key(), key()
    waiting = [queue(session, {"text": "later"}, headers=queued) for _ in range(2)]
    for _ in range(2):
        assert session.say("use tabs", queueMode="STEER", headers=steer).last["applied"] is True
    stop(session, run)
    assert waiting[0].finish().events == waiting[1].finish().events
    assert session.say("use tabs", queueMode="STEER", headers=steer).names == ["queue_updated", "ack"]
    assert len(texts(session, "user")) == 3


def test_a_key_belongs_to_one_tenant_and_user(node, llm):
    headers = key()
    callers = Session(node), Session(node, "rival"), Session(node, user="user-2")
    assert len({caller.say("hi", sessionId=None, headers=headers).run_id for caller in callers}) == 3


def test_a_refusal_does_not_use_up_a_key(session):
    run, headers = busy(session), key()
    assert error(session.post(headers, prompt="hi", modelId="absent"))[0] == 400
    assert session.run({"text": "now"}, headers=headers).last["reason"] == "SESSION_BUSY"
    stop(session, run)
    assert session.run({"text": "now"}, headers=headers).answer == "now"


def test_a_dropped_prompt_stays_dropped_under_its_key(session):
    run, headers = busy(session), key()
    first = session.say("dropped", queueMode="DROP", headers=headers)
    stop(session, run)
    repeat = session.say("dropped", queueMode="DROP", headers=headers)
    for each in (first, repeat):
        assert (each.data("queue_updated")[0]["decision"], each.last["applied"]) == ("DROPPED", False)
    assert [found["id"] for found in session.get(url(session, "/runs"))] == [run.run_id]


def test_a_repeat_is_not_rate_limited(furnished):
    session, headers = Session(furnished, "hasty-keys"), key()
    assert [session.say("hi", headers=headers).answer for _ in range(4)] == ["ok"] * 4
    assert session.say("another").answer == "ok"


@pytest.mark.parametrize("running", [True, False])
def test_a_repeated_abort_spares_the_next_run(session, running):
    headers, first = key(), busy(session)
    if not running:
        stop(session, first)
    answer = send(session, headers, "abort")
    first.finish()
    second = busy(session)
    assert send(session, headers, "abort")["applied"] is answer["applied"] is running
    assert session.get(url(session))["activeRunId"] == second.run_id
    stop(session, second)


@pytest.mark.parametrize("command", ["fork", "navigate", "compact"])
def test_a_repeated_command_gives_its_first_answer_and_changes_nothing(node, llm, command):
    session, headers = own_tenant(node), key()
    session.say("one")
    args = {"navigate": {"entryId": head(session)}, "compact": {"keep": 0}}.get(command, {})
    session.say("two")
    first = send(session, headers, command, **args)
    session.say("three")
    before = everything(session), session.get("/api/sessions")
    assert send(session, headers, command, **args) == first
    assert (everything(session), session.get("/api/sessions")) == before


@pytest.mark.parametrize("command", ["steer", "fork", "compact"])
def test_repeats_of_a_command_at_once_take_effect_once(node, llm, command):
    session, headers = own_tenant(node), key()
    session.say("one")
    body = {"command": command, "prompt": "steered", "commandArgs": {"keep": 0}}
    acks = list(pool.map(lambda _: Stream(session.post(headers, **body)).finish().last, range(6)))
    assert (acks, acks[0]["applied"]) == ([acks[0]] * 6, True)
    session.say("two")
    assert len(session.get("/api/sessions")) == 1 + (command == "fork")
    assert len(session.get(url(session, "/entries"))) == 4 + (command != "fork")
