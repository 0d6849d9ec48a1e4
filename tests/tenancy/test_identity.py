import asyncio
import base64
import dataclasses
import json
import random
import subprocess
import sys
import time

import jwt
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from delphi_agent.errors import BadRequest, Forbidden, Unauthorized, Unavailable
from delphi_agent.settings.schema import Settings
from delphi_agent.store.sqlite import SqliteStore
from delphi_agent.tenancy import tokens
from delphi_agent.tenancy.identity import Authenticator, Caller
from delphi_agent.tenancy.keys import create_key

SECRET = "s" * 64
ISSUER = "https://id.example"
JWT = {"auth": "jwt", "jwt_issuer": ISSUER, "jwt_audience": "delphi"}


def named(tenant="acme", user="user-1"):
    return {"x-tenant-id": tenant, "x-user-id": user.encode().decode("latin-1")}


def bearer(secret):
    return {"authorization": f"Bearer {secret}"}


def token(key=SECRET, algorithm="HS256", kid=None, **claims):
    base = {"iss": ISSUER, "aud": "delphi", "exp": time.time() + 60, "tenant": "acme", "sub": "user-1"}
    claims = {name: value for name, value in (base | claims).items() if value is not None}
    return bearer(
        jwt.encode(claims, key and jwt.Key.load(key, algorithm), algorithm, headers=kid and {"kid": kid})
    )


def by_secret(**settings):
    return Authenticator(Settings(**JWT, jwt_secret=SECRET, **settings), None)


@pytest.fixture
async def store(tmp_path):
    store = SqliteStore(tmp_path / "delphi.db")
    await store.open()
    yield store
    await store.close()


@pytest.mark.parametrize("tenant", ["", "a/b", "..", "a b", "é", "a\n", "a" * 65])
def test_a_bad_tenant_is_refused(tenant):
    with pytest.raises(BadRequest, match="tenant id"):
        Caller(tenant, "user-1")


@pytest.mark.parametrize("user", ["", " a", "a ", "a\r\nb", "a\0", "\ud800", "a" * 257])
def test_a_bad_user_is_refused(user):
    with pytest.raises(BadRequest, match="user id"):
        Caller("acme", user)


def test_a_caller_is_frozen_and_no_admin_by_default():
    caller = Caller("a" * 64, "u" * 256)
    assert caller.admin is False
    with pytest.raises(dataclasses.FrozenInstanceError):
        caller.admin = True


@pytest.mark.parametrize("mode", [None, "gateway"])
async def test_header_modes(mode):
    auth = Authenticator(Settings(auth=mode), None)
    for user in ["user-1@example.com", "auth0|12 3", "用户一", "пользователь", "voilà"]:
        assert await auth.identify(named(user=user)) == Caller("acme", user, admin=mode is None)
    for headers in [{}, {"x-tenant-id": "acme"}, {"x-user-id": "user-1"}, named(tenant=""), named(user="")]:
        with pytest.raises(Unauthorized, match="X-Tenant-Id and X-User-Id"):
            await auth.identify(headers)
    with pytest.raises(BadRequest, match="UTF-8"):
        await auth.identify({"x-tenant-id": "acme", "x-user-id": "\xff"})
    assert await auth.admit({}) is None


def test_only_loopback_hosts_are_answered_while_auth_is_unset():
    local = ["localhost", "LOCALHOST:8080", "127.0.0.1:80", "127.8.0.1", "[::1]", "[::1]:8080"]
    other = [
        "",
        None,
        "app.example",
        "localhost.example",
        "127.0.0.1.example",
        "0.0.0.0",
        "localhost:1@a.example",
    ]
    unset, gateway = (Authenticator(Settings(auth=mode), None) for mode in (None, "gateway"))
    assert [host for host in local + other if unset.allows_host(host)] == local
    assert all(map(gateway.allows_host, local + other))


async def test_a_key_names_its_caller_until_it_is_revoked(store, tmp_path):
    auth = Authenticator(Settings(auth="keys"), store)
    key, secret = await create_key(store, "acme", "user-1", False)
    assert await auth.identify(bearer(secret)) == Caller("acme", "user-1")
    assert await auth.identify({"authorization": f"bearer  {secret}"} | named()) == Caller("acme", "user-1")
    await auth.admit(bearer(secret))
    for headers in [named(tenant="rival"), named(user="user-2")]:
        with pytest.raises(Forbidden):
            await auth.identify(bearer(secret) | headers)

    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert key.hash.encode() in stored
    assert secret.encode() not in stored

    await store.remove_key(key.id)
    with pytest.raises(Unauthorized, match="revoked"):
        await auth.identify(bearer(secret))


