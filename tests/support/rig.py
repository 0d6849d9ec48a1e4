"""A node inside the test's own process, for tests that must choose the moment or look inside."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx

from delphi_agent.app import create_app
from delphi_agent.llm.scripted import ScriptedModel, is_summary
from delphi_agent.protocol.requests import ChatRequest, parse
from delphi_agent.tenancy.identity import Caller
from tests.support.toolbench import settings_in

CALLER = Caller("acme", "user-1")


class Gate:
    """Holds up whoever passes, until the test opens it."""

    def __init__(self):
        self.reached, self._opened = asyncio.Event(), asyncio.Event()
        self.open = self._opened.set

    async def then(self, result=None):
        self.reached.set()
        await self._opened.wait()
        return result


class Rig:
    """The model plays `replies` and then says "ok"; likewise `summaries`. Either may hold awaitables."""

    def __init__(self, folder, tools=(), **settings):
        self.replies, self.summaries = [], []
        self.model = ScriptedModel(self._answer)
        self.app = create_app(settings_in(folder, sandbox="none", **settings), model=self.model, tools=tools)
        self.http = httpx.AsyncClient(
            transport=httpx.ASGITransport(self.app),
            base_url="http://localhost",
            headers={"X-Tenant-Id": CALLER.tenant, "X-User-Id": CALLER.user},
        )

    def _answer(self, request):
        script, usual = (self.summaries, "SUMMARY") if is_summary(request) else (self.replies, "ok")
        return script.pop(0) if script else usual

    @property
    def node(self):
        return self.app.node

    def hold(self, reply="held", summary=False):
        """The next model call waits at the gate that this returns."""
        gate = Gate()
        (self.summaries if summary else self.replies).append(gate.then(reply))
        return gate

    async def start(self, session="main", **body):
        return await self.node.chat.handle(CALLER, parse(ChatRequest, {"sessionId": session, **body}))

    async def send(self, session="main", **body):
        return await read_all(await self.start(session, **body))

    async def command(self, name, session="main", **args):
        return (await self.send(session, command=name, commandArgs=args))[-1][1]

    async def get(self, path, **query):
        return (await self.http.get(path, params=query)).raise_for_status().json()

    async def texts(self, session="main"):
        return [entry["text"] for entry in await self.get(f"/api/sessions/{session}/entries")]


async def read_all(stream):
    """Each event's name and data."""
    found = []
    while not stream.done:
        found += [(event.name, json.loads(event.data)) for event in await stream.read()]
    return found


@asynccontextmanager
async def open_rig(folder, **how):
    rig = Rig(folder, **{"drain_timeout_seconds": 1, **how})
    async with rig.app.lifespan(), rig.http:
        yield rig
