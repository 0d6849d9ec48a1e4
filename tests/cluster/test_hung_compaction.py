"""A `compact` whose model never answers can be stopped, as a run can."""

from contextlib import closing

import pytest

from tests.support.api import Session, Stream, pool
from tests.support.cluster import Relay
from tests.support.scenes import queue, seen, texts, url
from tests.support.servers import start_delphi


@pytest.fixture(params=["without-redis", "with-redis"])
def stage(request, tmp_path, llm, started):
    """A session, and the relay between its node and the model."""
    if request.param == "with-redis":
        yield request.getfixturevalue("there"), request.getfixturevalue("cluster").model
    else:
        with closing(Relay(llm.url)) as model:
            started.append(start_delphi(tmp_path, model))
            yield Session(started[-1]), model


def hung_compaction(session, model):
    """Returns a function that waits for the compaction's ack."""
    session.say("marker")
    model.pause()
    stream = Stream(session.post(command="compact", commandArgs={"keep": 0}))
    assert model.holding.wait(10)
    return lambda: pool.submit(stream.finish).result(10).last


def test_a_session_can_be_deleted_right_after_the_abort(stage):
    session, model = stage
    ack = hung_compaction(session, model)
    assert session.command("abort").last["applied"] is True
    assert session.http.delete(url(session)).status_code == 204
    assert ack()["applied"] is False


def test_a_session_can_be_prompted_right_after_the_abort(stage, llm):
    session, model = stage
    ack = hung_compaction(session, model)
    assert session.command("abort").last["applied"] is True
    run = session.start({"text": "free"})
    assert (next(run.unread)["name"], ack()["applied"]) == ("run_started", False)
    model.restore()
    assert run.finish().answer == "free"
    assert "marker" in seen(session, llm)
    assert session.command("abort").last["applied"] is False
    assert session.command("compact", keep=0).last["applied"] is True


def test_an_interrupt_stops_it(stage):
    session, model = stage
    ack = hung_compaction(session, model)
    run = session.start({"text": "urgent"}, queueMode="INTERRUPT")
    assert ack()["applied"] is False
    model.restore()
    assert run.finish().answer == "urgent"
    assert {entry["type"] for entry in session.get(url(session, "/entries"))} == {"message"}


def test_an_abort_on_another_node_stops_it(cluster, there, second_node):
    ack = hung_compaction(there, cluster.model)
    assert there.on(second_node).command("abort").last["applied"] is True
    assert ack()["applied"] is False
    assert there.http.delete(url(there)).status_code == 204


def test_an_interrupt_on_another_node_stops_it(cluster, there, second_node):
    ack = hung_compaction(there, cluster.model)
    run = there.on(second_node).start({"text": "urgent"}, queueMode="INTERRUPT")
    assert ack()["applied"] is False
    cluster.model.restore()
    assert run.finish().answer == "urgent"


def test_prompts_that_are_sent_meanwhile_keep_their_order(stage):
    session, model = stage
    ack = hung_compaction(session, model)
    runs = [queue(session, {"text": "one"}, queueMode="STEER"), queue(session, {"text": "two"})]
    model.restore()
    assert ack()["applied"] is True
    assert [run.finish().answer for run in runs] == ["one", "two"]
    assert texts(session, "assistant")[-2:] == ["one", "two"]


def test_a_steer_that_is_sent_meanwhile_comes_before_a_newer_interrupt(stage):
    session, model = stage
    ack = hung_compaction(session, model)
    older = queue(session, {"text": "older"}, queueMode="STEER")
    newer = queue(session, {"text": "newer"}, queueMode="INTERRUPT")
    assert ack()["applied"] is False
    model.restore()
    assert (older.finish().last["status"], newer.finish().answer) == ("ABORTED", "newer")
    first, second = texts(session, "user")[-2:]
    assert ("older" in first, "newer" in second) == (True, True)