async def test_a_key_without_a_user_names_any(store):
    auth = Authenticator(Settings(auth="keys"), store)
    _, secret = await create_key(store, "acme", None, True)
    assert await auth.identify(bearer(secret) | named(user="用户")) == Caller("acme", "用户", admin=True)
    await auth.admit(bearer(secret))
    with pytest.raises(Unauthorized, match="X-User-Id"):
        await auth.identify(bearer(secret))


async def test_headers_alone_do_not_pass_for_a_key(store):
    auth = Authenticator(Settings(auth="keys"), store)
    key, secret = await create_key(store, "acme", "user-1", False)
    for headers in [{}, bearer(""), bearer("\xff"), bearer(key.hash), {"authorization": f"Basic {secret}"}]:
        for check in (auth.identify, auth.admit):
            with pytest.raises(Unauthorized):
                await check(headers | named())


async def test_no_key_is_made_for_a_bad_name(store):
    for tenant, user in [("a/b", None), ("acme", "")]:
        with pytest.raises(BadRequest):
            await create_key(store, tenant, user, False)
    assert await store.keys(None) == []


async def test_a_token_names_its_caller():
    auth = by_secret()
    assert await auth.identify(token()) == Caller("acme", "user-1")
    assert await auth.identify(token(tenant=7, sub=8, aud=["x", "delphi"], admin=True)) == Caller(
        "7", "8", True
    )
    with pytest.raises(Forbidden):
        await auth.identify(token() | named(user="user-2"))
    with pytest.raises(Unauthorized, match="Bearer TOKEN"):
        await auth.admit(named())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"exp": 1}, "expired"),
        ({"exp": None}, "exp"),
        ({"exp": [1]}, "refused"),
        ({"exp": float("inf")}, "refused"),
        ({"nbf": 2**40}, "not yet valid"),
        ({"iss": ISSUER[:-1]}, "issuer"),
        ({"iss": None}, "iss"),
        ({"aud": "other"}, "Audience"),
        ({"aud": None}, "aud"),
        ({"key": "t" * 64}, "Signature"),
        ({"algorithm": "HS512"}, "signed with HS256"),
        ({"algorithm": "none", "key": None}, "signed with HS256"),
        ({"tenant": None}, "claim tenant"),
        ({"tenant": ["acme"]}, "claim tenant"),
        ({"tenant": "a/b"}, "tenant id"),
        ({"sub": None}, "claim sub"),
        ({"sub": ""}, "user id"),
    ],
)
async def test_a_bad_token_is_refused_with_its_cause(change, cause):
    with pytest.raises(Unauthorized, match=cause):
        await by_secret().identify(token(**change) | named())


async def test_a_garbled_token_is_a_401():
    auth, rng = by_secret(), random.Random(1)
    head, rest = token()["authorization"].removeprefix("Bearer ").split(".", 1)
    heads = ["[]", "[" * 5000, '{"alg": []}', '{"alg": "HS256", "kid": {}}', '{"alg": "HS256", "crit": 1}']
    garbled = [base64.urlsafe_b64encode(text.encode()).decode().rstrip("=") for text in heads]
    garbled += [head[:at] + rng.choice(".\xff %") + head[at:] for at in range(len(head))]
    for start in garbled:
        with pytest.raises(Unauthorized):
            await auth.identify(bearer(f"{start}.{rest}"))


async def test_claims_may_be_nested_or_hold_dots():
    auth = by_secret(
        jwt_tenant_claim="https://app.example/org.id",
        jwt_user_claim="email",
        jwt_admin_claim="realm_access.roles",
        jwt_admin_role="owner",
    )
    claims = {"https://app.example/org": {"id": "big"}, "email": "user-1@example.com"}
    for roles, admin in [(["a", "owner"], True), ("a owner", True), (["admin"], False), ("co-owner", False)]:
        caller = await auth.identify(token(**claims, realm_access={"roles": roles}))
        assert caller == Caller("big", "user-1@example.com", admin)
    assert not (await auth.identify(token(**claims, realm_access="owner"))).admin


