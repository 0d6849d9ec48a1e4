"""API keys, tokens, the gateway mode and CORS, against a running server."""

import subprocess
import time

import httpx
import jwt
import pytest

from tests.support.api import Session
from tests.support.scenes import ORIGIN, error, routes, url
from tests.support.servers import DELPHI, clean_environment

ADMINS_ONLY = ("GET /api/audit", "GET /api/usage", "GET /api/usage/today", "POST /api/catalog/reload")
JWT = {"PI_JWT_SECRET": "s" * 32, "PI_JWT_ISSUER": "issuer", "PI_JWT_AUDIENCE": "delphi"}


def bearer(node, secret, tenant="acme", user="user-1"):
    return Session(node, tenant, user, headers={"Authorization": f"Bearer {secret}"})


def as_admin(session):
    return {session.http.request(*route.split()).status_code for route in ADMINS_ONLY}


def check_closed(node):
    for session in (Session(node), bearer(node, "wrong")):
        for route in routes(node):
            expected = 401 if " /api/" in route else 200
            assert session.http.request(*route.split()).status_code == expected, route


def test_keys(launch, tmp_path):
    def keys(*args):
        done = subprocess.run(
            [*DELPHI, "keys", *args], cwd=tmp_path, env=clean_environment(), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    node = launch(PI_AUTH="keys", PI_LOG_LEVEL="DEBUG")
    check_closed(node)
    personal = keys("create", "--tenant", "acme", "--user", "user-1")
    backend = keys("create", "--tenant", "acme", "--admin")

    session = bearer(node, personal)
    assert session.say("hi").answer == "ok"
    assert bearer(node, personal, "", "").get("/api/me") == {
        "tenant": "acme",
        "user": "user-1",
        "admin": False,
    }
    for other in (
        bearer(node, personal, "rival"),
        bearer(node, personal, user="user-2"),
        bearer(node, backend, "x"),
    ):
        assert error(other.http.get("/api/me")) == (403, "forbidden")
    assert (as_admin(session), as_admin(bearer(node, backend))) == ({403}, {200})
    statuses = [
        bearer(node, backend, user=user).http.get(url(session)).status_code for user in ("user-1", "u2", "")
    ]
    assert statuses == [200, 404, 401]

    [id] = [line.split()[0] for line in keys("list").splitlines() if "user-1" in line]
    keys("revoke", id)
    refused = session.http.get("/api/me")
    assert (error(refused), refused.headers["www-authenticate"]) == ((401, "unauthorized"), "Bearer")
    stored = b"".join(file.read_bytes() for file in [node.log, *tmp_path.glob(".delphi/delphi.db*")])
    assert b"user-1" in stored
    assert personal.encode() not in stored


def test_tokens(launch):
    node = launch(PI_AUTH="jwt", PI_JWT_TENANT_CLAIM="org.id", **JWT)

    def token(secret=JWT["PI_JWT_SECRET"], algorithm="HS256", **claims):
        key = secret and jwt.Key.load(secret, algorithm)
        usual = {
            "iss": "issuer",
            "aud": "delphi",
            "exp": time.time() + 600,
            "sub": "user-1",
            "org": {"id": "acme"},
        }
        return jwt.encode({k: v for k, v in (usual | claims).items() if v is not None}, key, algorithm)

    check_closed(node)
    session = bearer(node, token())
    assert session.say("hi").answer == "ok"
    assert (as_admin(session), as_admin(bearer(node, token(admin=True)))) == ({403}, {200})
    assert bearer(node, token(sub="user-2"), "", "").http.get(url(session)).status_code == 404
    assert bearer(node, token(), "rival").http.get("/api/me").status_code == 403
    wrong = [{"exp": 1}, {"exp": None}, {"iss": "x"}, {"aud": "x"}, {"org": None}, {"secret": "x" * 32}]
    for claims in (*wrong, {"secret": None, "algorithm": "none"}):
        assert error(bearer(node, token(**claims)).http.get("/api/me")) == (401, "unauthorized"), claims


def test_only_a_gateway_opens_the_headers_to_other_host_names(node, launch):
    named = {"Host": "agents.example.com"}
    assert error(Session(node, headers=named).post(prompt="hi")) == (403, "forbidden")
    assert Session(launch(PI_AUTH="gateway"), headers=named).say("hi").answer == "ok"


@pytest.mark.parametrize(
    ("tenant", "user"), [("a/b", "u"), ("t" * 65, "u"), ("acme", "u" * 257), ("acme", "a\tb")]
)
def test_a_malformed_identity_is_a_400(node, tenant, user):
    assert error(Session(node, tenant, user).http.get("/api/me")) == (400, "bad_request")


def test_a_user_id_is_any_printable_text(node, llm):
    user = '用户 "1"+%s@example.com'
    session = Session(node, user=user.encode())
    assert session.say("hi").events[0]["userId"] == session.get(url(session))["userId"] == user


def test_cors_admits_only_the_listed_origins(node, furnished):
    def preflight(server, origin):
        asks = {"Access-Control-Request-Method": "PUT", "Access-Control-Request-Headers": "authorization"}
        response = httpx.options(
            server.url + "/api/runs", headers={"Origin": origin, **asks}, trust_env=False
        )
        return response.headers.get("access-control-allow-origin")

    assert preflight(furnished, ORIGIN) == ORIGIN
    assert preflight(furnished, "https://other.example.com") is preflight(node, ORIGIN) is None
    browser = Session(furnished, headers={"Origin": ORIGIN})
    for response in (browser.say("hi").response, browser.post()):
        assert response.headers["access-control-allow-origin"] == ORIGIN
        assert "X-Next-Cursor" in response.headers["access-control-expose-headers"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": ORIGIN, "Content-Type": "text/plain"}, 400),
        ({"Origin": ORIGIN}, 400),
        ({"Origin": ORIGIN, "Content-Type": "application/json; charset=utf-8"}, 201),
        ({"Content-Type": "text/plain"}, 201),
    ],
)
def test_a_page_must_say_that_it_sends_json(session, headers, status):
    assert session.http.post("/api/sessions", content="{}", headers=headers).status_code == status
