"""The checks of a trial accept what is allowed, and report what is not."""

from collections import Counter
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from tests.chaos import promises
from tests.chaos.clients import Answer, Prompt
from tests.chaos.history import Fault, History
from tests.chaos.probes import Probe, Upload

HISTORY = History(
    [Fault("fill disk", 100, 105), Fault("freeze disk", 200, 205), Fault("kill node", 300, 305, node=1)]
)
FULL, FROZEN, KILLED, CALM = 102, 202, 302, 400  # moments in that history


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
    ("failure", "sent_at", "allowed"),
    [("WORKSPACE_SNAPSHOT_FAILED", "6", True), ("WORKSPACE_SNAPSHOT_FAILED", "4", False), (None, "6", False)],
)
def test_only_a_run_that_ends_a_hold_passes_the_queue(failure, sent_at, allowed):
    accepted = [SimpleNamespace(text=text, mode="FOLLOWUP") for text in "abc"]
    runs = [
        {"id": "1", "failureType": failure, "createdAt": "1", "endedAt": "5"},
        {"id": "2", "failureType": None, "createdAt": "2", "endedAt": "9"},
        {"id": "3", "failureType": None, "createdAt": sent_at, "endedAt": "8"},
    ]
    stored = SimpleNamespace(entries=user_entries("a:1 c:3 b:2"), runs=runs)
    found = promises.stored_in_order(accepted, stored.entries, promises.started_while_held(stored))
    assert (list(found) == []) is allowed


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


@pytest.mark.parametrize(
    ("seen", "allowed"),
    [
        ("run_completed resync run_completed", True),
        ("run_completed resync resync run_completed", True),
        ("run_completed run_completed", False),
        ("run_completed resync run_failed", False),
        ("run_completed resync message_delta", False),
        ("run_completed resync run_completed run_completed", False),
    ],
)
def test_what_may_follow_an_ending(seen, allowed):
    events = [{"name": name, "id": "1-0", "runId": "1", "data": {"of": name}} for name in seen.split()]
    assert (list(promises.nothing_follows_an_ending(events)) == []) is allowed


@pytest.mark.parametrize(
    ("status", "code", "at", "allowed"),
    [
        (200, None, CALM, True),
        (503, "disk_full", FULL, True),
        (413, "storage_limit", FULL, False),
        (413, "too_large", FULL, False),
        (503, "disk_full", 95, False),
        (503, "disk_full", 110, False),
        (503, "disk_full", FROZEN, False),
        (503, "unavailable", FULL, True),
        (503, "unavailable", FROZEN, True),
        (503, "unavailable", CALM, False),
        (None, None, KILLED, True),
        (None, None, CALM, False),
        (409, "session_busy", KILLED, True),
        (409, "session_busy", CALM, False),
        (500, "internal", FULL, False),
        (500, "internal", FROZEN, False),
    ],
)
def test_which_refusals_a_fault_explains(status, code, at, allowed):
    answers = [Answer(status, code, at, at + 1)]
    assert (list(promises.refusals_have_a_cause(answers, HISTORY)) == []) is allowed


@pytest.mark.parametrize(
    ("status", "allowed"),
    [(200, {"sent"}), (413, {404}), (409, {404}), (503, {"sent", 404}), (None, {"sent", 404})],
)
@pytest.mark.parametrize("found", ["sent", "other", 404, 500])
def test_what_an_upload_may_leave(status, allowed, found):
    uploads = [Upload("s", "a", "sent", Answer(status, None, FULL, FULL))]
    assert (list(promises.uploads_are_kept(uploads, {("s", "a"): found})) == []) is (found in allowed)


def timestamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


@pytest.mark.parametrize(
    ("error", "at", "ending", "log", "allowed"),
    [
        (None, FULL, "run_completed", ["line 1"], True),
        (None, FULL, "run_completed", [], False),
        (None, FULL, "run_failed", [], False),
        (None, FULL, "run_completed", ["line 1", "line 1"], False),
        (None, FULL, "run_completed", ["line 1", "lin"], False),
        ("No space", FULL, "run_completed", [], True),
        ("No space", FULL, "run_failed", [], True),
        ("No space", FULL, "run_completed", ["line 1"], False),
        ("No space", FULL, "run_failed", ["line 1"], False),
        ("No space", FROZEN, "run_completed", [], False),
        ("No space", CALM, "run_failed", [], False),
        ("Aborted: the run was stopped.", CALM, "run_failed", ["line 1"], True),
        ("Aborted: the run was stopped.", CALM, "run_completed", [], False),
    ],
)
def test_the_files_match_the_calls_that_succeeded(error, at, ending, log, allowed):
    entry = {"runId": "1", "createdAt": timestamp(at)}
    result = {"id": "b", "parentId": "a", "role": "tool", "isError": bool(error), "text": error or ""}
    stored = SimpleNamespace(log=log, entries=[entry | {"id": "a", "role": "assistant"}, entry | result])
    talk = SimpleNamespace(prompts=[Prompt("", "", ["line 1"], run_id="1", events=[{"name": ending}])])
    assert (list(promises.effects_show_once(talk, stored, Counter(), HISTORY)) == []) is allowed


@pytest.mark.parametrize(("at", "allowed"), [(FULL, True), (FROZEN, False), (CALM, False)])
def test_only_a_full_disk_explains_a_failed_snapshot(at, allowed):
    data = {"status": "FAILED", "failureType": "WORKSPACE_SNAPSHOT_FAILED"}
    prompt = Prompt("", "", [], events=[{"name": "run_failed", "id": "1-0", "data": data}])
    run = data | {"terminalEventId": "1-0", "startedAt": timestamp(at), "endedAt": timestamp(at + 1)}
    assert (list(promises.one_ending(prompt, run, HISTORY)) == []) is allowed


@pytest.mark.parametrize(
    ("node", "status", "at", "allowed"),
    [
        (0, 200, FROZEN, True),
        (0, None, FROZEN, False),
        (0, 503, FULL, False),
        (1, None, KILLED, True),
        (0, None, KILLED, False),
        (1, None, CALM, False),
    ],
)
def test_when_liveness_may_fail(node, status, at, allowed):
    probes = [Probe(node, Answer(status, None, at, at + 3))]
    assert (list(promises.liveness_answers(probes, HISTORY)) == []) is allowed


@pytest.mark.parametrize(
    ("sent", "code", "allowed"),
    [("SIGTERM", 0, True), ("SIGTERM", 1, False), (None, 0, False), (None, -7, False)],
)
def test_how_a_node_may_exit(sent, code, allowed):
    assert (list(promises.no_node_dies([(sent, code)])) == []) is allowed


def test_new_work_must_succeed_on_every_node():
    assert list(promises.new_work_succeeds(["again", "again"])) == []
    assert len(list(promises.new_work_succeeds(["again", "No space left on device"]))) == 1
