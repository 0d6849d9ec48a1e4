"""Nobody reaches what is somebody else's. The routes come from the OpenAPI document, so none is missed."""

import re

import httpx
import pytest

from tests.support.api import Session, call, fresh
from tests.support.scenes import archive, busy, error, everything, head, own_tenant, routes, stop, texts, url

# A new route under /api must be a private one, which strangers get 404 from, or be named here.
PUBLIC = {f"GET /api/catalog/{name}" for name in ("models", "prompts", "resources")}
CALLERS_OWN = {  # these name no session, and answer with what is the caller's
    "GET /api/me",
    "GET /api/sessions",
    "GET /api/catalog/agents",
    "GET /api/catalog/skills",
    "GET /api/catalog/skills/{name}",
    "POST /api/catalog/reload",
}
TENANT_WIDE = {"GET /api/audit", "GET /api/usage", "GET /api/usage/today"}
COMMANDS = ("abort", "steer", "continue", "compact", "fork", "navigate", "respond", "prune")
SECRET = "PRIVATE-TEXT"


def requests_for(route, owner, run_id, entry_id):
    """Valid requests on this route that aim at the owner's session."""
    method, template = route.split()
    known = {"session_id": owner.id, "run_id": run_id, "path": "note", "name": "plain"}
    path = re.sub(r"\{(\w+)\}", lambda found: known[found[1]], template)
    body = {"sessionId": owner.id, "prompt": "hi", "name": "renamed"}
    if route in ("POST /api/chat/stream", "POST /api/runs"):
        args = {"entryId": entry_id, "runId": run_id, "responses": [{"toolCallId": "c", "decision": "allow"}]}
        options = [{"json": {**body, "queueMode": mode}} for mode in ("REJECT", "STEER", "INTERRUPT")]
        options += [{"json": {**body, "command": name, "commandArgs": args}} for name in COMMANDS]
    elif route == "GET /api/chat/events":
        options = [{"params": {"sessionId": owner.id}}, {"params": {"runId": run_id}}]
    elif "ag-ui" in path:
        message = {"id": fresh(), "role": "user", "content": "hi"}
        empty = {"state": {}, "tools": [], "context": [], "forwardedProps": {}}
        options = [{"json": {"threadId": owner.id, "runId": fresh(), "messages": [message], **empty}}]
    elif method == "PUT":
        options = [{"content": archive({"note": b"changed"})}]
    elif route == "POST /api/sessions":
        options = [{"json": {"sessionId": owner.id, "name": "renamed"}}]
    else:
        options = [{"json": {"name": "renamed"}} if method in ("POST", "PATCH") else {}]
    return [{"method": method, "url": path, **option} for option in options]


@pytest.fixture
def walk(furnished):
    """The owner, and every request on every /api route. Afterwards nothing of the owner's has changed."""
    owner = own_tenant(furnished)
    owner.run(call("write", path="note", content=SECRET), {"text": SECRET}, name=SECRET)
    entry, run = head(owner), busy(owner)
    before = everything(owner)
    under_api = [route for route in routes(furnished) if " /api/" in route]
    assert set(under_api) > PUBLIC | CALLERS_OWN | TENANT_WIDE
    yield owner, [(r, each) for r in under_api for each in requests_for(r, owner, run.run_id, entry)]
    assert everything(owner) == before
    stop(owner, run)
    owner.run({"text": "a steer that got in would show now"})
    assert len(texts(owner, "user")) == 3


def status_of(client, request, **more):
    with client.stream(**{**request, **more}) as response:
        return response.status_code


def test_only_probes_and_pages_lie_outside_api(furnished):
    outside = [route for route in routes(furnished) if " /api/" not in route]
    assert [route for route in outside if not route.startswith("GET /actuator/")] in ([], ["GET /"])


@pytest.mark.parametrize("headers", [{}, {"X-Tenant-Id": "acme"}, {"X-User-Id": "user-1"}], ids=str)
def test_every_route_needs_an_identity(walk, furnished, headers):
    with httpx.Client(base_url=furnished.url, headers=headers, trust_env=False) as nobody:
        for route, request in walk[1]:
            assert status_of(nobody, request) == (200 if route in PUBLIC else 401), request


def test_every_route_refuses_another_tenants_namespace(walk, furnished):
    owner, requests = walk
    rival = own_tenant(furnished)
    for route, request in requests:
        if route not in PUBLIC:
            params = {**request.get("params", {}), "namespace": owner.tenant}
            assert status_of(rival.http, request, params=params) == 403, request
        if route in ("POST /api/chat/stream", "POST /api/runs", "POST /api/sessions"):
            assert status_of(rival.http, request, json={**request["json"], "namespace": owner.tenant}) == 403


def test_every_route_hides_a_session_from_another_user(walk, furnished):
    owner, requests = walk
    colleague = Session(furnished, owner.tenant, "user-2")
    for route, request in requests:
        if route in PUBLIC | CALLERS_OWN:
            response = colleague.http.request(**request)
            assert (response.status_code, owner.id in response.text) == (200, False), request
        elif route in TENANT_WIDE:  # without PI_AUTH every user counts as an admin
            assert SECRET not in colleague.http.request(**request).text
        else:
            assert status_of(colleague.http, request) == 404, request


def test_every_route_hides_a_session_from_another_tenant(walk, furnished):
    owner, requests = walk
    for route, request in requests:
        rival = Session(furnished, fresh(), owner.user, owner.id)
        creates = request["method"] in ("POST", "PUT") and "command" not in request.get("json", {})
        if creates or route in PUBLIC | CALLERS_OWN | TENANT_WIDE:
            response = rival.http.request(**request)  # at most it makes a session of its own by that id
            assert response.is_success, request
            assert SECRET not in response.text
            assert owner.tenant not in response.text
        else:
            assert status_of(rival.http, request) == 404, request
        rival.http.close()


def test_share_sessions_opens_them_within_the_tenant_only(furnished):
    owner = Session(furnished, "open")
    colleague = Session(furnished, "open", "user-2", owner.id)
    run = owner.run(call("write", path="note", content="shared"))
    assert colleague.file("note").text == "shared"
    assert colleague.follow(run.run_id).finish().events == run.events
    assert owner.id in [found["id"] for found in colleague.get("/api/sessions")]
    theirs = colleague.say("hi")
    assert {event["userId"] for event in theirs.events} == {"user-2"}
    assert (owner.get(url(owner))["userId"], owner.get(f"/api/runs/{theirs.run_id}")["userId"]) == (
        "user-1",
        "user-2",
    )
    assert error(Session(furnished, "rival").http.get(url(owner))) == (404, "not_found")


def test_a_hidden_session_looks_like_none(session, node):
    stranger = Session(node, user="user-2")
    absent = stranger.http.get(url(session)).json()
    session.say("hi")
    assert stranger.http.get(url(session)).json() == absent
