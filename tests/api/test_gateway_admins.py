"""Who is an admin behind a gateway."""

from tests.support.api import Session

ADMINS_ONLY = ("GET /api/audit", "GET /api/usage", "GET /api/usage/today", "POST /api/catalog/reload")


def rights(node, *headers):
    """What /api/me says about being an admin, and the statuses of the admins' routes."""
    http, sent = Session(node).http, list(headers)
    statuses = {http.request(*route.split(), headers=sent).status_code for route in ADMINS_ONLY}
    return http.get("/api/me", headers=sent).json()["admin"], statuses


def test_without_pi_auth_everyone_is_an_admin(node):
    assert rights(node) == (True, {200})


def test_behind_a_gateway_nobody_is_an_admin_by_default(launch):
    node = launch(PI_AUTH="gateway")
    assert rights(node) == rights(node, ("X-Admin", "true")) == (False, {403})
    assert Session(node).say("hi").answer == "ok"


def test_only_true_in_the_named_header_makes_an_admin(launch):
    node = launch(PI_AUTH="gateway", PI_GATEWAY_ADMIN_HEADER="X-Is-Admin")
    for value in ("true", "TRUE", "True"):
        assert rights(node, ("x-is-ADMIN", value)) == (True, {200}), value
    for value in ("", "false", "1", "yes", "true, false"):
        assert rights(node, ("X-Is-Admin", value)) == (False, {403}), value
    assert rights(node) == rights(node, ("X-Admin", "true")) == (False, {403})
    # A gateway that appends its header leaves the caller's own in front of it.
    assert rights(node, ("X-Is-Admin", "true"), ("X-Is-Admin", "false")) == (False, {403})
