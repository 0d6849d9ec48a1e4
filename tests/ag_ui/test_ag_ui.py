"""The AG-UI endpoint, through the official client."""

import json
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.agents import CAREFUL, LOCATE, encoded, numbered_call, png, refusal, together
from tests.support.api import Session, bash, call, eventually, fresh, pool, script, slow
from tests.support.servers import running_delphi

HERE = Path(__file__).parent
TOOLS = [{"name": "locate", "description": LOCATE["description"], "parameters": LOCATE["inputSchema"]}]


@pytest.fixture(scope="module")
def client():
    if not (HERE / "node_modules").is_dir():
        pytest.skip("the AG-UI client is missing: run `npm install` in tests/ag_ui")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["node", HERE / "client.mjs"], text=True, **pipes) as process:
        yield process
        process.kill()


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_process):
    quota = {"overrides": {"spent": {"daily-token-limit": 0}, "hasty": {"rpm": 1}}}
    settings = {"agents": {"careful": CAREFUL, "numbering": {"model-id": "gpt"}}, "quota": quota}
    with running_delphi(tmp_path_factory.mktemp("ag-ui"), model_process, settings) as server:
        yield server


def user(content):
    return {"id": fresh(), "role": "user", "content": content}


def tool_result(call_id, content, **more):
    return {"id": fresh(), "role": "tool", "toolCallId": call_id, "content": content, **more}


def resume(interrupt, **payload):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


class Thread:
    def __init__(self, client, server, agent="", tenant="acme", **config):
        self.client, self.session = client, Session(server, tenant)
        self.config = {
            "url": f"{server.url}/api/ag-ui?agent={agent}",
            "headers": {"X-Tenant-Id": tenant, "X-User-Id": "user-1"},
            "threadId": self.session.id,
            **config,
        }

    def attempt(self, *add, stop_at=None, **parameters):
        order = {"config": self.config, "add": add, "parameters": parameters, "stopAt": stop_at}
        print(json.dumps(order), file=self.client.stdin, flush=True)
        run = SimpleNamespace(**json.loads(self.client.stdout.readline()))
        run.types = [event["type"] for event in run.events]
        run.last = run.events[-1] if run.events else None
        run.shown = [(message["role"], message.get("content") or "") for message in run.messages]
        return run

    def send(self, *add, **parameters):
        run = self.attempt(*add, **parameters)
        assert (run.error, run.warnings) == (None, [])
        assert run.types[0] == "RUN_STARTED"
        assert run.types[-1] in ("RUN_FINISHED", "RUN_ERROR")
        return run

    def play(self, *steps, tag=None, **parameters):
        return self.send(user(script(*steps, tag=tag)), **parameters)

    def stored(self, role):
        return [entry["text"] for entry in self.session.messages() if entry["role"] == role]


@pytest.fixture
def open_thread(client, server, llm):
    return lambda *args, **config: Thread(client, server, *args, **config)


@pytest.fixture
def thread(open_thread):
    return open_thread("careful")


def post(session, *messages, **body):
    body = {"threadId": session.id, "runId": fresh(), "messages": messages, **body}
    return session.http.post("/api/ag-ui", json=body)


def events_of(response):
    assert response.status_code == 200, response.text
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: ")]


def test_reasoning_text_and_calls_become_the_clients_messages(thread):
    first = {"thinking": "Hm.", "chunks": ["Wri", "ting ✓"], **call("write", path="a", content="hi")}
    run = thread.play(
        {**first, "usage": [10, 2]},
        {**call("read", path="a"), "usage": [20, 3]},
        {"text": "Done", "usage": [30, 4]},
        runId="run-1",
    )
    assert [role for role, _ in run.shown[1:]] == ["reasoning", *["assistant", "tool"] * 2, "assistant"]
    assert [run.shown[n][1] for n in (1, 2, 5, 6)] == ["Hm.", "Writing ✓", "hi", "Done"]
    [write] = run.messages[2]["toolCalls"]
    assert write["function"]["name"] == "write"
    assert json.loads(write["function"]["arguments"]) == {"path": "a", "content": "hi"}
    assert run.messages[3]["toolCallId"] == write["id"]
    assert (run.last["threadId"], run.last["runId"]) == (thread.session.id, "run-1")
    assert run.last["outcome"] == {"type": "success"}
    assert (run.last["usage"][0]["inputTokens"], run.last["usage"][0]["outputTokens"]) == (60, 9)
    assert thread.session.file("a").text == "hi"


