"""Sessions and their trees: making, listing, deleting, forking, navigating and projects."""

import pytest

from tests.support.api import Session, call, fresh
from tests.support.scenes import error, files, head, own_tenant, pages, seen, texts, url


def put(path, content):
    return call("write", path=path, content=content)


def fork(session, **args):
    return Session(session.node, session.tenant, id=session.command("fork", **args).last["forkSessionId"])


def test_a_session_can_be_made_empty_and_renamed(session, llm):
    body = {"sessionId": session.id, "name": "draft", "projectKey": "shop", "systemPrompt": "Be terse."}
    made = session.http.post("/api/sessions", json=body)
    assert (made.status_code, made.json()) == (201, session.get(url(session)))
    assert (made.json()["projectKey"], made.json()["headEntryId"]) == ("shop", None)
    assert error(session.http.post("/api/sessions", json=body)) == (409, "session_exists")
    assert session.http.patch(url(session), json={"name": "数据"}).json()["name"] == "数据"
    assert session.command("compact").last["applied"] is False
    assert error(session.post(command="continue"))[0] == 400
    assert fork(session).messages() == []
    assert "Be terse." in seen(session, llm)


def test_delete_removes_everything_and_frees_the_id(session, llm):
    run = session.run(put("old", "OLD-FILE"), {"text": "OLD-ANSWER"}, name="old")
    entry, copy = head(session), fork(session)
    assert session.http.delete(url(session)).status_code == 204
    for rest in ("", "/entries", "/runs", "/files", "/files/old", "/workspace.tar.gz"):
        assert error(session.http.get(url(session, rest))) == (404, "not_found")
    assert session.http.delete(url(session)).status_code == 404

    heir = Session(session.node, user="user-2", id=session.id)
    assert "OLD" not in seen(heir, llm)
    assert (files(heir), heir.get(url(heir))["name"], len(heir.get(url(heir, "/runs")))) == ([], None, 1)
    assert heir.post(command="navigate", commandArgs={"entryId": entry}).status_code == 404
    for caller in (session, heir):
        assert caller.http.get(f"/api/runs/{run.run_id}").status_code == 404
        assert caller.replay(run.run_id).status_code == 404
    assert copy.file("old").text == "OLD-FILE"
    assert "OLD-ANSWER" in seen(copy, llm)


def test_two_tenants_may_use_one_id(session, node):
    rival = Session(node, "rival", id=session.id)
    session.run(put("note", "ours"))
    rival.run(put("note", "theirs"))
    assert rival.file("note").text == "theirs"
    rival.http.delete(url(rival))
    assert session.file("note").text == "ours"


def test_navigate_takes_the_files_along_and_deletes_nothing(session, llm):
    session.run(put("state", "one"), {"text": "EARLY"})
    early = head(session)
    session.run(put("state", "two"), put("extra", ""), {"text": "LATE"})
    late = head(session)
    assert session.command("navigate", entryId=early).last["headEntryId"] == head(session) == early
    assert session.shell("ls; cat state").split() == ["state", "one"]
    assert "LATE" not in seen(session, llm)
    tree = session.get(url(session, "/entries"), tree="true")
    assert len([entry for entry in tree if entry["parentId"] == early]) == 2
    session.command("navigate", entryId=late)
    assert session.shell("ls; cat state").split() == ["extra", "state", "two"]
    assert "LATE" in seen(session, llm)


def test_every_entry_of_a_turn_is_a_place_to_go_on_from(session):
    steps = {"thinking": "hm", "tools": put("a", "1")["tools"] + put("b", "2")["tools"]}, {"text": "done"}
    session.run(*steps)
    entries = session.messages()
    for entry, present in zip(entries, [[], [], ["a"], ["a", "b"]], strict=False):
        copy = fork(session, entryId=entry["id"])
        assert (files(copy), head(copy)) == (present, entry["id"])
        assert copy.run({"text": "anew"}).answer == "anew"
        assert files(copy) == present
        session.command("navigate", entryId=entry["id"])
        assert (session.command("continue").answer, files(session)) == ("done", ["a", "b"])


def test_a_fork_is_independent_and_can_go_back_itself(session):
    session.run(put("state", "one"), modelId="gpt", projectKey=fresh())
    early = head(session)
    session.run(put("state", "two"))
    copy = fork(session)
    assert copy.messages() == session.messages()
    assert copy.get(url(copy)).items() >= {"forkedFrom": session.id, "modelId": "gpt"}.items()
    copy.run(put("state", "three"))
    assert session.file("state").text == "two"
    session.http.delete(url(session))
    copy.command("navigate", entryId=early)
    assert copy.file("state").text == "one"


