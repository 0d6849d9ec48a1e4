"""A real server on a small disk that fills up or freezes."""

import os
import signal

import pytest

from tests.support.api import Session, bash, call, eventually, pool
from tests.support.loop_disk import LoopDisk

MB = 1 << 20


@pytest.fixture
def disk(tmp_path):
    with LoopDisk(tmp_path / "disk", 100 * MB) as disk:
        yield disk


def put(session, path, content):
    return session.http.put(f"/api/sessions/{session.id}/files/{path}", content=content)


def delete(session):
    return session.http.delete(f"/api/sessions/{session.id}").status_code


def assert_disk_full(response):
    assert (response.status_code, response.json()["error"]) == (503, "disk_full")
    assert int(response.headers["retry-after"]) > 0


def test_a_tenant_within_its_quota_cannot_fill_the_disk_for_another(disk, launch):
    node = launch(PI_DATA_DIR=str(disk.path / "data"))
    answers = [put(Session(node, "heavy"), "a", os.urandom(4 * MB)) for _ in range(30)]
    assert answers[0].status_code == 200
    assert_disk_full(answers[-1])
    quiet = Session(node, "quiet")
    quiet.upload("a", os.urandom(MB))
    assert not quiet.run(call("write", path="b", content="b")).results[0]["isError"]


def test_nor_can_it_fill_the_disk_with_text(disk, launch):
    node = launch(PI_DATA_DIR=str(disk.path / "data"))
    heavy = Session(node, "heavy")
    answers = [heavy.http.post("/api/sessions", json={"systemPrompt": "x" * 500_000}) for _ in range(200)]
    assert answers[0].status_code == 201
    assert_disk_full(answers[-1])
    assert Session(node, "quiet").run({"text": "fine"}).answer == "fine"


def test_deleting_and_pruning_free_space_on_a_full_disk(disk, launch, tmp_path):
    node = launch(PI_DATA_DIR=str(disk.path / "data"), PI_WORKSPACES_ROOT=str(tmp_path / "cache"))
    files, talk, versions = (Session(node, tenant) for tenant in ("files", "talk", "versions"))
    files.upload("big", os.urandom(10 * MB))
    for _ in range(20):
        talk.say("x" * 100_000, systemPrompt=os.urandom(200_000).hex())
    for _ in range(4):
        versions.upload("a", last := os.urandom(4 * MB))

    for free_some, megabytes in [
        (lambda: delete(talk) == 204, 5),
        (lambda: versions.command("prune").last["freedBytes"] >= 12 * MB, 8),
        (lambda: delete(files) == 204, 6),
    ]:
        disk.fill()
        assert_disk_full(put(Session(node), "a", os.urandom(MB)))
        assert free_some()
        eventually(lambda megabytes=megabytes: disk.free_bytes() > megabytes * MB)
    assert versions.file("a").content == last
    assert "Traceback" not in node.log.read_text()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_server_starts_on_a_disk_that_filled_while_it_was_down_and_can_delete(disk, launch, stop):
    session = Session(node := launch(PI_DATA_DIR=str(disk.path / "data")))
    session.upload("big", os.urandom(10 * MB))
    node.send(stop)
    node.process.wait()
    disk.fill()
    assert delete(session.on(launch(PI_DATA_DIR=str(disk.path / "data")))) == 204
    eventually(lambda: disk.free_bytes() > 4 * MB)


def test_a_prune_without_room_to_repack_says_that_it_is_not_finished(disk, launch, tmp_path):
    session = Session(launch(PI_DATA_DIR=str(disk.path / "data"), PI_WORKSPACES_ROOT=str(tmp_path / "cache")))
    session.shell("head -c 2M /dev/urandom >kept; head -c 3M /dev/urandom >old")
    session.shell("rm old")
    disk.fill()
    assert session.command("prune").last["finished"] is False
    disk.free()
    ack = session.command("prune").last
    assert (ack["finished"], ack["freedBytes"] > 2 * MB) == (True, True)


def test_idle_workspaces_give_way_on_their_disk(disk, launch):
    node = launch(PI_WORKSPACES_ROOT=str(disk.path))
    quiet = Session(node, "quiet")
    quiet.upload("keep", os.urandom(20 * MB))
    for _ in range(8):
        assert Session(node, "heavy").shell("head -c 15M /dev/zero > a; wc -c <a").strip() == str(15 * MB)
    assert quiet.shell("wc -c <keep").strip() == str(20 * MB)
    assert put(Session(node, "quiet"), "a", b"hello").status_code == 200


def test_a_full_workspace_disk_refuses_an_upload_clearly_and_keeps_what_is_stored(disk, launch):
    session = Session(launch(PI_WORKSPACES_ROOT=str(disk.path)))
    session.upload("a", b"first")
    disk.fill()
    assert_disk_full(put(session, "a", b"later"))
    assert session.file("a").content == b"first"
    disk.free()
    eventually(lambda: put(session, "a", b"later").is_success)


def test_a_frozen_disk_stops_neither_the_event_loop_nor_the_runs_that_wait_for_it(disk, launch):
    session = Session(node := launch(PI_DATA_DIR=str(disk.path / "data")))
    run = session.start(bash("sleep 0.5; echo a > a"), call("ls"), {"text": "done"})
    run.until("tool_started")
    frozen = pool.submit(disk.freeze, 3)
    upload = pool.submit(put, Session(node), "b", b"b")
    answered_while_frozen = 0
    while not frozen.done():
        # The timeout is shorter than the freeze, so a loop that waits for the thaw fails here.
        answered_while_frozen += session.http.get("/actuator/health/liveness", timeout=2).is_success
    assert answered_while_frozen
    assert (run.finish().answer, upload.result().status_code) == ("done", 200)
