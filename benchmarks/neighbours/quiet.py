"""The quiet tenant: python -m benchmarks.neighbours.quiet URL

It has a process of its own, so that making the greedy tenant's load does not disturb its clock.
It works until its input is closed, and then prints what it saw as JSON.
"""

import asyncio
import itertools
import json
import os
import random
import sys
import time
import uuid
from collections import Counter

import aiohttp
import orjson
import uvloop

from benchmarks.workloads import STAMP
from delphi_agent.llm.sse import EventSplitter
from tests.support.api import bash, call, script

PATIENCE_SECONDS = 30  # for one job
DELTAS = 100  # in a reply, at 50 a second
RUNS_PER_SESSION = 20


class Failed(Exception):
    pass


class Quiet:
    def __init__(self, kept_alive, fresh):
        """Frequent jobs use their connections again. Rare ones must get a new connection each time."""
        self._kept_alive, self._fresh = kept_alive, fresh
        self.jobs, self.failures, self.delays, self.writes = 0, Counter(), [], []

    async def work(self, until):
        async with asyncio.TaskGroup() as group:
            for job, period in (self.reply, 0.5), (self.write, 0.25), (self.command, 3), (self.upload, 3):
                group.create_task(self._repeat(job, period, group, until))

    async def _repeat(self, job, period, group, until):
        """Starts jobs by the clock, so that a stall counts for every job that it would have delayed."""
        idle, rng = [], random.Random(job.__name__)

        async def attempt():
            session, runs = idle.pop() if idle else (uuid.uuid4().hex, 0)
            self.jobs += 1
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    await job(session)
            except (Failed, aiohttp.ClientError, OSError) as error:
                cause = str(error) if isinstance(error, Failed) else type(error).__name__
                self.failures[f"{job.__name__}: {cause[:160]}"] += 1
            else:
                if runs + 1 < RUNS_PER_SESSION:
                    idle.append((session, runs + 1))

        began = time.monotonic()
        for number in itertools.count():
            await asyncio.sleep(began + (number + rng.random()) * period - time.monotonic())
            if until.done():
                return
            group.create_task(attempt())

    async def reply(self, session):
        seen = 0
        async for event, now in self._run(self._kept_alive, session, {"stamps": DELTAS, "gap": 0.02}):
            if event["name"] == "message_delta":
                stamps = STAMP.findall(event["data"]["delta"].encode())
                self.delays += [now - float(stamp) for stamp in stamps]
                seen += len(stamps)
        if seen != DELTAS:
            raise Failed("deltas are missing")

    async def write(self, session):
        began = time.monotonic()
        step = call("write", path="notes.txt", content=os.urandom(1000).hex())
        result = await self._call(self._kept_alive, session, step)
        if result["files"] != ["notes.txt"]:
            raise Failed("the file was not stored")
        self.writes.append(time.monotonic() - began)

    async def command(self, session):
        word = uuid.uuid4().hex
        result = await self._call(self._fresh, session, bash(f"echo {word} > out.txt && cat out.txt"))
        if result["result"].strip() != word:
            raise Failed("the output is wrong")

    async def upload(self, session):
        path, content = f"/api/sessions/{session}/files/photo.jpg", os.urandom(100_000)
        async with self._fresh.put(path, data=content) as response:
            await _require_success(response)
        async with self._fresh.get(path) as response:
            await _require_success(response)
            if await response.read() != content:
                raise Failed("the file came back changed")

    async def _call(self, http, session, step):
        events = [event async for event, _ in self._run(http, session, step)]
        if not (results := [event["data"] for event in events if event["name"] == "tool_completed"]):
            raise Failed("the call has no result")
        if results[0]["isError"]:
            raise Failed(f"error result: {results[0]['result'][-140:]}")
        return results[0]

    async def _run(self, http, session, step):
        """Yields each event, with the time of its arrival."""
        body, splitter, event = {"sessionId": session, "prompt": script(step)}, EventSplitter(), None
        async with http.post("/api/chat/stream", json=body) as response:
            await _require_success(response)
            async for chunk in response.content.iter_any():
                now = time.monotonic()
                for data in splitter.feed(chunk):
                    yield (event := orjson.loads(data)), now
        if not event or event["name"] not in ("run_completed", "run_failed", "quota_rejected"):
            raise Failed("the stream was cut")
        if event["name"] != "run_completed":
            raise Failed(f"{event['name']}: {event['data']['message']}")


async def _require_success(response):
    if not response.ok:
        raise Failed(f"{response.status} {await response.text()}")


async def main(url):
    def client(**options):
        headers = {"X-Tenant-Id": "quiet", "X-User-Id": "user-1"}
        return aiohttp.ClientSession(url, headers=headers, connector=aiohttp.TCPConnector(limit=0, **options))

    # A client gives up an idle connection before the server does, or the two could cross.
    async with client(keepalive_timeout=2) as kept_alive, client(force_close=True) as fresh:
        quiet = Quiet(kept_alive, fresh)
        print("ready", flush=True)
        await quiet.work(until=asyncio.create_task(asyncio.to_thread(sys.stdin.read)))
    print(json.dumps({name: getattr(quiet, name) for name in ("jobs", "failures", "delays", "writes")}))


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
