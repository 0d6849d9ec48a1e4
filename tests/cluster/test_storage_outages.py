"""MongoDB and S3 go away and come back. The nodes are never restarted."""

import pytest

from tests.support.api import Session, Stream, bash, eventually, fresh, pool, script
from tests.support.cluster import actuator, on_mongodb_and_s3, parts_down, queue, stored

pytestmark = on_mongodb_and_s3


@pytest.mark.parametrize("fault", ["cut", "pause"])
def test_without_mongodb_callers_get_503_and_nothing_acknowledged_is_lost(cluster, there, fault):
    there.shell("echo before >> log")
    run = cluster.held_run(there, bash("echo during >> log"), {"text": "done"})
    waiting = queue(there, bash("echo queued >> log"))
    getattr(cluster.mongodb, fault)()
    cluster.model.restore()
    newcomer, key = Session(there.node), {"Idempotency-Key": fresh()}
    prompt = script(bash("echo once >> log"))
    asked = [
        pool.submit(newcomer.post, key, prompt=prompt),
        pool.submit(there.post, command="steer", prompt="refused"),
        pool.submit(there.http.get, "/api/sessions"),
    ]
    assert "store" in parts_down(there.node)
    for response in (each.result() for each in asked):
        assert (response.status_code, response.json()["error"]) == (503, "unavailable")
        assert "MongoDB" in response.json()["message"]
    eventually(lambda: "delphi_active_runs 0" in actuator(there.node, "prometheus").text, 30)
    cluster.mend()
    assert (run.finish().answer, waiting.finish().answer) == ("done", "ok")
    assert there.file("log").text.split() == ["before", "during", "queued"]
    said = [e["data"]["entryId"] for e in run.events if e["name"] in ("message_end", "tool_completed")]
    assert said == [message["id"] for message in there.messages() if message["runId"] == run.run_id]
    assert Stream(newcomer.post(key, prompt=prompt)).finish().answer == "ok"
    assert newcomer.file("log").text == "once\n"


def test_a_failed_snapshot_fails_the_run_and_holds_the_queue_for_a_caller(cluster, there):
    there.shell("echo before >> log")
    run = cluster.held_run(there, bash("echo lost >> log"))
    waiting = queue(there, bash("echo queued >> log"))
    cluster.s3.cut()
    cluster.model.restore()
    assert run.finish().last["failureType"] == "WORKSPACE_SNAPSHOT_FAILED"
    assert "S3" in run.last["message"]
    assert run.results[0]["isError"] is True
    assert parts_down(there.node) == {"objects"}
    upload = Session(there.node).http.put(f"/api/sessions/{fresh()}/files/a", content=b"a")
    assert (upload.status_code, there.file("log").status_code) == (503, 503)
    assert Session(there.node).say("no files needed").answer == "ok"
    cluster.mend()
    assert stored(there, waiting)["status"] == "QUEUED"
    assert there.shell("cat log") == "before\n"
    assert waiting.finish().answer == "ok"
    assert there.file("log").text.split() == ["before", "queued"]


def test_files_that_cannot_be_restored_fail_the_run_and_stay_whole(cluster, here, there):
    there.shell("echo before >> log")
    cluster.s3.cut()
    run = here.run(bash("echo lost > log"))
    assert (run.last["status"], "S3" in run.last["message"]) == ("FAILED", True)
    cluster.mend()
    assert here.shell("cat log") == "before\n"


def test_a_drain_that_cannot_store_the_files_says_so(cluster, there):
    here = there.on(cluster.join(PI_SHUTDOWN_DRAIN_TIMEOUT_SECONDS="1"))
    run = here.start(bash("echo lost > work; echo begun; sleep 60"))
    run.until("tool_updated")
    cluster.s3.cut()
    here.node.process.terminate()
    assert run.finish().last["failureType"] == "WORKSPACE_SNAPSHOT_FAILED_DURING_SHUTDOWN"
    assert here.node.process.wait(30) == 0
