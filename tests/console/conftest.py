from contextlib import AsyncExitStack
from types import SimpleNamespace

import httpx
import pytest
import pytest_asyncio
from fastapi import FastAPI

from delphi_agent.app import create_app
from delphi_agent.settings.schema import Settings
from tests.support.browser import LOCAL, Puppet, chromium, serving


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def tab(browser):
    """Shared, since a new one costs more than most tests. Each server's port gives it fresh storage."""
    tab = await browser.new_page(locale="en-US", reduced_motion="reduce")
    tab.faults = []
    tab.on("pageerror", lambda error: tab.faults.append(error.stack))
    tab.on("console", lambda line: "Content Security Policy" in line.text and tab.faults.append(line.text))
    return tab


@pytest_asyncio.fixture(loop_scope="module")
async def page(tab):
    """A test that uses it fails on an uncaught error, and on anything that the page's policy had to block."""
    tab.faults.clear()
    await tab.set_viewport_size({"width": 1280, "height": 800})
    await tab.emulate_media(color_scheme="light")
    await tab.set_extra_http_headers({})
    await tab.context.clear_cookies()
    yield tab
    assert tab.faults == []


@pytest.fixture
def model():
    return Puppet()


@pytest_asyncio.fixture(loop_scope="module")
async def start(tmp_path, page, model):
    """Starts a server, mounted under `prefix`, and opens its console. Other keywords are settings."""
    async with AsyncExitStack() as stack:

        async def start(prefix="", app_options=None, **values):
            known = {"data_dir": tmp_path / "data", "sandbox": "none", "drain_timeout_seconds": 0}
            app = create_app(Settings(**known | values), **app_options or {"model": model})
            host = FastAPI()
            host.mount(prefix, app)
            await stack.enter_async_context(app.lifespan())
            server = await stack.enter_async_context(serving(host))
            api = httpx.AsyncClient(base_url=server.url + prefix, headers=LOCAL, trust_env=False)
            await stack.enter_async_context(api)
            stack.push_async_callback(page.goto, "about:blank")  # closes its streams
            await page.goto(server.url + prefix)
            return SimpleNamespace(node=app.node, api=api, server=server)

        yield start


@pytest_asyncio.fixture(loop_scope="module")
async def site(start):
    return await start()
