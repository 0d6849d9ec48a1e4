"""Cases on one long session, with a file and a snapshot for every ten entries."""

import statistics
import time

from benchmarks.wide import seeds
from tests.support.api import bash, script


async def started(bench, count):
    ids = await seeds.conversation(bench, "long", count)
    await bench.start()
    return ids, bench.sdk.session("long")


async def entries(bench, count):
    ids, session = await started(bench, count)
    path = "/api/sessions/long/entries"
    newest = await bench.median("the newest 100, HTTP", lambda: bench.json(path, limit=100))
    assert [entry["id"] for entry in newest] == ids[-100:]
    pages = await bench.median("all, HTTP", lambda: bench.pages(path))
    assert [entry["id"] for page in reversed(pages) for entry in page] == ids
    assert [entry.id for entry in await bench.median("all, SDK", session.entries)] == ids
    with bench.timed("a turn, with nothing cached"):
        await bench.run("long", {"words": 20}, tag="turn")
    assert len((await bench.model_requests("turn"))[0]["messages"]) == count + 1
    await bench.median("a later turn", lambda: bench.run("long", {"words": 20}))
    assert await bench.median("a later turn, CLI", lambda: bench.cli("Go on", "--session", "long"), 1) == "ok"


async def fork(bench, count):
    ids, session = await started(bench, count)
    ack = await bench.median("HTTP", lambda: bench.command("long", "fork"), 3)
    assert ack["headEntryId"] == ids[-1]
    copy = await bench.median("SDK", session.fork, 3)
    await session.delete()
    assert [entry.id for entry in await copy.entries()] == ids
    for turn in (0, count // 20, count // 10 - 1):
        assert await copy.files.read("progress.txt", at=ids[10 * turn + 9]) == b"%d" % turn


async def navigate(bench, count):
    ids, session = await started(bench, count)
    look = bash("cat progress.txt")
    assert (await bench.run("long", look)).results == [str(count // 10 - 1)]
    with bench.timed("to the middle, HTTP"):
        await bench.command("long", "navigate", entryId=ids[count // 2 + 9])
    with bench.timed("the next run, with a command"):
        assert (await bench.run("long", look)).results == [str(count // 20)]
    with bench.timed("to the first turn, SDK"):
        await session.navigate(ids[9])
    assert (await bench.run("long", look)).results == ["0"]


async def compact(bench, count):
    _, session = await started(bench, count)
    copy = await session.fork()
    await bench.run("warm-up")
    with bench.timed("HTTP"):
        await bench.command("long", "compact")
    with bench.timed("SDK"):
        assert await copy.compact()

    async def first_turn(session):
        await bench.start()
        began = time.monotonic()
        await bench.run(session, {"words": 20}, tag=session)
        return 1000 * (time.monotonic() - began)

    turns = [(await first_turn(f"new-{n}"), await first_turn("long")) for n in range(3)]
    new, old = map(statistics.median, zip(*turns, strict=True))
    assert 20 <= len((await bench.model_requests("long"))[0]["messages"]) <= 23
    bench.report("first turn after a restart, compacted", old)
    bench.report("the same over a new session's", old / new, "x", under=2)


async def delete(bench, count):
    _, session = await started(bench, count)
    copy = await session.fork()
    await session.prompt(script(bash("true")))
    with bench.timed("HTTP"):
        await bench.read("/api/sessions/long", "DELETE")
    with bench.timed("SDK"):
        await copy.delete()
    assert (await bench.sdk.sessions(), bench.stored_bytes()) == ([], 0)
