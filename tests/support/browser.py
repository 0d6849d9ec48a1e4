"""A real Chromium, and a server in the test's own event loop, so that a test can hold a reply midway."""

import asyncio
import shutil
from contextlib import asynccontextmanager, nullcontext

import pytest
import uvicorn
from playwright.async_api import async_playwright, expect

from delphi_agent.llm.scripted import ScriptedModel, is_summary, say

LOCAL = {"X-Tenant-Id": "local", "X-User-Id": "user-1"}
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]

expect.set_options(timeout=15_000)


@asynccontextmanager
async def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("The console's tests need chromium on PATH.")
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=program, args=OFFLINE)


@asynccontextmanager
async def serving(app):
    """Yields the uvicorn server, with its address as `url`."""
    config = uvicorn.Config(app, port=0, log_config=None, lifespan="off", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    server.capture_signals = nullcontext
    task = asyncio.create_task(server.serve())
    while not (server.started or task.done()):
        await asyncio.sleep(0.01)
    server.url = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    try:
        yield server
    finally:
        server.should_exit = True
        await task


class Held:
    """A reply that streams what the test feeds it, until the test ends it."""

    def __init__(self, *pieces):
        self.pieces = asyncio.Queue()
        self.feed(*pieces)

    def feed(self, *pieces):
        for piece in pieces:
            self.pieces.put_nowait(piece)

    def end(self, *pieces):
        self.feed(*pieces, None)


class Puppet(ScriptedModel):
    """Plays each of `steps` once, whoever asks, and then says "Done."."""

    def __init__(self):
        super().__init__(self._next)
        self.steps = []

    def play(self, *steps):
        self.steps += steps

    def _next(self, request):
        if is_summary(request):
            return "What came before."
        return self.steps.pop(0) if self.steps else say("Done.")

    async def stream(self, request, reply):
        if not (self.steps and isinstance(self.steps[0], Held)):
            return await super().stream(request, reply)
        held = self.steps.pop(0)
        while (piece := await held.pieces.get()) is not None:
            reply.text(piece)


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def message_box(page):
    return page.get_by_role("textbox", name="Message", exact=True)


async def send(page, text, key="Enter"):
    await message_box(page).fill(text)
    await message_box(page).press(key)


async def chat(page, text, answer="Done."):
    """Sends a prompt, and waits for the end of its run."""
    await send(page, text)
    await expect(page.locator(".column > .transcript > .user").last).to_have_text(text)
    await expect(page.locator(".column > .transcript > :last-child")).to_contain_text(answer)
    await expect(page.locator(".dock .status").last).to_be_empty()


def said(page):
    """The main agent's messages and the user's."""
    return page.locator(".column > .transcript > :is(.user, .reply):visible")


def session_of(page):
    return page.url.rpartition("/")[2]
