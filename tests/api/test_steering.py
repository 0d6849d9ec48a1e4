"""The order of steers among prompts, and what becomes of a steer that no run has taken yet."""

import json
from datetime import datetime

import pytest

from tests.support.api import Session, Stream, call, eventually, fresh, script, slow
from tests.support.scenes import busy, conversation, head, next_request, queue, seen, stop, texts, url


def steer(session, text):
    return session.command("steer", text).last


def steer_by_mode(session, text):
    return session.say(text, queueMode="STEER").last


def ask(session, text, **body):
    """A prompt with a script of its own, since the model would otherwise play an aborted run's again."""
    assert session.run({"text": text}, **body).answer == text


def follow_up(session, text):
    return queue(session, {"text": text})


def pending(session):
    return [each["text"] for each in session.get(url(session))["pendingSteers"]]


def withdraw(session, steer_id):
    return session.command("abort", steerId=steer_id).last["applied"]


def plain(text):
    if not text.startswith("@script "):
        return text
    steps = json.loads(text.removeprefix("@script "))["steps"]
    return steps[0].get("text") if steps else None


def order(session, llm):
    """The user's texts, those of `ask` and `follow_up` too. They must be stored as the model gets them."""
    sent = [text for role, text in conversation(next_request(session, llm)) if role == "user"]
    assert sent == texts(session, "user")
    return [found for text in sent[:-1] if (found := plain(text))]


@pytest.mark.parametrize("send", [steer, steer_by_mode])
def test_steers_come_before_a_newer_interrupt(session, llm, send):
    busy(session)
    send(session, "one")
    send(session, "two")
    ask(session, "three", queueMode="INTERRUPT")
    assert order(session, llm) == ["one", "two", "three"]


@pytest.mark.parametrize("body", [{}, {"command": "continue"}, {"queueMode": "STEER"}], ids=str)
def test_a_steer_comes_before_the_prompt_that_follows_an_abort(session, llm, body):
    run = busy(session)
    steer(session, "older")
    stop(session, run)
    ask(session, "newer", **body)
    assert order(session, llm) == ["older", "newer"]


def test_a_steer_on_an_idle_session_comes_before_the_next_prompt(session, llm):
    session.say("one")
    steer(session, "two")
    run = session.say("three")
    assert order(session, llm) == ["one", "two", "three"]
    assert [said["text"] for said in run.data("message_end")] == ["two", "three", "ok"]


def test_a_steer_for_a_waiting_run_comes_before_an_interrupt(session, llm):
    session.run(call("locate"), tools=[{"name": "locate"}])
    steer(session, "older")
    ask(session, "newer", queueMode="INTERRUPT")
    assert order(session, llm) == ["older", "newer"]


def test_steers_of_an_aborted_run_keep_their_places_around_a_queued_prompt(session, llm):
    run = busy(session)
    steer(session, "one")
    queued = follow_up(session, "two")
    steer(session, "three")
    stop(session, run)
    queued.finish()
    assert order(session, llm) == ["one", "two", "three"]


def test_an_interrupt_passes_the_queue_but_not_a_steer(session, llm):
    busy(session)
    steer(session, "steer")
    queued = follow_up(session, "queued")
    ask(session, "interrupt", queueMode="INTERRUPT")
    queued.finish()
    assert order(session, llm) == ["steer", "interrupt", "queued"]


def test_the_active_run_takes_a_steer_ahead_of_an_older_queued_prompt(session, llm):
    run = session.run(call("locate"), tools=[{"name": "locate"}])
    queued = follow_up(session, "queued")
    steer(session, "steer")
    [request] = run.data("input_required")[0]["requests"]
    session.command("respond", responses=[{"toolCallId": request["toolCallId"], "result": "Oslo"}])
    queued.finish()
    assert order(session, llm) == ["steer", "queued"]


def test_a_steer_outlives_a_withdrawn_prompt(session, llm):
    run = busy(session)
    withdrawn = queue(session)
    steer(session, "older")
    stop(session, withdrawn)
    stop(session, run)
    ask(session, "newer")
    assert order(session, llm) == ["older", "newer"]


