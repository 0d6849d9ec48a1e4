"""A misspelt field or query parameter is refused, and the answer names the right one."""

import httpx
import pytest

from tests.support.api import Session, Stream, fresh
from tests.support.scenes import ORIGIN, error, url

RESPOND = {"command": "respond", "sessionId": "s"}


def refusal(response):
    assert error(response) == (400, "bad_request")
    return response.json()["message"]


@pytest.mark.parametrize("path", ["/api/chat/stream", "/api/runs"])
@pytest.mark.parametrize(
    ("body", "place", "meant"),
    [
        ({"sessionID": "s"}, "sessionID", "sessionId"),
        ({"SESSION-ID": "s"}, "SESSION-ID", "sessionId"),
        ({"promt": "hi"}, "promt", "prompt"),
        ({"model": "gpt"}, "model", "modelId"),
        ({"commandArgs": {"entryID": "1-a"}}, "commandArgs.entryID", "entryId"),
        ({"command_args": {"kep": 1}}, "command_args.kep", "keep"),
        (
            {**RESPOND, "commandArgs": {"responses": [{"toolCallId": "a"}, {"toolCallID": "b"}]}},
            "commandArgs.responses.1.toolCallID",
            "toolCallId",
        ),
        ({"tools": [{"name": "t", "inputschema": {}}]}, "tools.0.inputschema", "inputSchema"),
        ({"attachments": [{"data": "", "mimeType": "image/png"}]}, "attachments.0.mimeType", "mediaType"),
    ],
)
def test_an_unknown_field_is_named_with_the_nearest_real_one(node, path, body, place, meant):
    session = Session(node, fresh())
    response = session.http.post(path, json={"prompt": "hi", **body})
    assert refusal(response) == f"{place}: unknown field. Did you mean {meant}?"
    assert session.get("/api/sessions") == []


def test_the_session_routes_refuse_unknown_fields_too(session):
    created = session.http.post("/api/sessions", json={"projectkey": "p"})
    assert refusal(created) == "projectkey: unknown field. Did you mean projectKey?"
    renamed = session.http.patch(url(session), json={"Name": "n"})
    assert refusal(renamed) == "Name: unknown field. Did you mean name?"


def test_a_field_like_no_other_gets_the_list_of_fields(session):
    response = session.post(prompt="hi", tools=[{"name": "t", "zzz": 1}])
    assert (
        refusal(response) == "tools.0.zzz: unknown field. The fields here are name, description, inputSchema."
    )


def test_a_field_in_both_spellings_is_refused(session):
    response = session.post(prompt="hi", session_id="other")
    assert refusal(response) == "session_id: repeats sessionId. Send only one of them."


def test_snake_case_nulls_and_the_inside_of_schemas_are_accepted(session):
    tool = {"name": "t", "input_schema": {"type": "object", "x-anything": {"sessionID": 1}}, "strict": None}
    body = {
        "session_id": session.id,
        "sessionId": None,
        "prompt": "hi",
        "queue_mode": "reject",
        "tools": [tool],
    }
    assert Stream(session.http.post("/api/chat/stream", json=body)).finish().answer == "ok"
    assert session.http.patch(url(session), json={"name": "n", "other": None}).json()["name"] == "n"


def test_every_field_of_the_original_delphi_agent_is_accepted(session):
    body = {"projectKey": "p", "provider": "test", "modelId": "gpt", "queueMode": "FOLLOWUP", "command": ""}
    assert session.say("hi", **body, commandArgs={"keep": 2, "entryId": "1-a"}).answer == "ok"
    for path in ("audit", "usage", "usage/today", "catalog/skills", "catalog/models"):
        query = {
            "namespace": "acme",
            "from": "2020-01-01",
            "to": "2020-01-02",
            "limit": 5,
            "provider": "test",
        }
        assert session.http.get(f"/api/{path}", params=query).status_code == 200


@pytest.mark.parametrize(
    "unknown",
    [{"x" * 5_000_000: 1}, {f"field{n}": 1 for n in range(90_000)}],
    ids=["long name", "many names"],
)
def test_the_message_stays_short(session, unknown):
    for body in (unknown, {"tools": [{"name": "t"}] * 128 + [unknown]}, {"attachments": [unknown]}):
        assert len(refusal(session.post(prompt="hi", **body))) < 400


@pytest.mark.parametrize(
    ("path", "given", "meant"),
    [
        ("/api/chat/events", "sessionID", "sessionId"),
        ("/api/chat/events", "run_id", "runId"),
        ("/api/sessions", "Limit", "limit"),
        ("/api/sessions", "project", "projectKey"),
        ("/api/sessions/s/files/a/b.txt", "entryid", "entryId"),
        ("/api/catalog/skills", "limt", "limit"),
        ("/api/audit", "form", "from"),
        ("/api/audit", "TO", "to"),
        ("/api/me", "nameSpace", "namespace"),
    ],
)
def test_a_near_miss_of_a_query_parameter_is_refused(session, path, given, meant):
    response = session.http.get(path, params={"_": "1", given: "1"})
    assert refusal(response) == f"{given}: unknown query parameter. Did you mean {meant}?"


def test_a_misspelt_parameter_stops_an_upload(session):
    response = session.http.put(url(session, "/files/a.txt?projectkey=p"), content=b"a")
    assert "projectKey" in refusal(response)
    assert session.http.get(url(session)).status_code == 404


def test_unrelated_query_parameters_are_ignored(session):
    names = ["_", "t", "ts", "v", "cb", "r", "rand", "nocache", "timestamp", "top", "utm_source", "x" * 9000]
    session.upload("a.txt", b"a")
    for path in ("/api/usage", "/api/sessions", url(session, "/entries"), url(session, "/files/a.txt"), "/"):
        assert session.http.get(path, params=dict.fromkeys(names, "1")).status_code == 200, path
    assert error(session.http.get("/api/nothing?Limit=1")) == (404, "not_found")


def test_a_browser_can_read_the_refusal(furnished):
    response = Session(furnished).http.get("/api/sessions?Limit=1", headers={"Origin": ORIGIN})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (400, ORIGIN)


def test_the_ag_ui_route_ignores_what_it_does_not_know(session):
    message = {"id": "1", "role": "user", "content": "hi", "mood": "good"}
    body = {"threadId": session.id, "runId": "r", "messages": [message], "threadID": "x"}
    assert "RUN_FINISHED" in session.http.post("/api/ag-ui?agentId=a", json=body).text


def test_the_openapi_document_closes_request_bodies_and_nothing_else(node):
    schemas = httpx.get(node.url + "/openapi.json", trust_env=False).json()["components"]["schemas"]
    closed = {name for name, schema in schemas.items() if schema.get("additionalProperties") is False}
    assert closed == {
        "ChatRequest",
        "NewSession",
        "Renaming",
        "CommandArgs",
        "Answer",
        "ClientTool",
        "Attachment",
    }
