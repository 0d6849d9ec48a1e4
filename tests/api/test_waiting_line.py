"""At a tenant's limit, accepted runs get the free slots in turn, ahead of new prompts."""

import pytest

from tests.support.api import Session, eventually, fresh
from tests.support.lines import ONE_SLOT, Waiter, starting_order
from tests.support.scenes import audited, busy, error, queue, stop, texts, url
from tests.support.servers import running_delphi


@pytest.fixture(scope="module")
def narrow_node(tmp_path_factory, model_process):
    with running_delphi(tmp_path_factory.mktemp("narrow"), model_process, ONE_SLOT) as server:
        yield server


@pytest.fixture
def holder(narrow_node, llm):
    """The session that takes the only slot of a tenant of its own."""
    return Session(narrow_node, fresh())


def waiters_beside(holder, count):
    return [Waiter(holder.node, holder.tenant) for _ in range(count)]


def test_answered_runs_start_in_the_order_of_their_answers(holder):
    waiters, run, order = waiters_beside(holder, 5), busy(holder), [3, 0, 4, 2, 1]
    for index in order:
        waiters[index].answer()
    stop(holder, run)
    assert starting_order(waiters) == order


def test_queued_and_answered_runs_share_one_line(holder):
    waiters, run = waiters_beside(holder, 4), busy(holder)
    waiters[2].give_way_to_a_follow_up()
    waiters[0].answer()
    waiters[3].give_way_to_a_follow_up()
    waiters[1].answer()
    stop(holder, run)
    assert starting_order(waiters) == [2, 0, 3, 1]


@pytest.mark.parametrize("join", [Waiter.answer, Waiter.give_way_to_a_follow_up])
def test_a_new_prompt_cannot_take_a_freed_slot_from_the_line(holder, join):
    waiters, run = waiters_beside(holder, 2), busy(holder)
    for waiter in waiters:
        join(waiter)
    stop(holder, run)
    for waiter in waiters:
        assert holder.run().last.get("reason") == "CONCURRENT_SESSIONS"
        assert error(holder.http.post("/api/runs", json={"prompt": "hi"})) == (429, "concurrent_sessions")
        eventually(lambda waiter=waiter: waiter.status() == "RUNNING")
        waiter.abort()
    assert eventually(lambda: holder.run().last.get("finalText")) == "ok"


def test_a_session_cannot_keep_its_slot_with_follow_ups(holder):
    [waiter], run = waiters_beside(holder, 1), busy(holder)
    waiter.answer()
    newer = queue(holder, {"text": "newer"})
    stop(holder, run)
    eventually(lambda: waiter.status() == "RUNNING")
    assert holder.get(f"/api/runs/{newer.run_id}")["status"] == "QUEUED"
    waiter.abort()
    assert newer.finish().answer == "newer"


def test_an_aborted_run_leaves_the_line(holder):
    waiters, run = waiters_beside(holder, 5), busy(holder)
    for waiter in reversed(waiters):
        waiter.answer()
    for index in 4, 2:
        waiters.pop(index).abort()
    stop(holder, run)
    assert starting_order(waiters) == [2, 1, 0]


@pytest.mark.parametrize("join", [Waiter.answer, Waiter.give_way_to_a_follow_up])
def test_a_line_that_aborts_have_emptied_refuses_nobody(holder, join):
    [waiter], run = waiters_beside(holder, 1), busy(holder)
    join(waiter)
    waiter.abort()
    stop(holder, run)
    assert holder.run().answer == "ok"


def test_a_line_holds_up_no_other_tenant(holder):
    [waiter], stranger = waiters_beside(holder, 1), Waiter(holder.node, fresh())
    run = busy(holder)
    waiter.answer()
    assert Session(holder.node, fresh()).say("hi").answer == "ok"
    stranger.answer()
    assert starting_order([stranger]) == [0]
    stop(holder, run)
    assert starting_order([waiter]) == [0]


def in_line_after_an_interrupt(holder):
    """A session whose interrupt waits for the slot, with the run that has the slot."""
    [waiter], run = waiters_beside(holder, 1), busy(holder)
    session = waiter.session
    interrupt = queue(session, {"text": "older"}, queueMode="INTERRUPT")
    eventually(lambda: not session.get(url(session))["activeRunId"])
    return session, interrupt, run


def test_the_newest_interrupt_has_the_last_word(holder):
    session, older, run = in_line_after_an_interrupt(holder)
    newer = queue(session, {"text": "newer"}, queueMode="INTERRUPT")
    assert older.finish().last["status"] == "ABORTED"
    stop(holder, run)
    assert newer.finish().answer == "newer"
    first, second = texts(session, "user")[-2:]
    assert ("older" in first, "newer" in second) == (True, True)
    assert audited(session, "run_resumed") == []


def test_a_plain_abort_stops_a_run_that_waits_in_line(holder):
    session, waiting, run = in_line_after_an_interrupt(holder)
    ack = session.command("abort").last
    assert (ack["applied"], ack["runId"]) == (True, waiting.run_id)
    assert waiting.finish().last["status"] == "ABORTED"
    stop(holder, run)
