"""The limits on stored bytes, and `prune`."""

import io
import os
import random
import tarfile

import pytest

from tests.support.api import Session, bash, eventually, fresh
from tests.support.servers import running_delphi

MB = 1 << 20
QUOTAS = {
    "short": {"workspace-limit": "1m"},  # and so a history of 10 MB
    **{f"small-{n}": {"storage-limit": "3m"} for n in range(3)},
    "audited": {"storage-limit": "1m"},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_process):
    settings = {"quota": {"overrides": QUOTAS}}
    with running_delphi(tmp_path_factory.mktemp("storage"), model_process, settings) as server:
        yield server


@pytest.fixture
def session(server, llm):
    return Session(server)


def put(session, path, content, **query):
    return session.http.put(f"/api/sessions/{session.id}/files/{path}", content=content, params=query)


def upload(session, path, content, **query):
    """Returns the id of the change's entry."""
    return put(session, path, content, **query).raise_for_status().json()["id"]


def read(session, path, entry=None):
    response = session.http.get(f"/api/sessions/{session.id}/files/{path}", params={"entryId": entry})
    return response.content if response.is_success else response.status_code


def stored(session):
    return session.get(f"/api/sessions/{session.id}")["storedBytes"]


def on_disk(server):
    return sum(file.stat().st_size for file in (server.cwd / ".delphi/snapshots").glob("*/*"))


def refusal(response):
    return response.status_code, response.json()["error"]


def fork(session, **args):
    return Session(session.node, session.tenant, id=session.command("fork", **args).last["forkSessionId"])


def test_a_full_history_refuses_the_change_and_says_what_to_do(server, llm):
    session = Session(server, "short")
    first = upload(session, "a", original := os.urandom(900_000))
    results = session.run(*[bash("head -c 900000 /dev/urandom > a; sha1sum a")] * 12).results
    assert [result["isError"] for result in results] == [False] * 10 + [True] * 2
    assert "history-limit of 10,485,760 bytes" in results[-1]["result"]
    assert "`prune`" in results[-1]["result"]
    assert session.shell("sha1sum a") == results[9]["result"]
    assert refusal(put(session, "a", os.urandom(900_000))) == (413, "history_limit")
    assert read(session, "a", first) == original

    assert session.command("prune").last["freedBytes"] >= 9_000_000
    assert put(session, "a", os.urandom(900_000)).status_code == 200


def test_files_can_still_be_removed_at_the_limit(server, llm):
    session = Session(server, "short")
    upload(session, "b", b"b")
    upload(session, "c", b"c")
    size = 500_000
    while size:
        size = size if put(session, "a", os.urandom(size)).is_success else size // 8
    assert session.http.delete(f"/api/sessions/{session.id}/files/b").status_code == 200
    assert session.shell("rm c; ls").split() == ["a"]
    assert read(session, "c") == 404


def test_a_tenants_limit_covers_all_its_sessions_and_their_copies(server, llm):
    first, second = Session(server, "small-0"), Session(server, "small-0", user="user-2")
    upload(first, "a", os.urandom(2 * MB), projectKey="p")
    assert refusal(put(second, "a", os.urandom(2 * MB))) == (413, "storage_limit")
    assert refusal(first.post(command="fork")) == (413, "storage_limit")
    assert refusal(Session(server, "small-0").post(prompt="hi", projectKey="p")) == (413, "storage_limit")
    assert [each["id"] for each in first.get("/api/sessions")] == [first.id]
    reasons = [row["details"].get("reason") for row in first.get("/api/audit")]
    assert reasons.count("STORAGE_LIMIT") == 3

    first.http.delete(f"/api/sessions/{first.id}")
    assert put(second, "a", os.urandom(2 * MB)).status_code == 200


def test_messages_and_system_prompts_count_too(server, llm):
    session = Session(server, "small-1")
    for _ in range(4):
        session.say("é" * 200_000, systemPrompt=os.urandom(200_000).hex())
    assert 3_200_000 < stored(session) < 3_300_000
    for body in ({"prompt": "hi"}, {"prompt": "hi", "command": "steer"}):
        assert refusal(session.post(**body)) == (413, "storage_limit")
    assert refusal(session.http.post("/api/sessions", json={})) == (413, "storage_limit")
    assert len(session.messages()) == 8


def test_an_answer_counts_twice_since_its_run_has_a_copy(session):
    session.run({"text": "x" * 500_000})
    assert 1_500_000 < stored(session) < 1_600_000  # the prompt holds the script, and so the answer too
    session.say("hi")
    assert stored(session) < 1_600_000


