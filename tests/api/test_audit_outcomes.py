"""The audit log shows the changes to files that were undone or refused."""

import pytest

from tests.support.api import Session, bash, call, eventually
from tests.support.scenes import archive, audited, busy, error, files, spawn, stop, url

TOO_MUCH = bytes(200_000)  # the tenant "cramped" may store 100k


def refusals(session):
    return [details["reason"] for details in eventually(lambda: audited(session, "refused"), 5)]


def outcomes(session, count):
    eventually(lambda: len(audited(session, "tool_call")) >= count)
    return [(row["toolName"], row["outcome"]) for row in audited(session, "tool_call")]


@pytest.fixture
def cramped(furnished):
    session = Session(furnished, "cramped")
    session.upload("a", bytes(60_000))
    return session


@pytest.mark.parametrize(
    "step", [bash("cp a b"), call("write", path="b", content="x" * 60_000)], ids=["bash", "write"]
)
def test_a_call_that_the_workspace_limit_undid_is_an_error(cramped, step):
    run = cramped.run(step, bash("echo small > c"))
    assert ([result["isError"] for result in run.results], files(cramped)) == ([True, False], ["a", "c"])
    assert outcomes(cramped, 2) == [(step["tools"][0]["name"], "error"), ("bash", "ok")]


def test_a_subagents_undone_call_is_an_error(cramped):
    cramped.run(spawn(bash("cp a b")))
    assert files(cramped) == ["a"]
    assert outcomes(cramped, 2) == [("bash", "error"), ("subagent_spawn", "ok")]


@pytest.mark.parametrize(
    ("rest", "content"),
    [
        pytest.param("/files/b", TOO_MUCH, id="declared-length"),
        pytest.param("/files/b", [TOO_MUCH], id="chunked"),
        pytest.param("/files/b", bytes(60_000), id="with-the-other-files"),
        pytest.param("/workspace.tar.gz", archive({"b": TOO_MUCH}), id="archive"),
    ],
)
def test_an_upload_past_the_limit_is_audited_as_refused(cramped, rest, content):
    assert error(cramped.http.put(url(cramped, rest), content=content)) == (413, "too_large")
    assert refusals(cramped) == ["TOO_LARGE"]
    assert audited(cramped, "file_uploaded") + audited(cramped, "workspace_uploaded") == [{"files": ["a"]}]


def test_a_refused_upload_is_audited_although_it_made_no_session(furnished):
    session = Session(furnished, "cramped")
    assert session.http.put(url(session, "/files/b"), content=TOO_MUCH).status_code == 413
    assert refusals(session) == ["TOO_LARGE"]


@pytest.mark.parametrize("rest", ["/files/b", "/workspace.tar.gz"])
def test_an_upload_to_a_busy_session_is_audited_as_refused(cramped, rest):
    run = busy(cramped)
    assert error(cramped.http.put(url(cramped, rest), content=archive({"b": b"1"}))) == (409, "session_busy")
    stop(cramped, run)
    assert refusals(cramped) == ["SESSION_BUSY"]


def test_deleting_a_file_that_is_not_there_is_audited_as_refused(cramped):
    assert cramped.http.delete(url(cramped, "/files/absent")).status_code == 404
    assert refusals(cramped) == ["NOT_FOUND"]