def test_only_what_is_new_is_taken(thread):
    thread.send(user("one"))
    thread.send(user("two"), user("three"))
    thread.send(user("three"))
    assert thread.stored("user") == ["one", "two\n\nthree", "three"]


def test_a_history_that_the_server_lacks_is_given_to_the_model_once(open_thread):
    before = [user("I am in Oslo"), {"id": "a1", "role": "assistant", "content": "Noted"}]
    thread = open_thread(initialMessages=before)
    thread.session.upload("data.csv", b"1")
    thread.send(user("Where am I?"))
    thread.send(user("Sure?"))
    told = "<earlier_conversation>\nuser: I am in Oslo\nassistant: Noted\n</earlier_conversation>"
    assert thread.stored("user") == [f"Where am I?\n\n{told}", "Sure?"]


def test_any_text_is_a_thread_id(open_thread):
    thread = open_thread(tenant=fresh(), threadId="chat/7 æ:" + "x" * 300)
    thread.send(user("one"))
    assert thread.send(user("two")).last["threadId"] == thread.config["threadId"]
    [listed] = thread.session.get("/api/sessions")
    thread.session.id = listed["id"]
    assert thread.stored("user") == ["one", "two"]


def test_context_and_system_messages_are_the_users_words_not_the_system_prompt(thread, llm):
    tag = fresh()
    system = {"id": "s1", "role": "system", "content": "Answer in French."}
    thread.send(system, user(script(tag=tag)), context=[{"description": "Page", "value": "/orders"}])
    [sent] = llm.requests(tag)
    text = sent["messages"][0]["content"][0]["text"]
    assert text.endswith("\n\n<context>\nPage: /orders\nAnswer in French.\n</context>")
    assert "French" not in json.dumps(sent["system"])


@pytest.mark.parametrize(
    "source",
    [
        {"type": "data", "value": encoded(png()), "mimeType": "image/png"},
        {"type": "url", "value": f"data:image/png;base64,{encoded(png())}"},
    ],
    ids=["data", "data URL"],
)
def test_an_image_reaches_the_model(thread, llm, source):
    tag = fresh()
    thread.send(user([{"type": "text", "text": script(tag=tag)}, {"type": "image", "source": source}]))
    assert llm.requests(tag)[0]["messages"][0]["content"][1]["source"]["data"] == encoded(png())
    assert thread.send(user([{"type": "image", "source": source}])).shown[-1] == ("assistant", "ok")


def test_a_refused_message_stays_in_the_history_and_the_thread_goes_on(thread):
    linked = {"type": "image", "source": {"type": "url", "value": "https://images.invalid/a.png"}}
    refused = thread.attempt(user([{"type": "text", "text": "See"}, linked]))
    assert "400" in refused.error
    assert "fetches nothing" in refused.error
    assert thread.send(user("Hello?")).shown[-1] == ("assistant", "ok")
    assert thread.stored("user") == ["See\n[image]\n\nHello?"]


def test_the_plan_joins_the_clients_state(open_thread):
    run = open_thread(initialState={"page": 2}).play(call("task_planning", task="Sort", steps=["Read"]))
    plan = {"task": "Sort", "steps": [{"title": "Read", "status": "pending"}]}
    assert run.state == {"page": 2, "plan": plan}


