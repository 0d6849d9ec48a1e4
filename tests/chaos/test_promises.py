"""The checks of a trial accept what is allowed, and report what is not."""

from types import SimpleNamespace

import pytest

from tests.chaos import promises


def user_entries(stored):
    """From "a:1 b:1 c:2": the texts a, b and c, stored by the runs 1 and 2."""
    pairs = [each.split(":") for each in stored.split()]
    return [
        {"id": text, "type": "message", "role": "user", "text": text, "runId": run} for text, run in pairs
    ]


@pytest.mark.parametrize(
    ("modes", "stored", "allowed"),
    [
        ("REJECT STEER INTERRUPT", "a:1 b:2 c:2", True),
        ("REJECT STEER INTERRUPT", "a:1 c:2 b:2", False),
        ("REJECT STEER REJECT", "a:1 c:2 b:2", False),
        ("REJECT STEER STEER", "a:1 c:1 b:1", False),
        ("REJECT FOLLOWUP STEER", "a:1 c:1 b:2", True),
        ("REJECT FOLLOWUP STEER", "a:1 b:2 c:2", True),
        ("REJECT FOLLOWUP STEER", "a:1 c:2 b:2", False),
        ("REJECT FOLLOWUP INTERRUPT", "a:1 c:3 b:2", True),
        ("REJECT FOLLOWUP FOLLOWUP", "a:1 c:3 b:2", False),
        ("REJECT FOLLOWUP FOLLOWUP", "a:1 c:3", True),
        ("REJECT INTERRUPT INTERRUPT", "a:1 c:3 b:2", False),
        ("REJECT INTERRUPT", "b:2 a:1", False),
    ],
)
def test_the_stored_order(modes, stored, allowed):
    accepted = [SimpleNamespace(text="abc"[n], mode=mode) for n, mode in enumerate(modes.split())]
    assert (list(promises.stored_in_order(accepted, user_entries(stored))) == []) is allowed


@pytest.mark.parametrize(
    ("requests", "allowed"), [("a abc", True), ("a acb abc", False), ("ac abc", False), ("a ab", False)]
)
def test_the_order_that_the_model_gets(requests, allowed):
    stored = SimpleNamespace(entries=user_entries("a:1 b:1 c:2"), runs=[{"status": "COMPLETED"}])
    served = [{"texts": list(texts)} for texts in requests.split()]
    assert (list(promises.sent_as_stored(stored, served)) == []) is allowed


def usage_violations(replies, billed, *, resumes=0, of_run=None, requests=1, of_reply=100):
    """One run, for which the model served two replies with 100 tokens in and 100 out."""

    def usage(tokens):
        return {"inputTokens": tokens, "outputTokens": tokens}

    stored = SimpleNamespace(
        entries=[{"role": "assistant", "stopReason": each, "usage": usage(of_reply)} for each in replies],
        runs=[{"resumes": resumes, "startedAt": "today", "usage": usage(of_run or billed)}],
        usage=[{"totalInputTokens": billed, "totalOutputTokens": billed, "totalRequests": requests}],
    )
    return list(promises.usage_adds_up(stored, [{"usage": [100, 100]}] * 2))


@pytest.mark.parametrize(
    ("replies", "billed", "more", "allowed"),
    [
        ("toolUse stop", 200, {}, True),
        ("toolUse stop", 199, {}, False),
        ("toolUse stop", 300, {}, False),
        ("toolUse stop", 200, {"requests": 2}, False),
        ("toolUse stop", 200, {"of_reply": 99}, False),
        ("stop", 100, {}, False),
        ("toolUse aborted", 130, {}, True),
        ("toolUse aborted", 160, {"of_run": 130}, False),
        ("stop", 100, {"resumes": 1}, True),
        ("stop", 200, {"resumes": 1, "of_run": 100}, True),
        ("stop", 99, {"resumes": 1}, False),
        ("stop", 201, {"resumes": 1}, False),
    ],
)
def test_usage(replies, billed, more, allowed):
    assert (usage_violations(replies.split(), billed, **more) == []) is allowed


@pytest.mark.parametrize(
    ("seen", "allowed"),
    [
        ("a 1 b 2 c 3", True),
        ("a 1 resync c 3", True),
        ("resync c 3", True),
        ("a 1 resync", True),
        ("a 1 c 3", False),
        ("c 3", False),
        ("a 1 b 2", False),
        ("a 1 b c 3", False),
        ("resync a 1 c 3", False),
    ],
)
def test_what_a_watcher_may_miss(seen, allowed):
    """A letter is the end of a run's only message, and a digit is the end of that run."""
    entries = user_entries("a:1 b:2 c:3")
    events = {"resync": {"name": "resync", "id": None, "runId": None, "data": {}}}
    for entry in entries:
        envelope, data = {"id": "1-0", "runId": entry["runId"]}, {"entryId": entry["id"], "role": "user"}
        events[entry["id"]] = {**envelope, "name": "message_end", "data": data}
        events[entry["runId"]] = {**envelope, "name": "run_completed", "data": {}}
    stored = SimpleNamespace(entries=entries, runs=[{"id": run} for run in "321"])
    found = promises.watcher_misses_nothing([events[word] for word in seen.split()], stored)
    assert (list(found) == []) is allowed
