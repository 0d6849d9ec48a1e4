"""What readers, catalogs and subagent limits get back after Redis lost data or was out of reach."""

import shutil
from contextlib import closing, contextmanager

import pytest

from tests.support.api import Session, eventually, fresh, pool, slow
from tests.support.cluster import Relay, parts_down
from tests.support.scenes import names_until_end_of, settled_run, spawn, stop, watch_session, write


@pytest.fixture(scope="module")
def cluster_settings():
    return {"quota": {"defaults": {"max-subagents": 1}}}


@pytest.fixture
def here(second_node, there):
    return there.on(second_node)


def empty(cluster):
    cluster.redis.admin.flushall()


def restart(cluster):
    cluster.redis.kill()
    cluster.mend()


@contextmanager
def forgotten(cluster):
    """Redis comes back without what was written to it within the block."""
    cluster.redis.admin.save()
    try:
        yield
        restart(cluster)
    finally:
        (cluster.directory / "dump.rdb").unlink()


def first_name(watcher):
    return pool.submit(next, watcher.unread).result(10)["name"]


@pytest.mark.parametrize("runs_since", [0, 1])
def test_a_cursor_at_the_end_of_old_data_gets_resync(cluster, here, there, runs_since):
    cursor = settled_run(here).events[-1]["id"]
    with forgotten(cluster):
        settled_run(here)
    for _ in range(runs_since):
        here.say("later")
    assert first_name(watch_session(there, cursor)) == "resync"


def test_old_data_that_ends_in_the_middle_of_a_run_gives_resync(cluster, here, there):
    run = cluster.held_run(here, {"text": "lost"})
    run.until("message_start")
    cursor = run.events[-1]["id"]
    with forgotten(cluster):
        cluster.model.restore()
        assert run.finish().answer == "lost"
    assert first_name(watch_session(there, cursor)) == "resync"


@pytest.mark.parametrize("with_cursor", [True, False])
def test_a_watcher_that_reads_across_the_lost_events_gets_resync(cluster, here, there, with_cursor):
    cursor = settled_run(here).events[0]["id"]
    with forgotten(cluster):
        settled_run(here)
    later = here.say("later")
    watcher = watch_session(there, cursor if with_cursor else None)
    names = names_until_end_of(watcher, later)
    later_start = len(names) - 1 - names[::-1].index("run_started")
    assert "resync" in names[:later_start]


@pytest.mark.parametrize("runs_since", [0, 1])
def test_a_watcher_without_a_cursor_gets_resync_first_if_runs_are_gone(cluster, here, there, runs_since):
    settled_run(here)
    empty(cluster)
    for _ in range(runs_since):
        here.say("later")
    watcher = watch_session(there)
    assert names_until_end_of(watcher, here.say("one more"))[0] == "resync"


def test_a_watcher_gets_no_resync_if_the_session_lost_nothing(cluster, here, there):
    here.upload("a", b"1")
    empty(cluster)
    first = here.say("one")
    watchers = watch_session(there), watch_session(there, first.events[-1]["id"])
    second = here.say("two")
    assert [names_until_end_of(each, second) for each in watchers] == [
        first.names + second.names,
        second.names,
    ]
    assert "resync" not in first.names + second.names


def test_a_catalog_reload_reaches_a_node_once_its_connection_is_back(cluster, there):
    skills = cluster.directory / "skills/public"
    write(skills / "old/SKILL.md", "Removed later.\n")
    with closing(Relay(cluster.redis.url)) as link:
        here = there.on(cluster.join(REDIS_URL=link.url))

        def names():
            return [skill["name"] for skill in here.get("/api/catalog/skills")]

        for before, after in ("old", "new"), ("new", "newer"):
            assert names() == [before]
            link.cut()
            eventually(lambda: "coordinator" in parts_down(here.node))
            shutil.rmtree(skills / before)
            write(skills / after / "SKILL.md", "Added later.\n")
            assert there.http.post("/api/catalog/reload").is_success
            link.restore()
            eventually(lambda after=after: names() == [after])


@pytest.mark.parametrize("lose", [empty, restart])
def test_a_running_subagent_takes_its_slot_again(second_node, cluster, there, lose):
    first = Session(there.node, fresh())
    run = first.start(spawn(slow(100)))
    run.until("subagent_started")

    def refused():
        result = Session(second_node, first.tenant).run(spawn({"text": "done"})).results[0]["result"]
        return "limit of 1" in result

    assert refused()
    lose(cluster)
    eventually(refused, 5)
    stop(first, run)
    assert not refused()
