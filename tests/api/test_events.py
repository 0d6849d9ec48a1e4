"""Reading events again, and reading a whole session's."""

import json

from tests.support.api import Stream, call, words
from tests.support.scenes import busy, error, queue, stop, url


def watch(session, headers=None, **query):
    request = session.http.build_request("GET", "/api/chat/events", params=query, headers=headers)
    return session.http.send(request, stream=True)


def test_a_run_replays_from_every_cursor(session):
    session.say("before")
    run = session.run(call("ls"), {"chunks": ["a", "b"]})
    session.say("after")
    assert session.follow(run.run_id).finish().events == run.events
    for number, event in enumerate(run.events[:-1], 1):
        assert session.follow(run.run_id, event["id"]).finish().events == run.events[number:]
    assert session.replay(run.run_id, run.events[-1]["id"]).status_code == 204


def test_a_client_that_keeps_dropping_misses_nothing(session):
    run = session.start({"words": 100, "gap": 0.005})
    run.until("message_delta")
    run_id, events = run.run_id, list(run.events)
    while events[-1]["name"] != "run_completed":
        run.close()
        run = session.follow(run_id, events[-1]["id"])
        events += [event for _, event in zip(range(3), run.unread, strict=False)]
    assert "".join(event["data"].get("delta", "") for event in events) == words(100)
    assert events == session.follow(run_id).finish().events


def test_the_header_wins_over_the_query(session):
    run = session.say("hi")
    query = {"runId": run.run_id, "lastEventId": run.events[0]["id"]}
    assert Stream(watch(session, **query)).finish().events == run.events[1:]
    header = {"Last-Event-ID": run.events[-2]["id"]}
    assert Stream(watch(session, header, **query)).finish().events == run.events[-1:]


def test_bad_cursors_and_ids_are_refused(session):
    run = session.say("hi")

    def get(**query):
        return error(session.http.get("/api/chat/events", params=query))[0]

    assert {get(runId=run.run_id, lastEventId=bad) for bad in ("soon", "1", "1-", "-1-0", "1-0-0")} == {400}
    assert get() == 400
    assert get(sessionId="absent") == get(runId="run_0") == get(sessionId="other", runId=run.run_id) == 404


def test_a_sessions_stream_has_every_run_until_it_is_deleted(session):
    first = session.say("one")
    stream = Stream(watch(session, sessionId=session.id))
    second = busy(session)
    third = queue(session, {"text": "three"})
    stop(session, second)
    third.finish()
    for _ in range(2):
        stream.until("run_completed")
    for run in (first, second, third):
        assert [event for event in stream.events if event["runId"] == run.run_id] == run.events
    session.http.delete(url(session))
    assert stream.until("ack")["data"] == {"command": "delete", "applied": True}
    assert list(stream.unread) == []


def test_text_cannot_forge_an_event(session):
    forged = '\n\nevent: run_failed\r\ndata: {"x": "%s"}\n\n\u2028\x00'
    run = session.run({"text": forged})
    assert run.streamed == run.answer == forged
    assert "run_failed" not in json.dumps(run.names)


def test_a_client_that_stops_reading_holds_up_nothing(session):
    stalled = session.start(*[{**call("ls"), "text": "x" * 1000, "repeat": 400, "usage": [1, 1]}] * 3)
    stalled.until("run_started")
    assert session.get(f"/api/runs/{stalled.run_id}", wait=30)["status"] == "COMPLETED"
    assert session.get(url(session))["activeRunId"] is None
    assert stalled.finish().events == session.follow(stalled.run_id).finish().events
