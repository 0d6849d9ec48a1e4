"""How late another tenant's deltas come while one tenant has a large job."""

import asyncio
import time
from contextlib import asynccontextmanager

from benchmarks.wide import history, inputs, seeds
from benchmarks.workloads import STAMP
from tests.support.api import Session, bash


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
        pages = await bench.pages("/api/sessions/repo/files", limit=10_000)
    assert [file["size"] for page in pages for file in page if file["type"] == "file"] == [10] * count


async def beside_history(bench, count):
    ids, _ = await history.started(bench, count)
    async with beside(bench, "a fork"):
        assert (await bench.command("long", "fork"))["headEntryId"] == ids[-1]
    async with beside(bench, "reading all entries at once"):
        body = await bench.read("/api/sessions/long/entries", limit=10_000)
    assert body.count(b'"parentId"') == count
    async with beside(bench, "a compaction"):
        await bench.command("long", "compact")


async def beside_listing(bench, count):
    await seeds.sessions(bench, count)
    await bench.start()
    async with beside(bench, "listing all at once"):
        body = await bench.read("/api/sessions", limit=10_000)
    assert body.count(b'"headEntryId"') == min(count, 10_000)