def test_subagents_speak_side_by_side_under_their_own_ids(thread):
    def spawn(role, *steps):
        return call("subagent_spawn", role=role, mode="sync", task=script(*steps, tag=fresh()))

    good = spawn("REVIEWER", {**slow(0.2), **call("ls")}, {"text": "Fine"})
    bad = spawn("PLANNER", {"fail": [401]})
    run = thread.play(together(good, bad), {"text": "Done"})
    by_type = {event["type"]: event for event in run.events}
    ids = {e["name"]: e["subagentRunId"] for e in run.events if e["type"] == "SUBAGENT_STARTED"}
    finished, failed = by_type["SUBAGENT_FINISHED"], by_type["SUBAGENT_ERROR"]
    assert (finished["subagentRunId"], finished["result"]) == (ids["REVIEWER"], "Fine")
    assert failed["subagentRunId"] == ids["PLANNER"]
    assert "401" in failed["message"]
    own = [m["role"] for m in run.messages if m.get("subagentRunId") == ids["REVIEWER"]]
    assert own == ["assistant", "tool", "assistant"]
    assert thread.send(user("next")).shown[-1] == ("assistant", "ok")


def test_a_retry_takes_back_what_the_failed_attempt_said(thread):
    thread.send(user("one"))
    flaky = {"chunks": ["Good ", "day"], "fail": ["cut"]}
    run = thread.play({"text": "Looking", **call("ls")}, flaky, tag=fresh())
    assert [e["name"] for e in run.events if e["type"] == "CUSTOM"] == ["retrying"]
    assert [text for role, text in run.shown if role == "assistant"] == ["ok", "Looking", "Good day"]
    assert [role for role, _ in run.shown[2:]] == ["user", "assistant", "tool", "assistant"]
    assert run.messages[3]["toolCalls"][0]["id"] == run.messages[4]["toolCallId"]


def test_a_failed_run_is_an_error_and_its_message_is_not_taken_twice(thread):
    failed = thread.play({"text": "Hello", "fail": [401]}, tag=fresh())
    assert (failed.last["type"], failed.last["code"]) == ("RUN_ERROR", "MODEL_ERROR")
    assert "401" in failed.last["message"]
    assert thread.send().shown[1:] == [("assistant", "Hello")]
    thread.play({"fail": [401, 401]}, tag=fresh())
    thread.play({"text": "Other"})
    assert [text.count("@script") for text in thread.stored("user")] == [1, 1, 1]


def test_an_abort_is_a_cancelled_run_that_keeps_its_text(thread):
    running = pool.submit(thread.play, {"text": "First", **call("ls")}, slow(30))
    eventually(lambda: thread.session.http.get(f"/api/sessions/{thread.session.id}").is_success)
    eventually(lambda: thread.stored("tool"))
    thread.session.command("abort")
    run = running.result()
    assert run.last["outcome"] == {"type": "cancelled"}
    assert [text for role, text in run.shown if role == "assistant" and text] == list(
        filter(None, thread.stored("assistant"))
    )


def test_a_message_after_the_stop_button_ends_the_run_that_went_on(thread):
    thread.attempt(user(script(slow(60))), stop_at="TEXT_MESSAGE_CONTENT")
    assert thread.play({"text": "New"}).shown[-1] == ("assistant", "New")
    runs = thread.session.get(f"/api/sessions/{thread.session.id}/runs")
    assert sorted(run["status"] for run in runs) == ["ABORTED", "COMPLETED"]


def test_approvals_are_interrupts(thread):
    calls = together(call("ls"), bash("echo yes"), bash("echo no > no"))
    asked = thread.play(calls, {"text": "Done"})
    first, second = asked.interrupts
    assert [c["id"] for c in asked.messages[-1]["toolCalls"]] == [first["toolCallId"], second["toolCallId"]]
    for bad in ({}, {"approved": "yes"}, {"approved": True, "editedArgs": {"command": "ls"}}):
        assert "400" in thread.attempt(resume=[resume(first, **bad), resume(second, approved=True)]).error
    run = thread.send(resume=[resume(first, approved=True), resume(second, approved=False, message="Never")])
    assert run.interrupts == []
    assert [role for role, _ in run.shown[1:]] == ["assistant", "tool", "tool", "tool", "assistant"]
    assert len(run.messages[1]["toolCalls"]) == 3
    assert run.shown[3][1].strip() == "yes"
    assert "Never" in run.shown[4][1]
    assert thread.session.file("no").status_code == 404


