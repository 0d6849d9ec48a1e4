"""A new session in a project starts with the files that were changed last."""

import pytest

from tests.support.api import Session, bash, call, fresh
from tests.support.scenes import archive, files, head, url


def put(text):
    return call("write", path="plan", content=text)


def newcomer(colleague):
    session = Session(colleague.node, colleague.tenant)
    session.say("hi", projectKey="shop")
    return session


def first_version(session):
    """The id of the session's first entry that changed a file."""
    return next(entry["id"] for entry in session.messages() if entry["role"] == "tool")


def fork(session, **args):
    return Session(session.node, session.tenant, id=session.command("fork", **args).last["forkSessionId"])


@pytest.fixture
def older(node, llm):
    """A session that wrote v0 and v1 of the plan, after which another one wrote v2."""
    session = Session(node, fresh())
    session.run(put("v0"), put("v1"), projectKey="shop")
    Session(node, session.tenant).run(put("v2"), projectKey="shop")
    return session


NO_CHANGES = {
    "chat": lambda session: session.say("thanks"),
    "read": lambda session: session.run(call("read", path="plan")),
    "read-only-command": lambda session: session.shell("cat plan; ls -l"),
    "temporary-file": lambda session: session.shell("touch scratch; rm scratch"),
    "same-bytes": lambda session: session.upload("plan", b"v1"),
    "touch": lambda session: session.shell("touch plan"),
    "python-cache": lambda session: session.shell("mkdir __pycache__; echo 1 > __pycache__/plan.pyc"),
    "failed-edit": lambda session: session.run(call("edit", path="plan", oldText="absent", newText="x")),
    "rename": lambda session: session.http.patch(url(session), json={"name": "new"}).raise_for_status(),
    "steer": lambda session: session.command("steer", "later"),
    "compact": lambda session: session.command("compact", keep=0),
    "navigate": lambda session: session.command("navigate", entryId=first_version(session)),
    "fork": fork,
    "fork-of-an-old-entry": lambda session: fork(session, entryId=first_version(session)),
    "command-in-a-fork": lambda session: fork(session).shell("cat plan"),
}
CHANGES = {
    "write": lambda session: session.run(put("v3")),
    "command": lambda session: session.run(bash("printf v3 > plan")),
    "upload": lambda session: session.upload("plan", b"v3"),
    "archive": lambda session: session.http.put(
        url(session, "/workspace.tar.gz"), content=archive({"plan": b"v3"})
    ),
    "write-in-a-fork": lambda session: fork(session, entryId=first_version(session)).run(put("v3")),
}


@pytest.mark.parametrize("act", NO_CHANGES)
def test_an_older_session_that_changes_no_file_does_not_roll_the_project_back(older, act):
    NO_CHANGES[act](older)
    assert newcomer(older).file("plan").text == "v2"


@pytest.mark.parametrize("act", CHANGES)
def test_a_change_in_an_older_session_counts(older, act):
    bystander = newcomer(older)
    CHANGES[act](older)
    bystander.say("thanks")
    assert newcomer(older).file("plan").text == "v3"


def test_deleting_a_file_is_a_change(older):
    bystander = newcomer(older)
    older.http.delete(url(older, "/files/plan")).raise_for_status()
    bystander.say("thanks")
    assert files(newcomer(older)) == []


@pytest.mark.parametrize("command", ["fork", "navigate"])
def test_going_back_in_the_session_with_the_newest_files_does_not_roll_the_project_back(older, command):
    before = head(older)
    older.run(put("v3"))
    assert older.command(command, entryId=before).last["applied"] is True
    assert newcomer(older).file("plan").text == "v3"


def test_looking_at_a_repository_is_no_change(node, llm):
    session = Session(node, fresh())
    session.run(put("v1"), bash("git init -q; git add plan"), projectKey="shop")
    Session(node, session.tenant).run(put("v2"), projectKey="shop")
    [result] = session.run(bash("touch -d yesterday plan; git status")).results
    assert ".git/index" in result["files"]
    assert newcomer(session).file("plan").text == "v2"


@pytest.mark.parametrize("forked_at", ["inherited", "own"])
def test_a_fork_that_outlives_its_source_keeps_the_age_of_its_files(older, forked_at):
    source = newcomer(older)
    places = {"inherited": head(source)}
    older.run(put("v3"))
    source.run(put("v4"))
    places["own"] = head(source)
    source.run(put("v5"))
    fork(source, entryId=places[forked_at])
    source.http.delete(url(source)).raise_for_status()
    assert newcomer(older).file("plan").text == {"inherited": "v3", "own": "v4"}[forked_at]


def test_a_session_without_files_does_not_empty_the_project(node, llm):
    empty = newcomer(Session(node, fresh()))
    Session(node, empty.tenant).run(put("v1"), projectKey="shop")
    empty.say("thanks")
    assert files(newcomer(empty)) == ["plan"]


def test_sessions_made_by_post_and_by_upload_get_the_same_files(older):
    posted, uploaded = (Session(older.node, older.tenant) for _ in range(2))
    older.say("thanks")
    posted.http.post("/api/sessions", json={"sessionId": posted.id, "projectKey": "shop"})
    older.say("thanks again")
    uploaded.http.put(url(uploaded, "/files/more"), params={"projectKey": "shop"}, content=b"1")
    assert [each.file("plan").text for each in (posted, uploaded)] == ["v2", "v2"]
