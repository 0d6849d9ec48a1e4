"""What the model is told about a reply that the user stopped."""

import pytest

from tests.support.api import Session, Stream, call, eventually, fresh
from tests.support.scenes import conversation, next_request, stop, texts

NOTE = "[This reply was stopped here and was not finished.]"
HALF = {"chunks": ["The first half", " and the second"], "gap": 100}

on_both_apis = pytest.mark.parametrize("model", ["claude", "gpt"])


def half_answered(session, *earlier_steps, **body):
    run = session.start(*earlier_steps, HALF, **body)
    run.until("message_delta")
    return run


def between_the_prompts(request):
    """The roles and words between the first and the last user message, however they are split in blocks."""
    first, *between, last = conversation(request)
    assert (first[0], last[0]) == ("user", "user")
    return [(role, word) for role, text in between for word in text.split()]


def said(role, text):
    return [(role, word) for word in text.split()]


STOPPED = said("assistant", f"The first half {NOTE}")


@on_both_apis
def test_the_model_gets_the_streamed_text_and_a_note(session, llm, model):
    stop(session, half_answered(session, modelId=model))
    assert between_the_prompts(next_request(session, llm)) == STOPPED
    assert texts(session, "assistant")[0] == "The first half"


@on_both_apis
def test_an_interrupt_leaves_the_same_note(session, llm, model):
    half_answered(session, modelId=model)
    assert between_the_prompts(next_request(session, llm, queueMode="INTERRUPT")) == STOPPED


@on_both_apis
def test_the_note_stands_alone_if_nothing_was_streamed(session, llm, model):
    run = session.start({"wait": 100}, tag=(tag := fresh()), modelId=model)
    run.until("run_started")
    eventually(lambda: llm.requests(tag))
    stop(session, run)
    assert conversation(next_request(session, llm))[1:-1] == [("assistant", NOTE)]


@on_both_apis
def test_a_reply_that_follows_a_tool_call_gets_the_note_too(session, llm, model):
    stop(session, half_answered(session, call("ls"), modelId=model))
    assert between_the_prompts(next_request(session, llm)) == STOPPED


def test_the_note_comes_before_a_pending_steer(session, llm):
    run = half_answered(session)
    session.command("steer", "use tabs")
    stop(session, run)
    assert between_the_prompts(next_request(session, llm)) == STOPPED + said("user", "use tabs")


def test_each_stop_keeps_its_note_in_later_requests_and_in_a_fork(session, node, llm):
    for _ in range(2):
        stop(session, half_answered(session))
    session.run()
    fork = Session(node, id=session.command("fork").last["forkSessionId"])
    for each in session, fork:
        assert sum(text.count(NOTE) for _, text in conversation(next_request(each, llm))) == 2


def test_a_reply_that_failed_is_not_called_stopped(session, llm):
    assert session.run({"fail": [401]}, tag=fresh()).last["failureType"] == "MODEL_ERROR"
    assert between_the_prompts(next_request(session, llm)) == []


@on_both_apis
def test_continue_asks_the_model_again_after_an_abort(session, llm, model):
    run = session.start(HALF, HALF, tag=(tag := fresh()), modelId=model)
    run.until("message_delta")
    stop(session, run)
    again = Stream(session.post(command="continue"))
    again.until("message_delta")
    _, second = llm.requests(tag)
    assert second["messages"][-1]["role"] == "user"
    stop(session, again)


def test_the_estimated_usage_of_a_stopped_reply_includes_the_system_prompt(session):
    run = half_answered(session, modelId="gpt", systemPrompt="word " * 20_000)
    stop(session, run)
    assert 25_000 < run.last["usage"]["inputTokens"] < 30_000