def test_an_interrupt_that_is_gone_can_be_cancelled(thread):
    [interrupt] = thread.play(bash("touch x")).interrupts
    thread.session.command("abort")
    assert "409" in thread.attempt(resume=[resume(interrupt, approved=True)]).error
    assert thread.send(resume=[{"interruptId": interrupt["id"], "status": "cancelled"}]).interrupts == []
    assert thread.play({"text": "On"}).shown[-1] == ("assistant", "On")


def test_a_message_that_comes_with_a_cancelled_interrupt_is_answered(thread):
    [interrupt] = thread.play(bash("touch x")).interrupts
    run = thread.play({"text": "Other"}, resume=[{"interruptId": interrupt["id"], "status": "cancelled"}])
    assert [role for role, _ in run.shown] == ["user", "assistant", "tool", "user", "assistant"]
    assert run.shown[-1] == ("assistant", "Other")
    assert thread.session.file("x").status_code == 404


def test_front_end_tools_are_answered_by_tool_messages(thread):
    asked = thread.play(together(call("locate", exact=True), call("locate")), {"text": "Done"}, tools=TOOLS)
    first, second = asked.last["outcome"]["pendingToolCallIds"]
    assert asked.last["outcome"]["type"] == "success"
    assert json.loads(asked.messages[-1]["toolCalls"][0]["function"]["arguments"]) == {"exact": True}
    assert thread.send(tool_result(first, "Oslo")).last["outcome"]["pendingToolCallIds"] == [second]
    run = thread.send(tool_result(second, "", error="No signal"), tools=TOOLS)
    assert run.shown[1:] == [("assistant", ""), ("tool", "Oslo"), ("tool", ""), ("assistant", "Done")]
    results = [entry for entry in thread.session.messages() if entry["role"] == "tool"]
    assert [(entry["text"], entry["isError"]) for entry in results] == [("Oslo", False), ("No signal", True)]


def test_an_approval_and_a_front_end_tool_in_one_reply(thread):
    asked = thread.play(together(call("locate"), bash("echo ran")), {"text": "Done"}, tools=TOOLS)
    located = tool_result(asked.messages[-1]["toolCalls"][0]["id"], "Oslo")
    run = thread.send(located, resume=[resume(asked.interrupts[0], approved=True)])
    assert [text.strip() for _, text in run.shown[2:]] == ["Oslo", "ran", "Done"]


@pytest.mark.parametrize("result", [None, "Oslo", "x" * (2 << 20)], ids=["none", "a result", "too large"])
def test_a_new_message_while_a_front_end_tool_waits_is_answered(thread, result):
    [call_id] = thread.play(call("locate"), tools=TOOLS).last["outcome"]["pendingToolCallIds"]
    results = [tool_result(call_id, result)] if result else []
    run = thread.send(*results, user(script({"text": "Other"})), tools=TOOLS)
    assert [role for role, _ in run.shown] == ["user", "assistant", "tool", "user", "assistant"]
    assert run.shown[-1] == ("assistant", "Other")
    [stored] = thread.stored("tool")
    assert stored == "Oslo" if result == "Oslo" else stored.startswith("Not run")


def test_calls_stay_apart_when_a_provider_reuses_their_ids(open_thread):
    run = open_thread("numbering").play(numbered_call("ls"), numbered_call("find", pattern="*"))
    names = [call["function"]["name"] for message in run.messages for call in message.get("toolCalls", ())]
    assert names == ["ls", "find"]


