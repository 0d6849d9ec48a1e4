"""Quotas, policy, the audit log and usage."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.api import Session, bash, call, fresh
from tests.support.scenes import busy, error, files, offered, own_tenant, queue, spawn, stop, together, url


def test_concurrent_sessions_are_capped_for_one_tenant(furnished):
    first, second = Session(furnished, "narrow"), Session(furnished, "narrow", "user-2")
    run = busy(first)
    assert second.say("hi").last["reason"] == "CONCURRENT_SESSIONS"
    refused = second.http.post("/api/runs", json={"prompt": "hi"})
    assert (error(refused), "retry-after" in refused.headers) == ((429, "concurrent_sessions"), True)
    assert second.get("/api/sessions") == []
    assert Session(furnished).say("hi").answer == "ok"
    later = queue(first, {"text": "later"})
    stop(first, run)
    assert later.finish().answer == "later"
    assert [each.say("hi").answer for each in (second, first) * 5] == ["ok"] * 10


def test_a_run_refused_for_concurrency_counts_against_the_rate_limit(furnished):
    first, second = Session(furnished, "narrow-hasty"), Session(furnished, "narrow-hasty")
    run = busy(first)
    assert second.say("hi").last["reason"] == "CONCURRENT_SESSIONS"
    stop(first, run)
    assert error(second.post(prompt="hi")) == (429, "rate_limited")


def test_the_daily_token_limit_is_checked_before_every_model_call(furnished, llm):
    session, tag = Session(furnished, "poor"), fresh()
    run = session.run(*[{**call("ls"), "usage": [600, 10]}] * 5, tag=tag)
    assert (run.last["failureType"], len(llm.requests(tag))) == ("QUOTA_REJECTED", 2)
    colleague = Session(furnished, "poor", "user-2")
    for refused in (colleague.say("hi"), session.command("continue"), session.command("compact", keep=0)):
        assert (refused.names, refused.last["reason"]) == (["quota_rejected"], "DAILY_TOKENS")
    refused = colleague.http.post("/api/runs", json={"prompt": "hi"})
    assert error(refused) == (429, "daily_tokens")
    then = datetime.now(UTC) + timedelta(seconds=int(refused.headers["retry-after"]))
    assert (then.hour, then.minute) == (0, 0)
    assert colleague.get("/api/sessions") == []


def test_the_rate_limit_counts_runs_and_compactions_only(furnished):
    session = Session(furnished, "hasty")
    session.say("hi")
    session.command("compact", keep=0)
    session.command("fork")
    assert session.post(prompt=" ").status_code == 400
    run = busy(session)
    assert session.say("hi").last["reason"] == "SESSION_BUSY"
    colleague = Session(furnished, "hasty", "user-2")
    for refused in (colleague.post(prompt="hi"), session.post(prompt="hi", queueMode="INTERRUPT")):
        assert error(refused) == (429, "rate_limited")
        assert 1 <= int(refused.headers["retry-after"]) <= 61
    assert colleague.get("/api/sessions") == []
    assert session.command("steer", "fine").last["applied"] is True
    stop(session, run)
    assert session.post(command="compact").status_code == 429
    assert Session(furnished).say("hi").answer == "ok"
    reasons = [row["details"]["reason"] for row in session.get("/api/audit") if row["action"] == "refused"]
    assert reasons == ["RATE_LIMIT"] * 3 + ["SESSION_BUSY"]


def test_denied_tools_are_neither_offered_nor_run_by_any_agent(furnished, llm):
    session, tag = Session(furnished, "wary"), fresh()
    tries = together(bash("touch ran"), call("write", path="written", content=""))
    run = session.run(tries, spawn(tries, tag=tag), tag=tag)
    assert [offered(r) & {"bash", "edit", "write"} for r in llm.requests(tag)] == [{"write"}] * 5
    assert ("Denied" in run.results[0]["result"], files(session)) == (True, ["written"])
    rows = [row["details"] for row in session.get("/api/audit") if row["details"].get("toolName") == "bash"]
    assert [(row["role"], row["outcome"]) for row in rows] == [
        ("CODER", "denied"),
        ("ORCHESTRATOR", "denied"),
    ]


def test_the_built_in_tools_can_be_switched_off(launch, llm):
    session, tag = Session(launch(PI_TOOLS_BUILTIN_ENABLED="false")), fresh()
    assert session.run(bash("true"), tag=tag).results[0]["isError"]
    assert not offered(llm.requests(tag)[0]) & {"read", "write", "edit", "bash", "grep", "find", "ls"}


def test_the_audit_log_tells_who_did_what_without_the_content(node, llm):
    session = Session(node, fresh(), "user-1@example.com")
    session.upload("a", b"PRIVATE")
    run = session.run(together(call("grep", pattern="PRIVATE"), call("nothing")), {"text": "PRIVATE"})
    session.command("steer", "PRIVATE")
    session.command("fork")
    session.http.delete(url(session))
    rows = session.get("/api/audit")
    assert [row["action"] for row in reversed(rows)] == [
        *("file_uploaded", "run_started", "tool_call", "tool_call", "run_ended"),
        *("command", "command", "session_deleted"),
    ]
    assert {(r["namespace"], r["userId"], r["sessionId"]) for r in rows} == {
        (session.tenant, session.user, session.id)
    }
    calls = {(d["toolName"], d["outcome"], d["runId"]) for r in rows if "toolName" in (d := r["details"])}
    assert calls == {("grep", "ok", run.run_id), ("nothing", "error", run.run_id)}
    assert "PRIVATE" not in json.dumps(rows)

    middle = rows[3]["timestamp"]
    assert session.get("/api/audit", **{"from": middle}) == [r for r in rows if r["timestamp"] >= middle]
    assert session.get("/api/audit", to=middle) == [r for r in rows if r["timestamp"] <= middle]
    assert session.get("/api/audit", to=rows[0]["timestamp"][:10]) == rows
    assert session.get("/api/audit", to="2001-01-01") == []


@pytest.mark.parametrize("path", ["/api/audit", "/api/usage"])
@pytest.mark.parametrize(
    "query", [{"from": "soon"}, {"to": "2027-02-30"}, {"from": "2027-02-01", "to": "2027-01-01"}]
)
def test_a_bad_period_is_a_400(session, path, query):
    assert error(session.http.get(path, params=query)) == (400, "bad_request")


def test_usage_adds_up_by_user_and_model(node, llm):
    first = own_tenant(node)
    second = Session(node, first.tenant, "user-2")
    assert (first.get("/api/usage"), first.get("/api/usage/today")["totalRequests"]) == ([], 0)
    first.run({**call("ls"), "usage": [100, 7]}, {"text": "done", "usage": [120, 3]})
    first.run({"text": "priced", "usage": [1000, 100]}, modelId="gpt")
    cached = {"prompt_tokens": 500, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 400}}
    chunk = {"choices": [{"index": 0, "delta": {"content": "hi"}, "finish_reason": "stop"}], "usage": cached}
    second.run({"raw": f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"}, modelId="gpt")
    second.http.delete(url(second))

    def table(**query):
        names = "userId model totalInputTokens totalOutputTokens cacheReadTokens"
        names += " totalRequests totalToolCalls cost"
        return {tuple(row[name] for name in names.split()) for row in first.get("/api/usage", **query)}

    assert table() == {(None, None, 1720, 120, 400, 3, 1, 0.0041)}
    assert table(by="user") == {
        ("user-1", None, 1220, 110, 0, 2, 1, 0.003),
        ("user-2", None, 500, 10, 400, 1, 0, 0.0011),
    }
    assert table(by="model") == {
        (None, "test/claude", 220, 10, 0, 1, 1, 0),
        (None, "test/gpt", 1500, 110, 400, 2, 0, 0.0041),
    }
    assert len(table(by="user,model")) == 3
    today = datetime.now(UTC).date().isoformat()
    assert first.get("/api/usage", **{"from": today, "to": today}) == [first.get("/api/usage/today")]
    assert table(to="2001-01-01") == set()


@pytest.mark.parametrize("model", ["claude", "gpt"])
def test_an_aborted_reply_is_not_free(node, llm, model):
    session = own_tenant(node)
    run = session.start({"chunks": ["lorem ipsum " * 400, "more"], "gap": 100}, modelId=model)
    run.until("message_delta")
    stop(session, run)
    assert run.last["usage"]["inputTokens"] > 0
    assert session.get("/api/usage/today")["totalOutputTokens"] >= run.last["usage"]["outputTokens"] >= 1000
