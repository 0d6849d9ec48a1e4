"""Two healthy nodes act as one server."""

import json
from contextlib import closing

import pytest

from tests.support.api import Session, Stream, bash, eventually, fresh, pool, script, slow
from tests.support.cluster import Relay, on_both_stores, queue, stored


@pytest.fixture(scope="module")
def cluster_settings():
    overrides = {
        "two-slots": {"max-concurrent-sessions": 2},
        "one-a-minute": {"rpm": 1},
        "two-a-minute": {"rpm": 2},
    }
    return {"quota": {"overrides": overrides}, "agents": {"careful": {"tools": {"bash": "ask"}}}}


@pytest.fixture
def here(second_node, there):
    return there.on(second_node)


def at_once(count, sessions, act):
    callers = [sessions[n % 2].on(sessions[n % 2].node) for n in range(count)]
    return list(pool.map(act, callers))


@on_both_stores
def test_twenty_prompts_at_once_make_one_run(cluster, here, there):
    cluster.model.pause()
    runs = at_once(20, [here, there], lambda caller: caller.start({"text": "won"}))
    cluster.model.restore()
    endings = [run.finish().last.get("reason") or run.answer for run in runs]
    assert sorted(endings) == ["SESSION_BUSY"] * 19 + ["won"]
    assert [message["role"] for message in there.messages()] == ["user", "assistant"]


@on_both_stores
def test_one_idempotency_key_makes_one_run_and_one_session(here, there):
    key, prompt = {"Idempotency-Key": fresh()}, script(bash("echo once >> log"), {"text": "done"})
    runs = at_once(10, [here, there], lambda c: Stream(c.post(key, sessionId=None, prompt=prompt)).finish())
    assert {(run.run_id, run.events[-1]["id"], run.answer) for run in runs} == {
        (runs[0].run_id, runs[0].events[-1]["id"], "done")
    }
    assert Session(there.node, id=runs[0].events[0]["sessionId"]).file("log").text == "once\n"
    assert there.post(key, sessionId=None, prompt="another body").status_code == 409


def test_a_slow_first_attempt_that_is_refused_leaves_the_key_to_its_repeat(cluster, there):
    key, session = {"Idempotency-Key": fresh()}, Session(there.node, "one-a-minute")
    with closing(Relay(cluster.redis.url)) as link, closing(cluster.sqlite()) as database:

        def keys():
            return database.execute("SELECT count(*) FROM receipts").fetchone()[0]

        slow_node, before = cluster.join(REDIS_URL=link.url), keys()
        link.pause()
        first = pool.submit(session.on(slow_node).post, key, prompt="hi")
        eventually(lambda: keys() > before)
        repeat = session.say("hi", headers=key)
        link.restore()
        assert first.result().status_code in (429, 503)
    assert session.say("hi", headers=key).events == repeat.events


def test_any_node_follows_steers_and_aborts(cluster, here, there, llm):
    run = cluster.held_run(here, {"text": "first"}, slow(60), tag=(tag := fresh()))
    watcher = there.follow(run.run_id)
    assert there.command("steer", "from afar").last["applied"] is True
    cluster.model.restore()
    eventually(lambda: any("from afar" in json.dumps(body["messages"]) for body in llm.requests(tag)))
    assert there.command("abort").last["applied"] is True
    assert run.finish().last["status"] == "ABORTED"
    assert watcher.finish().events == run.events
    assert stored(there, run)["terminalEventId"] == run.events[-1]["id"]
    assert there.replay(run.run_id, after=run.events[-1]["id"]).status_code == 204


@on_both_stores
def test_history_and_files_follow_the_session_with_no_pause_between_runs(here, there):
    here.shell("mkdir empty; ln -s log link; touch -d 2020-02-02 old; chmod 751 old")
    for n in range(4):
        output = (there, here)[n % 2].shell(f"echo {n} >> link; rm -f f*; touch f{n}; cat log; ls f*")
        assert output.split() == [*map(str, range(n + 1)), f"f{n}"]
    output = there.shell("ls -d empty; readlink link; stat -c %a old; date -r old +%F")
    assert output.split() == ["empty", "log", "751", "2020-02-02"]
    assert len(here.messages()) == 6 * 4


def test_follow_ups_from_both_nodes_run_in_order_behind_an_interrupt(cluster, here, there):
    first = cluster.held_run(here, slow(60))
    waiting = [queue((here, there)[n % 2], {"text": str(n)}) for n in range(4)]
    urgent = there.start({"text": "urgent"}, queueMode="INTERRUPT")
    assert first.finish().last["status"] == "ABORTED"
    cluster.model.restore()
    answers = [run.finish().answer for run in (urgent, *waiting)]
    replies = [message["text"] for message in here.messages() if message["stopReason"] == "stop"]
    assert answers == replies == ["urgent", "0", "1", "2", "3"]


def test_a_tenants_slots_are_shared(cluster, here, there):
    nodes = [here.node, there.node] * 3
    cluster.model.pause()
    runs = list(pool.map(lambda node: Session(node, "two-slots").start({"text": "ran"}), nodes))
    cluster.model.restore()
    endings = [run.finish().last.get("reason") or run.answer for run in runs]
    assert sorted(endings) == ["CONCURRENT_SESSIONS"] * 4 + ["ran"] * 2
    assert Session(here.node, "two-slots").say("again").answer == "ok"


def test_the_rate_limit_is_shared(here, there):
    first, second = Session(here.node, "two-a-minute"), Session(there.node, "two-a-minute")
    assert first.say("hi").answer == second.say("hi").answer == "ok"
    assert first.post(prompt="hi").status_code == second.post(prompt="hi").status_code == 429


def test_a_catalog_reload_reaches_every_node(cluster, here, there):
    (cluster.directory / "skills/public/late").mkdir(parents=True)
    (cluster.directory / "skills/public/late/SKILL.md").write_text("Added later.\n")
    assert here.http.post("/api/catalog/reload").is_success
    assert [skill["name"] for skill in eventually(lambda: there.get("/api/catalog/skills"))] == ["late"]


@on_both_stores
def test_twenty_approvals_on_two_nodes_run_the_call_once(here, there):
    run = here.run(bash("echo once >> log"), {"text": "done"}, agent="careful")
    [request] = run.data("input_required")[0]["requests"]
    arguments = {"responses": [{"toolCallId": request["toolCallId"], "decision": "allow"}]}
    answers = at_once(20, [there, here], lambda c: c.post(command="respond", commandArgs=arguments))
    answers.sort(key=lambda answer: answer.status_code)
    assert [answer.status_code for answer in answers] == [200] + [409] * 19
    assert Stream(answers[0]).finish().answer == "done"
    assert there.file("log").text == "once\n"
