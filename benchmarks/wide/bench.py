"""What a case works with: a server, three ways to call it, and the means to take figures."""

import asyncio
import re
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

import aiohttp
import orjson

from delphi_agent import Delphi
from delphi_agent.llm.sse import EventSplitter
from tests.support.api import script
from tests.support.servers import DELPHI, ROOT, Server, clean_environment, free_port, start_delphi

TENANT, USER = "acme", "user-1"


class Figure(NamedTuple):
    value: float
    unit: str
    under: float | None  # the target

    @property
    def met(self):
        return self.under is None or self.value < self.under

    def __str__(self):
        return f"{self.value:,.{0 if abs(self.value) >= 100 else 1}f} {self.unit}"


class Events(list):
    """A stream's events. Each has the time of its arrival as `at`."""

    def named(self, name):
        return [event for event in self if event["name"] == name and not event["subagentId"]]

    @property
    def last(self):
        return self[-1]["data"]

    @property
    def results(self):
        return [event["data"]["result"] for event in self.named("tool_completed")]

    @property
    def call_ms(self):
        """For each call, from the event before its start until it is stored with its files."""
        ends = self.named("tool_completed")
        starts = [self[self.index(event) - 1] for event in self.named("tool_started")]
        return [1000 * (end["at"] - start["at"]) for start, end in zip(starts, ends, strict=True)]


class Bench:
    def __init__(self, folder, stack):
        self.folder, self.data, self.figures = folder, folder / ".delphi", {}
        self._stack = stack
        self.server = None

    @classmethod
    @asynccontextmanager
    async def open(cls):
        async with AsyncExitStack() as stack:
            bench = cls(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
            port = free_port()
            argv = [sys.executable, "-m", "benchmarks.wide.model", port]
            bench.model = Server(argv, port, bench.folder, {"PYTHONPATH": str(ROOT)})
            stack.callback(bench.model.kill)
            bench.http = await stack.enter_async_context(
                aiohttp.ClientSession(
                    connector=aiohttp.TCPConnector(limit=0),
                    headers={"X-Tenant-Id": TENANT, "X-User-Id": USER},
                    raise_for_status=True,
                )
            )
            yield bench

    async def start(self, settings=None):
        """Starts the server, or starts it anew with nothing cached."""
        if self.server:
            self.server.process.terminate()
            self.server.process.wait()
        self.server = start_delphi(self.folder, self.model, settings)
        self._stack.callback(self.server.kill)
        delphi = await self._stack.enter_async_context(Delphi.connect(self.server.url, patience=0))
        self.sdk = delphi.tenant(TENANT, user=USER)

    def request(self, method, path, **options):
        return self.http.request(method, self.server.url + path, **options)

    async def read(self, path, method="GET", data=None, **query):
        async with self.request(method, path, data=data, params=query) as response:
            return await response.read()

    async def json(self, path, **query):
        return orjson.loads(await self.read(path, **query))

    async def pages(self, path, **query):
        pages = []
        while True:
            async with self.request("GET", path, params=query) as response:
                pages.append(orjson.loads(await response.read()))
            if not (cursor := response.headers.get("X-Next-Cursor")):
                return pages
            query["cursor"] = cursor

    async def stream(self, method, path, **options):
        async with self.request(method, path, **options) as response:
            splitter = EventSplitter()
            async for chunk in response.content.iter_any():
                now = time.monotonic()
                for data in splitter.feed(chunk):
                    yield {**orjson.loads(data), "at": now}

    def chat(self, session, tenant=TENANT, **body):
        body = {"sessionId": session, **body}
        return self.stream("POST", "/api/chat/stream", json=body, headers={"X-Tenant-Id": tenant})

    async def post(self, session, **body):
        return Events([event async for event in self.chat(session, **body)])

    async def run(self, session, *steps, tag=None, padding=""):
        """A run in which the model takes these steps. It fails unless the run and every call succeed."""
        events = await self.post(session, prompt=script(*steps, tag=tag) + padding)
        assert events[-1]["name"] == "run_completed", events[-1]
        for event in events.named("tool_completed"):
            assert not event["data"]["isError"], event
        return events

    async def command(self, session, name, **args):
        ack = (await self.post(session, command=name, commandArgs=args)).last
        assert ack["applied"], ack
        return ack

    async def cli(self, prompt, *options):
        """What `delphi run` prints, against the server."""
        argv = [*DELPHI, "run", "--url", self.server.url, "--tenant", TENANT, "--user", USER, *options]
        process = await asyncio.create_subprocess_exec(
            *argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=self.folder, env=clean_environment()
        )
        output, progress = await process.communicate(prompt.encode())
        assert process.returncode == 0, progress[-1000:]
        return output.decode().strip()

    async def model_requests(self, tag):
        async with self.http.get(f"{self.model.url}/_requests", params={"tag": tag}) as response:
            return [request["body"] for request in await response.json()]

    def report(self, what, value, unit="ms", under=None):
        self.figures[what] = Figure(value, unit, under)

    @contextmanager
    def timed(self, what, under=None):
        began = time.monotonic()
        yield
        self.report(what, 1000 * (time.monotonic() - began), under=under)

    async def median(self, what, job, times=5):
        """Reports the median time of a job that can be repeated, and gives its last result."""
        spent = []
        for _ in range(times):
            began = time.monotonic()
            result = await job()
            spent.append(1000 * (time.monotonic() - began))
        self.report(what, statistics.median(spent))
        return result

    def megabytes(self, field="VmRSS"):
        status = Path(f"/proc/{self.server.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6

    @contextmanager
    def memory(self, what, under=None):
        """How far the server's peak rose over what it held before."""
        Path(f"/proc/{self.server.process.pid}/clear_refs").write_text("5")  # resets the peak
        before = self.megabytes()
        yield
        self.report(what, max(0, self.megabytes("VmHWM") - before), "MB", under)

    def stored_bytes(self):
        return sum(file.stat().st_size for file in (self.data / "snapshots").glob("*/*"))
