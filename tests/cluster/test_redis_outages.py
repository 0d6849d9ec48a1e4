"""Losing Redis loses old deltas and nothing else."""

import signal

import pytest

from tests.support.api import Session, bash, eventually, slow, words
from tests.support.cluster import actuator, on_both_stores, parts_down, queue, stored


@pytest.fixture(scope="module")
def cluster_settings():
    return {"quota": {"overrides": {"one-slot": {"max-concurrent-sessions": 1}}}}


@pytest.fixture
def here(second_node, there):
    return there.on(second_node)


def empty(redis):
    redis.admin.flushall()


def restart(redis):
    redis.kill()
    redis.start()


def positions(events):
    return [tuple(map(int, event["id"].split("-"))) for event in events if event["id"]]


@on_both_stores
@pytest.mark.parametrize("lose", [empty, restart])
def test_a_run_and_its_queue_survive_the_loss_of_the_data(cluster, here, there, lose):
    run = cluster.held_run(here, {**slow(1), **bash("echo 0 >> log")}, {"text": "done"})
    watcher = there.follow(run.run_id)
    waiting = [queue((here, there)[n % 2], bash(f"echo {n} >> log")) for n in (1, 2)]
    cluster.model.restore()
    watcher.until("message_delta")
    lose(cluster.redis)
    for stream in run, watcher:
        assert stream.finish().answer == "done"
        assert "resync" in stream.names
        assert positions(stream.events) == sorted(set(positions(stream.events)))
    assert [each.finish().answer for each in waiting] == ["ok", "ok"]
    assert there.file("log").text.split() == ["0", "1", "2"]
    assert cluster.redis.keys_without_expiry() == []


def test_an_owner_takes_its_lease_and_slot_again_with_a_higher_token(cluster, here, there):
    session = Session(here.node, "one-slot")
    run = cluster.held_run(session, {"text": "done"})
    key = cluster.lease_key(session)
    before = cluster.redis.admin.get(key)
    empty(cluster.redis)
    after = eventually(lambda: cluster.redis.admin.get(key))
    assert int(after.split()[0]) > int(before.split()[0])
    assert Session(there.node, "one-slot").say("hi").last["reason"] == "CONCURRENT_SESSIONS"
    cluster.model.restore()
    assert run.finish().answer == "done"
    assert (stored(session, run)["resumes"], stored(session, run)["nodeId"]) == (0, here.node.id)


def test_a_finished_runs_last_event_comes_from_the_store(cluster, here, there):
    run = here.run({"text": "kept"})
    here.run()  # its claim stores the id of the first run's last event
    empty(cluster.redis)
    for cursor in None, run.events[1]["id"]:
        replay = there.follow(run.run_id, after=cursor).finish()
        assert (replay.names, replay.events[-1]) == (["resync", "run_completed"], run.events[-1])


def test_while_it_is_away_new_runs_get_503_and_endings_wait(cluster, here, there):
    run = cluster.held_run(here, {"words": 5}, {"text": "steered"})
    waiting, withdrawn = queue(there, {"text": "next"}), queue(there)
    cluster.redis.kill()
    for response in Session(there.node).post(prompt="hi"), there.post(prompt="hi", queueMode="FOLLOWUP"):
        assert (response.status_code, response.json()["error"]) == (503, "unavailable")
    assert "coordinator" in parts_down(here.node)
    assert actuator(here.node, "health").status_code == 503
    assert actuator(here.node, "health/liveness").status_code == 200
    assert there.command("steer", "still heard").last["applied"] is True
    assert there.command("abort", runId=withdrawn.run_id).last["applied"] is True
    cluster.model.restore()
    eventually(lambda: stored(there, run)["status"] == "COMPLETED")
    assert (stored(there, run)["terminalEventId"], stored(there, waiting)["status"]) == (None, "QUEUED")
    cluster.mend()
    assert run.finish().names[-2:] == ["resync", "run_completed"]
    assert (waiting.finish().answer, withdrawn.finish().last["status"]) == ("next", "ABORTED")
    assert [m["text"] for m in there.messages()[1:4]] == [words(5), "still heard", "steered"]
    assert len(there.get(f"/api/sessions/{there.id}/runs")) == 3


def test_an_abort_reaches_the_owner_without_redis(cluster, here, there):
    run = here.start(slow(60))
    run.until("message_delta")
    cluster.redis.kill()
    assert there.command("abort").last["applied"] is True
    eventually(lambda: stored(there, run)["status"] == "ABORTED")
    cluster.mend()
    assert run.finish().last["status"] == "ABORTED"


def test_a_redis_that_hangs_counts_as_away(cluster, here, there):
    run = cluster.held_run(here, bash("echo once >> log"), {"text": "done"})
    cluster.redis.process.send_signal(signal.SIGSTOP)
    try:
        cluster.model.restore()
        assert Session(there.node).post(prompt="hi").status_code == 503
    finally:
        cluster.redis.process.send_signal(signal.SIGCONT)
    assert (run.finish().answer, there.file("log").text) == ("done", "once\n")