def test_a_session_lists_its_pending_steers_until_a_run_takes_them(furnished):
    session = Session(furnished, "open")
    run = busy(session)
    assert pending(session) == []
    colleague = Session(furnished, "open", "user-2", session.id)
    acks = steer(session, "one"), steer_by_mode(colleague, "two")
    listed = session.get(url(session))["pendingSteers"]
    times = [datetime.fromisoformat(each.pop("createdAt")) for each in listed]
    assert listed == [
        {"id": acks[0]["steerId"], "text": "one", "userId": "user-1"},
        {"id": acks[1]["steerId"], "text": "two", "userId": "user-2"},
    ]
    assert (listed[0]["id"] != listed[1]["id"], times) == (True, sorted(times))
    stop(session, run)
    ask(session, "three")
    assert pending(session) == []


@pytest.mark.parametrize("body", [{"command": "steer"}, {"queueMode": "STEER"}], ids=str)
def test_a_repeated_steer_gets_the_same_id(session, body):
    run, key = busy(session), {"Idempotency-Key": fresh()}
    first, again = (session.say("once", headers=key, **body).last for _ in range(2))
    assert (again["steerId"], pending(session)) == (first["steerId"], ["once"])
    stop(session, run)


@pytest.mark.parametrize("send", [steer, steer_by_mode])
def test_withdrawing_a_steer_leaves_the_run_and_the_other_steers(session, llm, send):
    run = busy(session)
    ids = [send(session, text)["steerId"] for text in ("one", "two", "three")]
    assert [withdraw(session, ids[1]) for _ in range(2)] == [True, False]
    assert pending(session) == ["one", "three"]
    assert session.get(f"/api/runs/{run.run_id}")["status"] == "RUNNING"
    stop(session, run)
    assert order(session, llm) == ["one", "three"]


def test_a_steer_can_be_withdrawn_from_an_idle_session(session, llm):
    session.say("hi")
    assert withdraw(session, steer(session, "never mind")["steerId"]) is True
    assert order(session, llm) == ["hi"]


def test_a_steer_that_was_taken_cannot_be_withdrawn(session, llm):
    session.say("hi")
    tag = fresh()
    steer_id = steer(session, script(slow(100), tag=tag))["steerId"]
    run = Stream(session.post(command="continue"))
    run.until("run_started")
    eventually(lambda: llm.requests(tag))
    assert withdraw(session, steer_id) is False
    stop(session, run)


def test_withdrawing_an_unknown_steer_stops_nothing(session):
    run = busy(session)
    assert withdraw(session, "steer_unknown") is False
    stop(session, run)


def test_a_steer_cannot_be_withdrawn_through_another_session(session, node):
    other = Session(node)
    for each in session, other:
        each.say("hi")
    assert withdraw(other, steer(session, "kept")["steerId"]) is False
    assert pending(session) == ["kept"]


def test_navigate_leaves_pending_steers_on_the_old_branch(session, llm):
    session.say("one")
    target = head(session)
    session.say("two")
    left = head(session)
    steer(session, "steer-a")
    steer(session, "steer-b")
    session.command("navigate", entryId=target)
    assert order(session, llm) == ["one"]
    assert pending(session) == []
    tree = {entry["text"]: entry for entry in session.get(url(session, "/entries"), tree="true")}
    assert (tree["steer-a"]["parentId"], tree["steer-b"]["parentId"]) == (left, tree["steer-a"]["id"])
    session.command("navigate", entryId=tree["steer-b"]["id"])
    assert order(session, llm) == ["one", "two", "steer-a", "steer-b"]


def test_a_refused_navigate_keeps_the_steers_pending(session):
    session.say("hi")
    steer(session, "kept")
    assert session.post(command="navigate", commandArgs={"entryId": "absent"}).is_client_error
    assert pending(session) == ["kept"]


def test_a_fork_does_not_get_pending_steers(session, node, llm):
    session.say("hi")
    steer(session, "only here")
    fork = Session(node, id=session.command("fork").last["forkSessionId"])
    assert "only here" not in seen(fork, llm)
    assert (pending(fork), pending(session)) == ([], ["only here"])


def test_an_empty_steer_id_does_not_stop_the_run(session):
    run = busy(session)
    assert session.post(command="abort", commandArgs={"steerId": ""}).status_code == 400
    stop(session, run)
