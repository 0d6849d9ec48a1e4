"""What is particular to the SQLite store."""

import asyncio
import sqlite3
import stat
import sys
import threading
from contextlib import closing
from subprocess import PIPE

import pytest

from delphi_agent.errors import ConfigError, Unavailable
from delphi_agent.store import sqlite_file
from delphi_agent.store.base import Due, Write
from delphi_agent.store.sqlite import SqliteStore
from tests.store.samples import a_receipt, a_run, a_session, an_audit_row, an_entry

COUNTER = """
import asyncio, os, sys
from pathlib import Path
from delphi_agent.store.base import Write
from delphi_agent.store.records import Session
from delphi_agent.store.sqlite import SqliteStore

async def main():
    store = SqliteStore(Path(sys.argv[1]))
    print("ready", flush=True)
    sys.stdin.read()
    await store.open()
    fresh = Session(tenant="acme", id="s", key="k", user_id="user-1", created_at=1, updated_at=1)
    counted = 0
    while counted < 50:
        session = await store.session("acme", "s") or fresh
        session.token += 1
        counted += await store.commit(Write(session))
    print(store.id, flush=True)
    os._exit(0)  # as in a crash: what was acknowledged must be there without a close

asyncio.run(main())
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data" / "store.db"


@pytest.fixture
async def store(path, opened):
    return await opened(SqliteStore(path))


@pytest.fixture
def outsider(store):
    """A connection such as another process would have."""
    with closing(sqlite3.connect(store.path, isolation_level=None)) as db:
        yield db


async def test_the_files_are_private_and_commits_are_synced(store, path):
    await store.commit(Write(a_session()))
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in (path.parent, *path.parent.iterdir())}
    assert modes == {"data": 0o700, "store.db": 0o600, "store.db-wal": 0o600, "store.db-shm": 0o600}
    writes = store._writer._connection
    assert (writes.value("PRAGMA journal_mode"), writes.value("PRAGMA synchronous")) == ("wal", 2)


async def test_processes_make_one_file_together_and_lose_no_update(path, opened):
    command = (sys.executable, "-c", COUNTER, path)
    nodes = [await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE) for _ in range(3)]
    for node in nodes:
        await node.stdout.readline()
    for node in nodes:
        node.stdin.close()
    outputs = [(await node.communicate())[0].decode().strip() for node in nodes]
    store = await opened(SqliteStore(path))
    assert outputs == [store.id] * 3
    assert (await store.session("acme", "s")).token == 150


async def test_a_newer_format_is_refused(outsider, path):
    outsider.execute("PRAGMA user_version = 3")
    with pytest.raises(ConfigError, match="has store format 3, and this version reads format 2"):
        await SqliteStore(path).open()


async def test_other_files_are_refused_and_left_alone(tmp_path):
    foreign, text = tmp_path / "foreign.db", tmp_path / "text.db"
    with closing(sqlite3.connect(foreign)) as db:
        db.execute("CREATE TABLE orders (id)")
    text.write_text("not a database " * 20)
    for file, cause in [(foreign, "no format number"), (text, "not a database")]:
        before = file.read_bytes()
        with pytest.raises(ConfigError, match=cause):
            await SqliteStore(file).open()
        assert file.read_bytes() == before
    with pytest.raises(ConfigError, match="Cannot open the store"):
        await SqliteStore(text / "store.db").open()


async def test_a_held_lock_delays_only_writes(store, outsider, opened):
    session = a_session()
    await store.commit(Write(session))
    outsider.execute("BEGIN IMMEDIATE")
    commit = asyncio.create_task(store.commit(Write(session)))
    joiner = await opened(SqliteStore(store.path))
    assert (await joiner.session("acme", "s")).version == (await store.session("acme", "s")).version == 1
    assert not commit.done()
    outsider.rollback()
    assert await commit


async def test_a_lock_that_stays_is_an_outage_that_passes(store, outsider, monkeypatch):
    monkeypatch.setattr(sqlite_file, "STORE_TIMEOUT", 0.05)
    session = a_session()
    outsider.execute("BEGIN IMMEDIATE")
    with pytest.raises(Unavailable, match="locked"):
        await store.commit(Write(session))
    outsider.rollback()
    assert await store.commit(Write(session))


async def test_a_write_that_fills_the_disk_fails_alone(store):
    store._writer._connection.value("PRAGMA max_page_count = 100")
    writes = [Write(a_session(f"s{size}"), entries=[an_entry(1, "x" * size)]) for size in (1, 10**6, 2)]
    first, large, last = await asyncio.gather(*map(store.commit, writes), return_exceptions=True)
    assert (first, last) == (True, True)
    assert isinstance(large, Unavailable)
    assert "full" in large.message
    assert [session.id for session in await store.sessions("acme", None, None, None, 9)] == ["s2", "s1"]


async def test_commits_that_arrive_together_share_a_transaction(store):
    statements = []
    store._writer._connection.db.set_trace_callback(statements.append)
    assert all(await asyncio.gather(*(store.commit(Write(a_session(f"s{n}"))) for n in range(16))))
    assert statements.count("COMMIT") == 1


async def test_a_long_report_holds_up_nothing_else(store):
    release = threading.Event()
    store._reports.db.set_progress_handler(lambda: not release.wait(60), 1)
    report = asyncio.create_task(store.usage("acme", "2026-01-01", "2026-12-31"))
    session = a_session()
    await store.commit(Write(session, entries=[an_entry(1)]))
    assert await store.session("acme", "s") == session
    assert await store.entries(session.key, 1, 1) == [an_entry(1)]
    assert await store.usage("acme", "2026-01-01", "2026-01-01") == []
    assert not report.done()
    release.set()
    assert await report == []


async def test_closing_finishes_the_writes_under_way(store, opened):
    commit = asyncio.create_task(store.commit(Write(a_session())))
    await asyncio.sleep(0)
    await store.close()
    assert await commit
    assert await (await opened(SqliteStore(store.path))).session("acme", "s")
    with pytest.raises(Unavailable, match="closed"):
        await store.ping()


async def test_expired_receipts_are_deleted(store, outsider):
    for n in range(3):
        await store.keep_receipt(a_receipt("r", key=f"old-{n}", lasts=-1))
    await store.keep_receipt(a_receipt("r", key="new"))
    assert outsider.execute("SELECT key FROM receipts").fetchall() == [("new",)]


async def test_queries_use_indexes_and_never_sort(store, outsider):
    session = a_session()
    await store.commit(Write(session, new_runs=[a_run(session)], audit=[an_audit_row("a")]))
    queries = []
    store._points.db.set_trace_callback(queries.append)
    store._pages.db.set_trace_callback(queries.append)
    store._reports.db.set_trace_callback(queries.append)
    store._lists.db.set_trace_callback(queries.append)
    expected = [
        (store.due(9, Due(0, "acme", "s", 1), 9), "COVERING INDEX sessions_due ((wake_at,namespace,id)>"),
        (store.latest_in_project("acme", "user-1", "p"), "sessions_with_files"),
        (store.sessions("acme", None, None, (5, "s"), 9), "sessions_of_tenant"),
        (store.sessions("acme", "user-1", None, None, 9), "sessions_of_user"),
        (store.sessions("acme", None, "p", None, 9), "sessions_of_project"),
        (store.entries(session.key, 9, 9), "session_key=? AND seq<?"),
        (store.runs(session.key, "run-9", 9), "session_key=? AND id<?"),
        (store.audit("acme", 0, 9, "a", 9), "timestamp>? AND (timestamp,id)<(?,?)"),
        (store.usage("acme", "2026-01-01", "2026-12-31"), "namespace=? AND date>? AND date<?"),
    ]
    for call, index in expected:
        await call
        plan = "\n".join(step[-1] for step in outsider.execute(f"EXPLAIN QUERY PLAN {queries[-1]}"))
        assert index in plan
        # The running size of a page of entries sorts that page's keys, after the index has limited them.
        assert plan.count("TEMP B-TREE") <= ("OVER" in queries[-1])
