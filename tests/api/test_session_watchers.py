"""A reader of a whole session that brings no cursor is told if, and only if, earlier events are gone."""

import pytest

from tests.support.api import Session
from tests.support.scenes import names_until_end_of, settled_run, url, watch_session


def names_with_one_more_run(session):
    watcher = watch_session(session)
    return names_until_end_of(watcher, session.say("one more"))


@pytest.mark.parametrize("runs_since", [0, 1])
def test_resync_comes_first_after_a_restart(launch, runs_since):
    session = Session(launch())
    settled_run(session)
    session.node.kill()
    session = session.on(launch())
    for _ in range(runs_since):
        session.say("after")
    assert names_with_one_more_run(session)[0] == "resync"


def test_resync_comes_first_when_the_log_has_outgrown_its_size(session):
    for _ in range(3):
        run = session.run({"text": "x" * 1000, "repeat": 1200, "usage": [1, 1]})
    names = names_until_end_of(watch_session(session), run)
    assert names.count("run_started") < 3
    assert names[0] == "resync"


def test_there_is_no_resync_while_all_events_are_kept(session):
    for _ in range(2):
        session.say("hi")
    names = names_with_one_more_run(session)
    assert (names.count("run_started"), "resync" in names) == (3, False)


def test_there_is_no_resync_for_a_session_that_never_ran(session):
    session.upload("a", b"1")
    assert "resync" not in names_with_one_more_run(session)


def test_there_is_no_resync_for_a_fork(session, node):
    session.say("hi")
    fork = Session(node, id=session.command("fork").last["forkSessionId"])
    assert "resync" not in names_with_one_more_run(fork)


def test_there_is_no_resync_for_a_new_session_with_a_deleted_ones_id(session):
    session.say("hi")
    session.http.delete(url(session)).raise_for_status()
    session.say("hi")
    assert "resync" not in names_with_one_more_run(session)
