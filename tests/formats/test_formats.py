"""Data that a released version stored must open whole in this one. `record.py` shows how it was made.

These tests use only the HTTP API, so they need no change when the store does. They share one server for each
fixture. They may run in any order, because the recorded requests are repeated before any test changes data.
"""

import json
from contextlib import ExitStack

import pytest

from tests.formats.fixtures import FIXTURES, SETTINGS, body_of
from tests.support.agents import answer, respond
from tests.support.api import Session, Stream, eventually, fresh
from tests.support.coordination import RedisServer
from tests.support.scenes import error, next_request, texts, url
from tests.support.servers import start_delphi

CRASHED = "crashed", "globex", "user-2"
# What the resumed run still has to spend: its open call, and one reply.
REST_OF_CRASHED = {"totalInputTokens": 700, "totalOutputTokens": 7, "totalToolCalls": 1}


class Opened:
    """A server on a copy of a fixture."""

    def __init__(self, fixture, node):
        self.fixture, self.node = fixture, node

    def session(self, id=None, tenant="acme", user="user-1", key=None):
        secret = self.fixture.facts["keys"][key or tenant]
        return Session(self.node, tenant, user, id, {"Authorization": f"Bearer {secret}"})

    def recorded(self, session, rest):
        return self.fixture.answer(url(session, rest), session.tenant, session.user)

    def settle(self):
        """Waits for the server to finish what the crash left, then repeats each recorded GET."""
        for session in (self.session(*CRASHED), self.session("unsent")):
            eventually(lambda session=session: runs(session)[0]["terminalEventId"], 60)
        callers = {(each["tenant"], each["user"]) for each in self.fixture.answers}
        clients = {caller: self.session(None, *caller).http for caller in callers}
        self.first_answers = [
            (recorded, clients[recorded["tenant"], recorded["user"]].get(recorded["url"]))
            for recorded in self.fixture.answers
        ]

    def compared(self, wanted):
        """Each recorded GET whose URL is wanted, with the body that this server first gave."""
        chosen = [pair for pair in self.first_answers if wanted(pair[0]["url"])]
        assert chosen
        for recorded, response in chosen:
            assert response.status_code == recorded["status"], (recorded["url"], response.text)
            yield recorded, body_of(response)


@pytest.fixture(scope="module", params=FIXTURES, ids=str)
def opened(request, tmp_path_factory, model_process):
    fixture, folder = request.param, tmp_path_factory.mktemp("formats")
    env = {"PI_DATA_DIR": str(folder / "data"), "PI_AUTH": "keys"}
    with ExitStack() as held:
        if fixture.store == "sqlite":
            fixture.unpack_sqlite(folder / "data")
        else:
            uri, bucket = request.getfixturevalue("mongodb_uri"), folder / "bucket"
            database = held.enter_context(fixture.unpack_mongodb(uri, bucket))
            env |= {
                "MONGODB_URI": f"{uri}/{database.name}",
                "PI_WORKSPACE_BUCKET": bucket.as_uri(),
                "REDIS_URL": held.enter_context(RedisServer(folder)).url,
            }
        node = start_delphi(folder, model_process, SETTINGS, env)
        held.callback(node.kill)
        opened = Opened(fixture, node)
        opened.settle()
        yield opened
        assert "Traceback" not in node.log.read_text()


def runs(session):
    return session.get(url(session, "/runs"))


def as_recorded(given, recorded):
    """`given` without the fields that were added since the recording."""
    if isinstance(given, dict) and isinstance(recorded, dict):
        return {name: as_recorded(value, recorded[name]) for name, value in given.items() if name in recorded}
    if isinstance(given, list) and isinstance(recorded, list):
        return [*map(as_recorded, given, recorded), *given[len(recorded) :]]
    return given


def without_progress(body):
    """Leaves out what changes when the crashed run goes on, and when the unsent ending is sent."""
    if isinstance(body, list):
        return [without_progress(each) for each in body]
    moving = ()
    if isinstance(body, dict) and body.get("id") == "crashed":
        moving = "activeRunId", "headEntryId", "updatedAt"
    elif isinstance(body, dict) and body.get("sessionId") == "crashed":
        moving = "status", "finalText", "terminalEventId", "usage", "nodeId", "resumes", "endedAt"
    elif isinstance(body, dict) and body.get("sessionId") == "unsent":
        moving = ("terminalEventId",)
    return {name: value for name, value in body.items() if name not in moving} if moving else body


def is_about_files(url):
    return url.partition("?")[0].split("/")[4:5] in (["files"], ["workspace.tar.gz"])