@pytest.mark.parametrize("command", ["fork", "navigate"])
def test_an_entry_of_another_session_is_not_found(node, llm, command):
    session = own_tenant(node)
    other = Session(node, session.tenant)
    for each in (session, other):
        each.say("hi")
    for entry in (head(other), "nonsense"):
        assert error(session.post(command=command, commandArgs={"entryId": entry})) == (404, "not_found")
    assert len(session.get("/api/sessions")) == 2


def test_a_project_hands_on_the_files_of_its_users_latest_session(node, llm):
    first = own_tenant(node)
    second, third, fourth = (Session(node, first.tenant) for _ in range(3))
    first.run(put("plan", "v1"), projectKey="shop")
    assert (
        second.run(call("read", path="plan"), put("plan", "v2"), projectKey="shop").results[0]["result"]
        == "v1"
    )
    assert (first.file("plan").text, len(texts(second, "user"))) == ("v1", 1)
    third.http.put(url(third, "/files/data"), params={"projectKey": "shop"}, content=b"1")
    for gone in (first, second):
        gone.http.delete(url(gone))
    assert (files(third), third.file("plan").text) == (["data", "plan"], "v2")
    for stranger, project in (
        (Session(node, first.tenant, "user-2"), "shop"),
        (own_tenant(node), "shop"),
        (fourth, "other"),
    ):
        stranger.say("hi", projectKey=project)
        assert files(stranger) == []
    assert [found["id"] for found in third.get("/api/sessions", projectKey="shop")] == [third.id]


@pytest.fixture(scope="module")
def full(furnished_node):
    """A caller with at least two of everything."""
    session = own_tenant(furnished_node)
    for name in ("a b", "a%20b", "a/x", "é+", "z"):
        session.upload(name.replace("%", "%25"), b"1")
        session.say(name)
        Session(furnished_node, session.tenant).say("hi", modelId="gpt")
    session.command("navigate", entryId=session.messages()[5]["id"])
    session.say("a branch")
    return session


@pytest.mark.parametrize(
    ("path", "query"),
    [
        ("/api/sessions", {}),
        ("/api/sessions/ID/entries", {}),
        ("/api/sessions/ID/entries", {"tree": "true"}),
        ("/api/sessions/ID/runs", {}),
        ("/api/sessions/ID/files", {}),
        ("/api/audit", {}),
        ("/api/usage", {"by": "model"}),
        *[(f"/api/catalog/{name}", {}) for name in ("models", "skills", "prompts", "resources")],
    ],
    ids=str,
)
def test_pages_add_up_to_the_list(full, path, query):
    path = path.replace("ID", full.id)
    whole = full.get(path, **query)
    assert len(whole) >= 2
    for limit in (1, 2, len(whole)):
        found = pages(full, path, limit=limit, **query)
        assert max(map(len, found)) == limit
        in_order = reversed(found) if path.endswith("entries") else found  # older entries come later
        assert [item for page in in_order for item in page] == whole
    assert error(full.http.get(path, params={"limit": 0})) == (400, "bad_request")


def test_lists_have_their_documented_order(full):
    sessions, runs = full.get("/api/sessions"), full.get(url(full, "/runs"))
    assert (sessions[0]["id"], len(sessions)) == (full.id, 6)
    assert [run["createdAt"] for run in runs] == sorted((run["createdAt"] for run in runs), reverse=True)
    entries = full.get(url(full, "/entries"))
    assert [entry["parentId"] for entry in entries] == [None, *(entry["id"] for entry in entries[:-1])]
    assert full.get(url(full, "/entries"), limit=2) == entries[-2:]


def test_a_page_of_large_entries_ends_early_and_the_cursor_goes_on(session):
    texts = [f"{n} " + "x" * 4_000_000 for n in range(6)]
    for text in texts:
        assert session.say(text, modelId="tiny").last["failureType"] == "CONTEXT_OVERFLOW"
    pages, cursor = [], None
    while cursor or not pages:
        response = session.http.get(f"/api/sessions/{session.id}/entries", params={"cursor": cursor})
        pages.insert(0, [entry["text"] for entry in response.json() if entry["role"] == "user"])
        cursor = response.headers.get("x-next-cursor")
    assert len(pages) == 2
    assert [text for page in pages for text in page] == texts


LISTS = ["/api/sessions", "/api/sessions/{}/runs", "/api/audit", "/api/usage", "/api/catalog/models"]


@pytest.mark.parametrize("path", LISTS)
def test_a_junk_cursor_is_refused_and_an_empty_parameter_is_absent(node, llm, path):
    session = Session(node, fresh())
    session.say("hi")
    path = path.format(session.id)
    assert error(session.http.get(path, params={"cursor": "junk"})) == (400, "bad_request")
    assert session.get(path, cursor="", limit="") == session.get(path) != []
