"""Cases on a tenant's lists and reports."""

from datetime import timedelta

from benchmarks.wide import seeds

MONTH_START, MONTH_END = (seeds.FIRST_DAY + timedelta(day) for day in (100, 129))
MONTH = {"from": str(MONTH_START), "to": str(MONTH_END)}


async def sessions(bench, count):
    ids = await seeds.sessions(bench, count)
    await bench.start()
    path = "/api/sessions"
    page = await bench.median("the first 100, HTTP", lambda: bench.json(path))
    assert [session["id"] for session in page] == ids[:100]
    page = await bench.median("100 of a project, HTTP", lambda: bench.json(path, projectKey="shop"))
    assert [session["id"] for session in page] == ids[9::10][:100]
    pages = await bench.median("all, HTTP", lambda: bench.pages(path, limit=1000))
    assert [session["id"] for page in pages for session in page] == ids
    assert [session.id for session in await bench.median("all, SDK", bench.sdk.sessions)] == ids


async def audit(bench, count):
    await seeds.audit(bench, count)
    await bench.start()
    for what, query, end in (("the newest", {}, count), ("a past month's", MONTH, count * 130 // seeds.DAYS)):
        page = await bench.median(f"{what} 100, HTTP", lambda query=query: bench.json("/api/audit", **query))
        assert [row["details"]["number"] for row in page] == list(range(end - 1, end - 101, -1))
    rows = await bench.median("a whole month, SDK", lambda: bench.sdk.audit(MONTH_START, MONTH_END), 1)
    assert len({row.id for row in rows}) == count * 30 // seeds.DAYS


async def usage(bench, count):
    totals = await seeds.usage(bench, count)
    await bench.start()
    for what, query, wanted in (("a month", MONTH, totals[100:130]), ("all days", {}, totals)):
        days = await bench.median(f"{what}, HTTP", lambda query=query: bench.json("/api/usage", **query), 3)
        assert [day["totalInputTokens"] for day in days] == wanted
    for by in ("model", "user"):
        rows = await bench.median(
            f"a month by {by}, SDK", lambda by=by: bench.sdk.usage(MONTH_START, MONTH_END, by=by), 1
        )
        assert sum(row.total_input_tokens for row in rows) == sum(totals[100:130])
    with bench.timed("100 rows of all days by user, HTTP"), bench.memory("the same, added memory"):
        page = await bench.json("/api/usage", by="user", limit=100)
    assert [row["date"] for row in page] == [str(seeds.FIRST_DAY)] * 100
