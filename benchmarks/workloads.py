"""The four workloads, as any server gets them. Each checks that the whole answer arrived."""

import asyncio
import re
import statistics
import time
import uuid

from tests.support.api import script

STAMP = re.compile(rb"T(\d+\.\d{6}) ")
WORKLOADS = {
    "chat": "CPU ms per run: a new session, 200 deltas at 100 a second, 8 runs at a time",
    "tools": "CPU ms per run: a new session, 5 rounds of ls, then 50 deltas, unpaced, 16 runs at a time",
    "history": "ms to the first delta: the median of turns 191 to 200 of one session, with 1 KB prompts",
    "streams": "most streams of 50 deltas a second at once, with the p99 delay of a delta under 100 ms",
}


class Load:
    def __init__(self, http, servers, ask):
        self.http, self.servers, self.ask = http, servers, ask

    async def run(self, prompt, session=None):
        """Yields the response as it arrives, cut at line ends."""
        path, request = self.ask(session or str(uuid.uuid4()), prompt)
        async with self.http.post(self.servers[0].url + path, **request) as response:
            if response.status != 200:
                raise RuntimeError(f"HTTP {response.status}: {(await response.text())[:300]}")
            rest = b""
            async for received in response.content.iter_any():
                lines, _, rest = (rest + received).rpartition(b"\n")
                yield lines

    async def answer(self, prompt, words, session=None):
        """Seconds to the first delta. Fails unless the last one came too."""
        began, first, body = time.monotonic(), None, b""
        async for lines in self.run(prompt, session):
            body += lines
            if first is None and b'"w0 ' in lines:
                first = time.monotonic() - began
        if first is None or b"w%d " % (words - 1) not in body:
            raise RuntimeError(f"the answer is incomplete: {body[-400:]!r}")
        return first

    async def cpu_ms_per_run(self, prompt, words, clients, seconds=6):
        async def client(until):
            done = 0
            while not done or time.monotonic() < until:
                await self.answer(prompt, words)
                done += 1
            return done

        await asyncio.gather(*(client(0) for _ in range(clients)))
        before, until = sum(s.cpu_seconds() for s in self.servers), time.monotonic() + seconds
        runs = sum(await asyncio.gather(*(client(until) for _ in range(clients))))
        await asyncio.sleep(0.3)
        return 1000 * (sum(s.cpu_seconds() for s in self.servers) - before) / runs

    async def chat(self):
        return await self.cpu_ms_per_run(script({"words": 200, "gap": 0.01}), 200, clients=8)

    async def tools(self):
        listing = {"tools": [{"name": "ls", "args": {"path": "."}}]}
        return await self.cpu_ms_per_run(script(*[listing] * 5, {"words": 50}), 50, clients=16, seconds=4)

    async def history(self):
        session, prompt = str(uuid.uuid4()), script({"words": 20}) + " lorem ipsum" * 85
        return 1000 * statistics.median([await self.answer(prompt, 20, session) for _ in range(200)][-10:])

    async def holds(self, count):
        """Streams start over 4 s and last 8 s. One that waits over 1 s for its first delta is not held."""
        delays, waits = [], []

        async def stream(after):
            await asyncio.sleep(after)
            began, newest, seen = time.monotonic(), b"", 0
            async for lines in self.run(script({"stamps": 400, "gap": 0.02})):
                now = time.monotonic()
                for stamp in STAMP.findall(lines):
                    if not newest:
                        waits.append(now - began)
                    if not newest or float(stamp) > float(newest):
                        newest, seen = stamp, seen + 1
                        delays.append(now - float(stamp))
            if seen != 400:
                raise RuntimeError(f"a stream delivered {seen} of 400 deltas")

        await asyncio.gather(*(stream(4 * n / count) for n in range(count)))
        return sorted(delays)[int(len(delays) * 0.99)] < 0.1 and sorted(waits)[int(count * 0.99)] < 1

    async def streams(self):
        await self.answer(script({"words": 5}), 5)
        low, high = 0, 32
        while high <= 4096 and await self.holds(high):
            low, high = high, high * 2
        for _ in range(3):
            middle = (low + high) // 2
            low, high = (middle, high) if await self.holds(middle) else (low, middle)
        return low
