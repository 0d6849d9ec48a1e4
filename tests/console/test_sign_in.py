"""Each way of telling who the user is."""

import time

import jwt
import pytest
from playwright.async_api import expect

from delphi_agent.tenancy.identity import Caller
from delphi_agent.tenancy.keys import create_key
from tests.support.browser import button, chat, said

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def sign_in(page, *values):
    for number, value in enumerate(values):
        await page.locator("form input").nth(number).fill(value)
    await button(page, "Continue").click()


async def expect_identity(page, user, tenant):
    await expect(page.locator(".identity > *")).to_have_text([user, tenant])


async def test_a_local_user_needs_no_form_and_can_become_another(page, site):
    await expect_identity(page, "user-1", "local")
    await button(page, "Switch user").click()
    await sign_in(page, "acme", "用户-2")
    await expect_identity(page, "用户-2", "acme")


async def test_a_gateway_says_who_the_user_is(page, start):
    await page.set_extra_http_headers({"X-Tenant-Id": "acme", "X-User-Id": "user-7"})
    await start(auth="gateway")
    await expect_identity(page, "user-7", "acme")
    await expect(button(page, "Sign out")).to_have_count(0)


async def test_behind_a_gateway_only_an_admin_sees_the_reports(page, start):
    user = {"X-Tenant-Id": "acme", "X-User-Id": "user-7"}
    await page.set_extra_http_headers(user)
    await start(auth="gateway", gateway_admin_header="X-Admin")
    await chat(page, "Hello")
    for name in ("Usage", "Audit log"):
        await page.get_by_role("link", name=name).click()
        await expect(page.locator("h1")).to_have_text(name)
        await expect(page.locator("main")).to_contain_text("user-7 is not an admin of acme")
    await page.set_extra_http_headers({**user, "X-Admin": "true"})
    await page.reload()
    await expect(page.locator("main tbody")).to_contain_text("user-7")


async def test_a_key_signs_in_and_one_that_is_no_admins_is_told_so(page, start):
    site = await start(auth="keys")
    _, secret = await create_key(site.node.store, "acme")
    await sign_in(page, "dk_wrong")
    await expect(page.locator(".error-text")).to_contain_text("unknown or revoked")
    await sign_in(page, secret, "user-3")
    await chat(page, "Hello")
    await page.get_by_role("link", name="Audit log").click()
    await page.reload()
    await expect(page.locator("main")).to_contain_text("user-3 is not an admin of acme")
    await button(page, "Sign out").click()
    await expect(page.get_by_label("API key")).to_be_visible()
    assert secret not in await page.evaluate("JSON.stringify([sessionStorage, localStorage, location.href])")


async def test_a_token_signs_in(page, start):
    secret = "s" * 32
    await start(auth="jwt", jwt_secret=secret, jwt_issuer="issuer", jwt_audience=["delphi"])
    claims = {"iss": "issuer", "aud": "delphi", "tenant": "acme", "sub": "user-4", "exp": time.time() + 600}
    await sign_in(page, jwt.encode(claims, jwt.Key.load(secret, "HS256"), "HS256"))
    await expect_identity(page, "user-4", "acme")


async def test_under_a_prefix_the_hosts_cookie_signs_in_until_it_is_gone(page, start, model):
    def identify(request):
        return (user := request.cookies.get("user")) and Caller("acme", user)

    async def log_in():
        await expect(page.locator("form")).to_contain_text("Sign in to the application that hosts")
        await page.context.add_cookies([{"name": "user", "value": "user-5", "url": site.server.url}])
        await sign_in(page)

    site = await start("/apps/agent", {"model": model, "identify": identify})
    await log_in()
    await chat(page, "Hello")
    await page.context.clear_cookies()
    await page.evaluate("dispatchEvent(new Event('focus'))")
    await log_in()
    await expect(said(page)).to_have_text(["Hello", "Done."])