def said_in_entries(entries):
    """The texts, calls and results of these entries, in the form of `said_in_request`."""
    said = []
    for entry in entries:
        if entry["role"] == "tool":
            said.append(("result", entry["toolCallId"], entry["text"]))
        elif entry["role"]:
            for block in entry["content"]:
                if block["type"] == "text":
                    said.append((entry["role"], block["text"]))
                elif "arguments" in block:
                    said.append(("call", block["id"], block["name"], block["arguments"]))
    return said


def said_in_request(request):
    said = []
    for message in request["messages"]:
        for block in message["content"]:
            if block["type"] == "text":
                said.append((message["role"], block["text"]))
            elif block["type"] == "tool_use":
                said.append(("call", block["id"], block["name"], block["input"]))
            elif block["type"] == "tool_result":
                text = "".join(part["text"] for part in block["content"])
                said.append(("result", block["tool_use_id"], text))
    return said


def history_for_a_new_prompt(session, llm):
    return said_in_request(next_request(session, llm))[:-1]


def totals(rows):
    names = "totalInputTokens", "totalOutputTokens", "totalRequests", "totalToolCalls", "cost"
    return {name: sum(row[name] for row in rows) for name in names}


def plus(rows, more):
    return pytest.approx({name: total + more.get(name, 0) for name, total in totals(rows).items()})


def test_sessions_entries_and_runs_are_as_recorded(opened):
    def wanted(url):
        return not (url.startswith(("/api/audit", "/api/usage")) or is_about_files(url))

    for recorded, given in opened.compared(wanted):
        then, now = without_progress(recorded["body"]), without_progress(given)
        if "/crashed/entries" in recorded["url"] and recorded["status"] == 200:
            now = now[: len(then)]
        assert as_recorded(now, then) == then, recorded["url"]


def test_files_are_as_recorded_at_the_head_and_at_old_entries(opened):
    def wanted(url):
        return is_about_files(url) and ("/crashed/" not in url or "entryId=" in url)

    for recorded, given in opened.compared(wanted):
        assert as_recorded(given, recorded["body"]) == recorded["body"], recorded["url"]


def test_the_audit_log_is_as_recorded(opened):
    for recorded, given in opened.compared(lambda url: url.startswith("/api/audit")):
        then = recorded["body"]
        now = [row for row in given if then[-1]["timestamp"] <= row["timestamp"] <= then[0]["timestamp"]]
        assert as_recorded(now, then) == then


def test_usage_is_as_recorded_but_for_the_resumed_run(opened):
    def resumed_run_counts_in(row):
        return row["namespace"] == "globex" and row["userId"] != "user-1" and row["model"] != "test/gpt"

    for recorded, given in opened.compared(lambda url: url.startswith("/api/usage")):
        # The resumed run adds to a recorded row on the day of the recording, and to a new row on any other.
        then, now = ([r for r in rows if not resumed_run_counts_in(r)] for rows in (recorded["body"], given))
        assert as_recorded(now, then) == then, recorded["url"]
        more = REST_OF_CRASHED if recorded["tenant"] == "globex" else {}
        assert totals(given) == plus(recorded["body"], more), recorded["url"]


def test_usage_goes_on_adding_up(opened, llm):
    session = opened.session("chat", "globex")
    before = session.get("/api/usage")
    assert session.run({"text": "More.", "usage": [1000, 100]}).answer == "More."
    # The cost shows that the session has kept its model, the only one with prices.
    more = {"totalInputTokens": 1000, "totalOutputTokens": 100, "totalRequests": 1, "cost": 0.003}
    assert totals(session.get("/api/usage")) == plus(before, more)


def test_the_waiting_run_is_answered_and_its_steer_and_follow_up_are_delivered(opened, llm):
    session = opened.session("waiting")
    queued, waiting = opened.recorded(session, "/runs")
    [request] = waiting["pendingInputs"]
    run = respond(session, answer(request, "allow"))
    assert (run.events[-1]["runId"], run.answer) == (waiting["id"], "Approved.")
    assert session.get(f"/api/runs/{queued['id']}", wait=30)["finalText"] == "Followed up."
    assert session.file("approved.txt").text == "first\nsecond\n"
    added = session.messages()[len(opened.recorded(session, "/entries")) :]
    roles = [message["role"] for message in added]
    assert roles == ["tool", "tool", "user", "assistant", "user", "assistant"]
    assert added[2]["text"] == "A steer behind the approval."