def upload_and_delete(session):
    """Leaves only audit rows, one of them of 75 KB. Returns the upload's answer."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for n in range(100):
            tar.addfile(tarfile.TarInfo("/".join(["文" * 80] * 3) + f"/{n}"))
    answer = session.http.put(f"/api/sessions/{session.id}/workspace.tar.gz", content=archive.getvalue())
    session.http.delete(f"/api/sessions/{session.id}")
    return answer


def test_audit_rows_count_and_refusals_for_lack_of_room_add_only_a_few(server):
    session = Session(server, "audited")
    for _ in range(15):
        upload_and_delete(session)
    eventually(lambda: session.http.post("/api/sessions", json={}).status_code == 413)
    for _ in range(250):
        assert refusal(put(session, "a", b"")) == (413, "storage_limit")
    rows = session.http.get("/api/audit", params={"limit": 1000}).json()
    assert 100 <= sum(row["action"] == "refused" for row in rows) <= 200  # the hour may have turned


def test_a_page_of_large_audit_rows_ends_early(server):
    session = Session(server, "large-rows")
    for _ in range(110):
        upload_and_delete(session).raise_for_status()
    first = session.http.get("/api/audit", params={"limit": 10_000})
    rest = session.http.get("/api/audit", params={"limit": 10_000, "cursor": first.headers["x-next-cursor"]})
    assert (len(first.json()), len(rest.json()), rest.headers.get("x-next-cursor")) == (200, 20, None)


def test_a_run_cannot_talk_its_way_far_past_the_limit(server, llm):
    session = Session(server, "small-2")
    run = session.run(*[{"tools": [bash("seq 100000 200000")["tools"][0]] * 60}] * 8)
    assert (run.last["failureType"], "storage-limit" in run.last["message"]) == ("QUOTA_REJECTED", True)
    assert stored(session) < 4.2 * MB


def test_prune_frees_the_space_and_keeps_the_head_the_messages_and_forks(session, server):
    before = on_disk(server)
    # The kept file shares its pack with one that is given up, so that pack has to be written again.
    session.shell("head -c 1M /dev/urandom > kept; head -c 3M /dev/urandom > a")
    old = session.get(f"/api/sessions/{session.id}")["headEntryId"]
    kept, old_content, earlier_fork = read(session, "kept"), read(session, "a"), fork(session)
    head = upload(session, "a", b"new")
    session.say("hello")
    messages = session.messages()

    ack = session.command("prune").last
    assert 3 * MB <= ack["freedBytes"] < 3.1 * MB
    assert MB < stored(session) < 1.1 * MB
    assert on_disk(server) - before < (1 + 4 + 0.1) * MB  # the fork has its 4 MB
    assert session.messages() == messages
    assert (read(session, "kept"), read(session, "a", head)) == (kept, b"new")
    assert read(earlier_fork, "a") == old_content
    assert session.shell("cat a; wc -c <kept") == f"new{MB}\n"

    for path in ("files", "files/a", "workspace.tar.gz"):
        gone = session.http.get(f"/api/sessions/{session.id}/{path}", params={"entryId": old})
        assert refusal(gone) == (410, "gone")
    for command in ("navigate", "fork"):
        assert refusal(session.post(command=command, commandArgs={"entryId": old})) == (410, "gone")


def test_prune_keeps_what_the_project_inherits(session, server):
    first = upload(session, "a", os.urandom(MB), projectKey=(project := fresh()))
    between = upload(session, "a", os.urandom(MB))
    upload(session, "a", latest := os.urandom(MB))
    session.command("navigate", entryId=first)
    session.command("prune")
    assert read(session, "a", between) == 410
    (heir := Session(server)).say("hi", projectKey=project)
    assert read(heir, "a") == latest


def test_prune_needs_an_idle_session_and_a_repeat_does_nothing(session):
    run = session.start(bash("sleep 30"))
    run.until("tool_started")
    assert refusal(session.post(command="prune")) == (409, "session_busy")
    session.command("abort")
    run.finish()
    eventually(lambda: session.post({"Idempotency-Key": "once"}, command="prune").is_success)
    later = upload(session, "a", b"1")
    upload(session, "a", b"2")
    assert session.post({"Idempotency-Key": "once"}, command="prune").read()
    assert read(session, "a", later) == b"1"


@pytest.mark.parametrize("seed", range(4))
def test_every_entry_has_its_own_files_or_none_through_prunes_forks_and_navigation(session, seed):
    rng, content_at, path, given_up = random.Random(seed), {}, [], set()
    paths = {}  # from the root to each entry
    for _ in range(30):
        kept = [entry for entry in content_at if entry not in given_up]
        step = rng.choice(["upload", "upload", "prune", "navigate", "fork"]) if kept else "upload"
        if step == "upload":
            entry = upload(session, "a", content := rng.randbytes(rng.choice([10, 300_000])))
            content_at[entry] = content
            path = paths[entry] = [*path, entry]
        elif step == "prune":
            session.command("prune")
            given_up = set(content_at) - {path[-1]}
        elif step == "navigate":
            session.command("navigate", entryId=(entry := rng.choice(kept)))
            path = paths[entry]
        else:
            session = fork(session, entryId=(entry := rng.choice(kept)))
            path = paths[entry]
            content_at = {entry: content_at[entry] for entry in path}
        assert read(session, "a") == content_at[path[-1]]
        for entry in rng.sample(list(content_at), min(3, len(content_at))):
            assert read(session, "a", entry) == (410 if entry in given_up else content_at[entry])
