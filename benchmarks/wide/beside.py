"""What one tenant's large job does to another's stream, and what many streams do to a large job."""

import asyncio
import statistics
import time
from contextlib import asynccontextmanager

from benchmarks.wide import history, inputs, seeds
from benchmarks.workloads import STAMP
from tests.support.api import Session, bash, script

LARGEST_PAGE = 10_000


@asynccontextmanager
async def beside(bench, what):
    """Reports the p99 delay of the deltas that the model sent during the block, 200 a second."""
    delays = []
    neighbour = Session(bench.server, tenant="other")
    stream = neighbour.start({"stamps": 100_000, "gap": 0.005})
    stream.until("message_delta")

    def listen():  # in a thread, so that reading the job's own answers does not count
        for event in stream.unread:
            if event["name"] == "message_delta":
                stamps = map(float, STAMP.findall(event["data"]["delta"].encode()))
                delays.extend((sent, time.monotonic() - sent) for sent in stamps)

    listening = asyncio.create_task(asyncio.to_thread(listen))
    began = time.monotonic()
    try:
        yield
    finally:
        ended = time.monotonic()
        await asyncio.sleep(0.1)
        neighbour.command("abort")
        await listening
    during = sorted(delay for sent, delay in delays if began <= sent <= ended)
    assert delays[-1][0] > ended, "the stream ended before the job"
    bench.report(f"p99 beside {what}", 1000 * during[int(len(during) * 0.99)], under=100)


async def beside_bytes(bench, megabytes):
    await bench.start()
    async with beside(bench, "a snapshot"):
        await bench.run("big", bash(f"head -c {megabytes}MB /dev/urandom > data.bin"))
    assert [file.size for file in await bench.sdk.session("big").files.list()] == [megabytes * 10**6]


async def beside_files(bench, count):
    packed = inputs.archive(inputs.repository(count))
    await bench.start()
    files = bench.sdk.session("repo").files
    async with beside(bench, "an upload as tar.gz"):
        await files.upload_archive(packed)
    async with beside(bench, "a restore and a snapshot"):
        await bench.run("repo", bash("find src -type f -exec truncate -s 10 {} +"))
    async with beside(bench, "a listing"):
        pages = await bench.pages("/api/sessions/repo/files", limit=LARGEST_PAGE)
    assert [file["size"] for page in pages for file in page if file["type"] == "file"] == [10] * count


async def beside_history(bench, count):
    ids, _ = await history.started(bench, count)
    async with beside(bench, "a fork"):
        assert (await bench.command("long", "fork"))["headEntryId"] == ids[-1]
    async with beside(bench, "reading all entries"):
        pages = await bench.pages("/api/sessions/long/entries", limit=LARGEST_PAGE)
    assert sum(map(len, pages)) == count
    async with beside(bench, "a compaction"):
        await bench.command("long", "compact")


async def beside_listing(bench, count):
    await seeds.sessions(bench, count)
    await bench.start()
    async with beside(bench, "listing them all"):
        pages = await bench.pages("/api/sessions", limit=LARGEST_PAGE)
    assert sum(map(len, pages)) == count


async def among_streams(bench, count):
    """Beside 100 streams of 50 deltas a second, which compete with file work for the interpreter."""
    await bench.start()
    await bench.sdk.session("repo").files.upload_archive(inputs.archive(inputs.repository(count)))
    for number in range(100):
        body = {"sessionId": f"chat-{number}", "prompt": script({"words": 6000, "gap": 0.02})}
        async with bench.request("POST", "/api/runs", json=body, headers={"X-Tenant-Id": "other"}):
            pass
    with bench.timed("cold restore, and a command"):
        assert int((await bench.run("repo", bash("find src -type f | wc -l"))).results[0]) == count
    events = await bench.run("repo", *[bash("echo x >> log.txt; wc -l < log.txt")] * 5)
    assert list(map(int, events.results)) == [1, 2, 3, 4, 5]
    bench.report("a step that changes one file", statistics.median(events.call_ms))
