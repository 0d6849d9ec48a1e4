"""Cases on the server's own start and memory."""

import asyncio
import random

from benchmarks.wide import inputs, seeds
from tests.support.api import call, script, words

CLIENTS = 16
FILLING_RUNS = 10_000  # until then, the bounded caches of events and histories may still be growing


async def start(bench, count):
    await seeds.sessions(bench, count)
    with bench.timed("until it is ready", under=1500):
        await bench.start()
        assert (await bench.json("/actuator/health"))["status"] == "UP"
    await asyncio.sleep(1)
    bench.report("idle memory", bench.megabytes(), "MB", under=100)
    await bench.run(None)
    bench.report("the same, after a run", bench.megabytes(), "MB", under=100)


async def streams(bench, count):
    await bench.start()
    await bench.run(None)
    before = bench.megabytes()

    async def opened():
        stream = bench.chat(None, prompt=script({"words": 12, "gap": 0.5}))
        while (await anext(stream))["name"] != "message_delta":
            pass
        return stream

    held = await asyncio.gather(*(opened() for _ in range(count)))
    assert all(session.active_run_id for session in await bench.sdk.sessions(limit=count))
    bench.report("memory for each", 1000 * (bench.megabytes() - before) / count, "KB", under=200)
    for stream in held:
        assert [event async for event in stream][-1]["data"]["finalText"] == words(12)


async def leaks(bench, count):
    """Sessions of five runs, in which the last has a tool call."""
    await bench.start()
    rng, sessions = random.Random(count), iter(range(count // 5))

    async def client(until):
        for number in sessions:
            for steps in ([], [], [], [], [call("ls")]):
                events = await bench.run(
                    f"chat-{number}", *steps, {"words": 20}, padding=inputs.text(rng, 300)
                )
                assert events.last["finalText"] == words(20)
            if number >= until:
                break

    async def megabytes_after(runs):
        await asyncio.gather(*(client(runs // 5) for _ in range(CLIENTS)))
        return bench.megabytes()

    half, end = await megabytes_after(count // 2), await megabytes_after(count)
    bench.report("memory at the end", end, "MB")
    bench.report(
        "growth in the second half", end - half, "MB", under=10 if count // 2 >= FILLING_RUNS else None
    )