def test_the_crashed_run_resumes(opened):
    session = opened.session(*CRASHED)
    [then], [now] = opened.recorded(session, "/runs"), runs(session)
    assert then["status"] == "RUNNING"
    assert (now["status"], now["finalText"], now["resumes"]) == ("COMPLETED", "Resumed.", 1)
    assert now["usage"]["inputTokens"] == then["usage"]["inputTokens"] + REST_OF_CRASHED["totalInputTokens"]
    assert session.file("log.txt").text == "before\nagain\n"


def test_the_unsent_ending_is_sent(opened):
    session = opened.session("unsent")
    [then] = opened.recorded(session, "/runs")
    assert then["terminalEventId"] is None
    assert session.follow(then["id"]).finish().answer == "Never announced."


def test_the_half_made_session_frees_its_id(opened):
    session = opened.session("half-made")
    session.upload("new.txt", b"new")
    assert [file["path"] for file in session.get(url(session, "/files"))] == ["new.txt"]


@pytest.mark.parametrize("name", ["fork", "branches", "subagent", "chat"])
def test_a_new_prompt_follows_the_recorded_history(opened, llm, name):
    fork = opened.fixture.facts["keyedFork"]["ack"]["forkSessionId"]
    session = opened.session(fork if name == "fork" else name)
    assert history_for_a_new_prompt(session, llm) == said_in_entries(opened.recorded(session, "/entries"))


def test_a_new_prompt_follows_the_summary_and_the_kept_messages(opened, llm):
    session = opened.session("compacted")
    entries = opened.recorded(session, "/entries")
    [at] = [index for index, entry in enumerate(entries) if entry["type"] == "compaction"]
    (_, summary), *rest = history_for_a_new_prompt(session, llm)
    assert {entries[at]["text"], "early.txt"} <= set(summary.splitlines())
    assert rest == said_in_entries(entries[at - 2 :])


def test_the_system_prompt_and_signed_thinking_reach_the_model(opened, llm):
    session = opened.session("source")
    request = next_request(session, llm)
    assert "Be brief." in json.dumps(request["system"])
    thinking = {"type": "thinking", "thinking": "A draft will do.", "signature": "c2lnbmVk"}
    assert request["messages"][1]["content"][0] == thinking


def test_the_aborted_session_takes_a_new_prompt(opened, llm):
    assert opened.session("aborted").run({"text": "Again."}).answer == "Again."


def test_the_steer_of_the_idle_session_joins_its_next_run(opened, llm):
    session, tag, steer = opened.session("steered"), fresh(), "A steer for the next run."
    assert session.run({"text": "Steered."}, tag=tag).answer == "Steered."
    assert ("user", steer) in said_in_request(llm.requests(tag)[0])
    assert texts(session, "user").count(steer) == 1


def test_a_command_finds_the_files_with_their_modes_links_and_empty_folders(opened, llm):
    session = opened.session("uploads")
    found = session.shell("./run.sh; stat -c %a run.sh; readlink link; find . -empty; echo third >> link")
    assert found.split() == ["ran", "750", "notes.txt", "./empty"]
    assert session.file("notes.txt").text == "first\nsecond\nthird\n"
    assert session.file("data/bytes.bin").content == bytes(range(256))


def test_inherited_files_outlive_the_session_that_they_came_from(opened, llm):
    # The version that wrote format 1 took them from the session that was used last.
    inherited = "older" if opened.fixture.format == 1 else "newer"
    source, heir = opened.session(f"project-{inherited}"), opened.session("project-heir")
    assert source.http.delete(url(source)).is_success
    assert heir.shell("cat plan.txt").strip() == inherited


def test_a_repeated_command_gets_its_first_answer(opened):
    session, fork = opened.session("source"), opened.fixture.facts["keyedFork"]
    headers = {"Idempotency-Key": fork["key"]}
    ack = Stream(session.post(headers, **fork["body"])).finish().last
    assert as_recorded(ack, fork["ack"]) == fork["ack"]
    assert error(session.post(headers, prompt="Another body.")) == (409, "idempotency_conflict")


def test_a_repeated_prompt_does_not_run_again(opened):
    session, prompt = opened.session("second-user", user="user-2"), opened.fixture.facts["keyedPrompt"]
    assert Stream(session.post({"Idempotency-Key": prompt["key"]}, **prompt["body"])).finish().answer == "ok"
    assert [run["id"] for run in runs(session)] == [prompt["runId"]]


def test_api_keys_keep_their_tenant_user_and_rights(opened):
    member = opened.session(user="user-2", key="member")
    assert member.get("/api/me").items() >= {"tenant": "acme", "user": "user-2", "admin": False}.items()
    assert opened.session().get("/api/me")["admin"] is True
    for other in (opened.session(key="member"), opened.session(key="globex")):
        assert error(other.http.get("/api/me")) == (403, "forbidden")
