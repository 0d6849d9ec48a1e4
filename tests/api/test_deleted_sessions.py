"""A deleted session leaves no text in the database, and a repeated request does not bring it back."""

import pytest

from tests.support.api import Session, Stream, bash, fresh, script
from tests.support.scenes import busy, error, own_tenant, queue, spawn, stop, texts, url


def delete(session):
    assert session.http.delete(url(session)).status_code == 204


def shut_down(node):
    node.process.terminate()
    assert node.process.wait(30) == 0


def words_on_disk(node, *words):
    stored = b"".join(file.read_bytes() for file in node.cwd.glob(".delphi/delphi.db*"))
    return [word for word in words if word.encode() in stored]


@pytest.mark.parametrize("restart", [False, True], ids=["at-once", "after-a-restart"])
def test_no_text_of_a_deleted_session_stays_in_the_database_files(launch, restart):
    session = Session(node := launch())
    kept = Session(node)
    session.say("GONE-SHORT", name="GONE-NAME", systemPrompt="GONE-SYSTEM " * 500)
    kept.say("KEPT-TEXT")
    session.say("GONE-LONG " * 30_000, headers={"Idempotency-Key": fresh()})
    session.run(bash("echo GONE-RESULT"), spawn({"text": "GONE-SUBAGENT"}), {"text": "GONE-ANSWER"})
    run = busy(session)
    stop(session, queue(session, {"text": "GONE-WITHDRAWN"}))
    stop(session, run)
    session.command("steer", "GONE-STEER " * 1000)
    if restart:
        shut_down(node)
        session = session.on(node := launch())
    delete(session)
    shut_down(node)
    kinds = "SHORT", "NAME", "SYSTEM", "LONG", "RESULT", "SUBAGENT", "ANSWER", "WITHDRAWN", "STEER"
    assert words_on_disk(node, "KEPT-TEXT", *(f"GONE-{kind}" for kind in kinds)) == ["KEPT-TEXT"]
    assert texts(kept.on(launch()), "user") == ["KEPT-TEXT"]


@pytest.mark.parametrize("route", ["/api/chat/stream", "/api/runs"])
@pytest.mark.parametrize("named", [True, False], ids=["named", "unnamed"])
def test_a_prompt_repeated_after_the_deletion_runs_nothing(node, llm, route, named):
    caller, tag = own_tenant(node), fresh()
    body = {"prompt": script({"text": "once"}, tag=tag), "sessionId": caller.id if named else None}

    def send(key):
        return caller.http.post(route, json=body, headers={"Idempotency-Key": key})

    def wait_for_the_run():
        [found] = caller.get("/api/sessions")
        [run] = caller.get(f"/api/sessions/{found['id']}/runs")
        assert caller.get(f"/api/runs/{run['id']}", wait=30)["finalText"] == "once"
        return Session(node, caller.tenant, id=found["id"])

    send("first").raise_for_status()
    delete(wait_for_the_run())
    assert [send("first").status_code for _ in range(2)] == [404, 404]
    assert (caller.get("/api/sessions"), len(llm.requests(tag))) == ([], 1)
    send("second").raise_for_status()
    wait_for_the_run()
    assert len(llm.requests(tag)) == 2


@pytest.mark.parametrize("mode", ["REJECT", "FOLLOWUP", "INTERRUPT", "STEER"])
def test_a_repeat_does_not_reach_a_new_session_with_the_same_id(session, mode):
    key = {"Idempotency-Key": fresh()}
    session.say("old", headers=key, queueMode=mode)
    delete(session)
    run = busy(session)
    assert session.post(key, prompt="old", queueMode=mode).status_code == 404
    stop(session, run)
    assert error(session.post(key, prompt="old", queueMode=mode)) == (404, "not_found")
    session.run(headers={"Idempotency-Key": fresh()})
    assert texts(session, "user")[1:] == [script()]


@pytest.mark.parametrize("mode", ["FOLLOWUP", "STEER", "DROP"])
def test_a_prompt_that_found_the_session_busy_is_not_repeated_after_the_deletion(session, mode):
    run, key = busy(session), {"Idempotency-Key": fresh()}
    first = Stream(session.post(key, prompt=script(), queueMode=mode))
    first.until("queue_updated")
    stop(session, run)
    first.finish()
    delete(session)
    assert session.post(key, prompt=script(), queueMode=mode).status_code == 404
    assert session.http.get(url(session)).status_code == 404


def test_a_repeat_is_still_refused_after_a_restart(launch):
    session, key = Session(node := launch()), {"Idempotency-Key": fresh()}
    session.say("old", headers=key)
    delete(session)
    node.kill()
    assert session.on(launch()).post(key, prompt="old").status_code == 404