class Issuer:
    def __init__(self):
        self.keys, self.fetches, self.fault = {}, 0, None

    def add(self, kid, algorithm="ES256"):
        elliptic = algorithm == "ES256"
        key = ec.generate_private_key(ec.SECP256R1()) if elliptic else rsa.generate_private_key(65537, 2048)
        public = jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True)
        self.keys[kid] = public | {"kid": kid}
        return token(key, algorithm, kid)

    async def answer(self, request):
        self.fetches += 1
        unusable = [7, {"kty": "RSA", "kid": "broken"}, {"kty": "oct", "k": "c2VjcmV0", "kid": "shared"}]
        return web.Response(
            **(self.fault or {"text": json.dumps({"keys": [*unusable, *self.keys.values()]})})
        )


@pytest.fixture
async def issuer():
    issuer, app = Issuer(), web.Application()
    app.router.add_get("/jwks", issuer.answer)
    async with TestServer(app) as issuer.server:
        issuer.auth = Authenticator(Settings(**JWT, jwt_jwks_url=str(issuer.server.make_url("/jwks"))), None)
        yield issuer
        await issuer.auth.close()


async def test_published_keys_are_fetched_once(issuer):
    signed = [issuer.add("a"), issuer.add("b", "RS256")]
    callers = await asyncio.gather(*map(issuer.auth.identify, signed * 20))
    assert set(callers) == {Caller("acme", "user-1")}
    stranger = ec.generate_private_key(ec.SECP256R1())
    for kid in ["a", "b", "broken", None, *map(str, range(20))]:
        with pytest.raises(Unauthorized):
            await issuer.auth.identify(token(stranger, "ES256", kid))
    with pytest.raises(Unauthorized, match="RS256 or ES256"):
        await issuer.auth.identify(token(kid="shared"))
    assert issuer.fetches == 1


async def test_keys_rotate(issuer, monkeypatch):
    monkeypatch.setattr(tokens, "FETCH_GAP_SECONDS", 0)
    old = issuer.add("old")
    await issuer.auth.identify(old)
    new = issuer.add("new")
    assert await issuer.auth.identify(new) == await issuer.auth.identify(old)

    async def until_refused():
        while True:
            await issuer.auth.identify(old)
            await asyncio.sleep(0.01)

    del issuer.keys["old"]
    monkeypatch.setattr(tokens, "FRESH_SECONDS", 0)
    with pytest.raises(Unauthorized, match="does not publish"):
        await asyncio.wait_for(until_refused(), 10)


@pytest.mark.parametrize("fault", [{"status": 500}, {"text": "<html>"}, {"text": "[]"}])
async def test_an_issuer_that_is_down_gives_503_and_is_not_stormed(issuer, monkeypatch, fault):
    signed, issuer.fault = issuer.add("a"), fault
    for _ in range(5):
        with pytest.raises(Unavailable, match="PI_JWT_JWKS_URL"):
            await issuer.auth.identify(signed)
    assert issuer.fetches == 1
    issuer.fault = None
    monkeypatch.setattr(tokens, "FETCH_GAP_SECONDS", 0)
    assert await issuer.auth.identify(signed) == Caller("acme", "user-1")


async def test_known_keys_outlast_an_outage_for_a_while(issuer, monkeypatch):
    signed = issuer.add("a")
    await issuer.auth.identify(signed)
    await issuer.server.close()
    monkeypatch.setattr(tokens, "FETCH_GAP_SECONDS", 0)
    monkeypatch.setattr(tokens, "FRESH_SECONDS", 0)
    with pytest.raises(Unavailable):
        await issuer.auth.identify(issuer.add("b"))
    assert await issuer.auth.identify(signed) == Caller("acme", "user-1")
    monkeypatch.setattr(tokens, "USABLE_SECONDS", 0)
    with pytest.raises(Unavailable):
        await issuer.auth.identify(signed)


def test_pyjwt_is_imported_only_for_tokens():
    code = (
        "import sys; from delphi_agent.tenancy.identity import Authenticator, Settings;"
        "Authenticator(Settings(auth='keys'), None); print('jwt' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
