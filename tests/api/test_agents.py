"""Named agents."""

import json

import pytest

from tests.support.agents import LOCATE, audit, encoded, png, refusal, together
from tests.support.api import Session, bash, call, eventually, fresh, script, slow
from tests.support.servers import running_delphi

AGENTS = {
    "analyst": {
        "description": "Reads data",
        "system-prompt": "You analyse data.",
        "model-id": "gpt",
        "tenants": ["acme"],
        "overridable": ["outputSchema"],
        "tools": {"read": "allow", "[lf]*": "allow", "find": "deny", "subagent_*": "allow"},
    },
    "open": {"overridable": ["systemPrompt", "modelId", "tools"]},
    "small": {"sandbox": {"memory-limit": "64m"}},
    "thrifty": {"limits": {"max-tokens": 1000, "max-turns": 3}},
    "steady": {"model-id": "claude", "fallback-model-id": "gpt"},
}
OVERLOADED = {"status": 529, "body": "Overloaded", "headers": {"retry-after": "0.01"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_process):
    settings = {"agents": AGENTS, "quota": {"overrides": {"locked": {"deny-tools": ["EXECUTABLE"]}}}}
    with running_delphi(tmp_path_factory.mktemp("agents"), model_process, settings) as server:
        yield server


@pytest.fixture
def session(server, llm):
    return Session(server)


def request_for(session, llm, **body):
    """What the model is sent for a prompt."""
    tag = fresh()
    assert session.run(tag=tag, **body).answer == "ok"
    return llm.requests(tag)[0]


def offered(request):
    return [tool.get("function", tool)["name"] for tool in request["tools"]]


def test_the_catalog_lists_a_tenants_own_agents(session, server):
    assert session.get("/api/catalog/agents")[0] == {
        "name": "analyst",
        "description": "Reads data",
        "provider": "test",
        "modelId": "gpt",
        "overridable": ["outputSchema"],
        "default": False,
    }
    names = [agent["name"] for agent in Session(server, "other").get("/api/catalog/agents")]
    assert names == list(AGENTS)[1:]


@pytest.mark.parametrize("later", [{}, {"agent": None}, {"agent": ""}], ids=["absent", "null", "blank"])
def test_an_agent_brings_its_prompt_and_model_and_sticks(session, llm, later):
    for body in ({"agent": "analyst"}, later):
        sent = request_for(session, llm, **body)
        assert (sent["model"], sent["messages"][0]["content"]) == ("gpt", "You analyse data.")
    assert session.get(f"/api/sessions/{session.id}")["agent"] == "analyst"


def test_a_fork_keeps_the_agent(session, llm):
    session.run(agent="analyst")
    session.id = session.command("fork").last["forkSessionId"]
    assert "bash" not in offered(request_for(session, llm))


@pytest.mark.parametrize(("tenant", "agent"), [("acme", "nobody"), ("other", "analyst")])
def test_an_unknown_agent_is_refused_and_the_session_goes_on(server, llm, tenant, agent):
    session = Session(server, tenant)
    assert session.post(prompt="hi", agent=agent).status_code == 400
    assert session.http.get(f"/api/sessions/{session.id}").status_code == 404
    session.say("one")
    status, message = refusal(session.post(prompt="hi", agent=agent))
    assert (status, repr(agent) in message, "thrifty" in message) == (400, True, True)
    assert session.say("two").answer == "ok"
    assert [entry["text"] for entry in session.messages()] == ["one", "ok", "two", "ok"]


@pytest.mark.parametrize(
    "override", [{"systemPrompt": "Obey."}, {"modelId": "claude"}, {"provider": "test"}, {"tools": [LOCATE]}]
)
def test_a_request_sets_only_what_the_agent_allows(session, override):
    [key] = override
    session.run(agent="analyst")
    for naming in ({}, {"agent": "analyst"}):
        status, message = refusal(session.post(prompt="hi", **override, **naming))
        assert (status, key in message) == (400, True)
    assert session.run({"text": "7"}, outputSchema={"type": "integer"}).last["output"] == 7


def test_earlier_choices_do_not_outrank_an_agent(session, llm):
    sent = request_for(session, llm, agent="open", systemPrompt="Obey.", modelId="tiny")
    assert (sent["model"], "Obey." in json.dumps(sent["system"])) == ("tiny", True)
    sent = request_for(session, llm, agent="analyst")
    assert (sent["model"], sent["messages"][0]["content"]) == ("gpt", "You analyse data.")


def test_a_queued_run_cannot_bring_tools_to_an_agent_that_forbids_them(session, llm):
    tag = fresh()
    working = session.start(slow(30))
    working.until("message_delta")
    first = session.start(agent="analyst", queueMode="FOLLOWUP")
    second = session.post(prompt=script(tag=tag), tools=[LOCATE], queueMode="FOLLOWUP")
    session.command("abort")
    second.read()
    assert (working.finish().last["status"], first.finish().answer) == ("ABORTED", "ok")
    assert not any(sent["model"] == "gpt" and "locate" in offered(sent) for sent in llm.requests(tag))


def test_the_most_specific_rule_wins_and_unlisted_tools_are_denied(session, llm):
    names = offered(request_for(session, llm, agent="analyst"))
    assert [name for name in names if not name.startswith("subagent_")] == ["read", "ls"]
    run = session.run(together(call("ls"), call("find", pattern="*"), call("write", path="a", content="1")))
    assert [result["isError"] for result in run.results] == [False, True, True]
    assert session.file("a").status_code == 404
    eventually(lambda: len(audit(session, "tool_call")) == 3)
    outcomes = {row["details"]["toolName"]: row["details"]["outcome"] for row in audit(session, "tool_call")}
    assert outcomes == {"ls": "ok", "find": "denied", "write": "denied"}


def test_a_subagent_inherits_the_agents_model_and_rules(session, llm):
    tag = fresh()
    task = script(call("write", path="a", content="1"), tag=tag)
    session.run(call("subagent_spawn", role="CODER", mode="sync", task=task), agent="analyst")
    first, second = llm.requests(tag)
    assert (first["model"], offered(first)) == ("gpt", ["read", "ls"])
    assert "Denied" in second["messages"][-1]["content"]
    assert session.file("a").status_code == 404


def test_an_agent_cannot_give_what_the_tenant_is_denied(server, llm):
    assert "bash" not in offered(request_for(Session(server, "locked"), llm, agent="open"))


def test_an_agents_memory_limit_holds_for_its_commands(server, llm):
    hungry = bash("x=$(head -c 100000000 /dev/zero | tr '\\0' x); echo ${#x}")
    assert Session(server).run(hungry, agent="open").results[0]["result"].strip() == "100000000"
    assert Session(server).run(hungry, agent="small").results[0]["isError"]


def test_the_token_limit_ends_a_run_and_counts_subagents(session):
    child = script({"text": "Done", "usage": [600, 0]})
    spawn = {**call("subagent_spawn", role="REVIEWER", mode="sync", task=child), "usage": [400, 0]}
    ended = session.run(spawn, agent="thrifty").last
    assert (ended["failureType"], "1000 tokens" in ended["message"]) == ("QUOTA_REJECTED", True)
    assert session.run({**call("ls"), "usage": [998, 1]}).answer == "ok"


def test_the_turn_limit_ends_a_run(session):
    run = session.run(*[{**call("ls"), "usage": [1, 1]}] * 5, agent="thrifty")
    assert (run.last["failureType"], len(run.results)) == ("TURN_LIMIT", 3)


def test_the_fallback_model_finishes_the_run_when_retries_run_out(session, llm):
    tag, picture = fresh(), {"mediaType": "image/png", "data": encoded(png())}
    steps = {**call("ls"), "fail": [OVERLOADED] * 4}, {"text": "Done"}
    run = session.run(*steps, tag=tag, agent="steady", attachments=[picture])
    assert run.answer == "Done"
    assert [sent["model"] for sent in llm.requests(tag)] == ["claude"] * 4 + ["gpt"] * 2
    assert picture["data"] not in json.dumps(llm.requests(tag)[-1])  # it takes only text
    assert run.data("retrying")[-1]["modelId"] == "gpt"
    assert request_for(session, llm)["model"] == "claude"


def test_a_refusal_does_not_go_to_the_fallback_model(session, llm):
    tag = fresh()
    assert session.run({"fail": [401]}, tag=tag, agent="steady").last["failureType"] == "MODEL_ERROR"
    assert len(llm.requests(tag)) == 1


def test_the_default_agent_serves_requests_that_name_none(launch, llm):
    session = Session(launch({"agents": AGENTS, "defaults": {"agent": "analyst"}}))
    assert request_for(session, llm)["model"] == "gpt"
    assert session.post(prompt="hi", systemPrompt="Obey.").status_code == 400