def test_a_repeated_run_id_does_not_run_again(server, llm):
    session, tag = Session(server), fresh()
    message = user(script({"text": "Once"}, tag=tag))
    for response in list(pool.map(lambda _: post(session, message, runId="r"), range(4))):
        assert "".join(event.get("delta", "") for event in events_of(response)) == "Once"
    assert events_of(post(session, message, runId="r"))[-1]["outcome"] == {"type": "success"}
    assert refusal(post(session, user("other"), runId="r"))[0] == 409
    assert len(llm.requests(tag)) == 1
    assert events_of(post(Session(server), user("hi"), runId="r"))[-1]["type"] == "RUN_FINISHED"


def test_a_repeated_request_asks_again_and_leaves_the_run_waiting(server, llm):
    session, message = Session(server), user(script(call("locate")))
    first, again = (events_of(post(session, message, runId="r", tools=TOOLS))[-1] for _ in range(2))
    assert first == again
    assert [run["status"] for run in session.get(f"/api/sessions/{session.id}/runs")] == ["WAITING"]


def test_a_repeated_resume_replays_the_rest_of_the_run(thread):
    asked = thread.play(bash("echo ran >> log"), {"text": "Done"})
    for _ in range(2):
        allow = resume(asked.interrupts[0], approved=True)
        events = events_of(post(thread.session, *asked.messages, runId="r", resume=[allow]))
        assert "".join(event.get("delta", "") for event in events) == "Done"
    assert thread.session.file("log").text == "ran\n"


def test_identity_and_limits_are_those_of_the_other_routes(server, llm):
    session = Session(server)
    post(session, user("mine"))
    assert post(Session(server, user="user-2", id=session.id), user("hi")).status_code == 404
    assert post(Session(server, headers={"X-Tenant-Id": ""}), user("hi")).status_code == 401
    assert events_of(post(Session(server, "spent"), user("hi")))[-1]["code"] == "DAILY_TOKENS"
    assert [post(Session(server, "hasty"), user("hi")).status_code for _ in range(2)] == [200, 429]
    assert post(session, user("x" * (5 << 20))).status_code == 413


def test_bad_requests_name_their_cause(server, llm):
    session, hello = Session(server), user("hi")
    audio = {"type": "audio", "source": {"type": "data", "value": "AA==", "mimeType": "audio/wav"}}
    for response, cause in [
        (post(session), "no new user message"),
        (post(session, hello, threadId=""), "threadId"),
        (post(session, hello, runId=None), "runId"),
        (post(session, {"id": "1", "role": "robot"}), "messages.0"),
        (post(session, user(" ")), "blank"),
        (post(session, user([audio])), "audio"),
        (post(session, hello, tools=[{"name": "bash", "description": ""}]), "bash"),
        (post(session, hello, tools=[{"name": "a", "description": "", "parameters": 3}]), "tools.0"),
        (post(session, hello, state=json.loads("[" * 300 + "]" * 300)), "nested"),
        (session.http.post("/api/ag-ui", json=[]), "JSON object"),
    ]:
        status, message = refusal(response)
        assert (status, cause in message) == (400, True), message
    assert events_of(post(session, hello))[-1]["type"] == "RUN_FINISHED"


def test_a_run_that_a_shutdown_cuts_short_ends_with_an_error(client, launch):
    server = launch(PI_SHUTDOWN_DRAIN_TIMEOUT_SECONDS="0")
    thread = Thread(client, server)
    thread.send(user("one"))
    running = pool.submit(thread.play, call("ls"), slow(30))
    eventually(lambda: thread.stored("tool"))
    server.send(signal.SIGTERM)
    assert running.result().last["code"] == "SHUTDOWN_TIMEOUT"


def test_openapi_describes_the_route(server):
    operation = Session(server).get("/openapi.json")["paths"]["/api/ag-ui"]["post"]
    assert [parameter["name"] for parameter in operation["parameters"]] == ["agent"]
    assert "threadId" in operation["requestBody"]["content"]["application/json"]["schema"]["required"]
    assert "text/event-stream" in operation["responses"]["200"]["content"]
