"""A store of an older format is migrated when a node opens it."""

import asyncio
import fcntl
import itertools
import multiprocessing
import os
import pprint
import re
import secrets
import shutil
import signal
import sqlite3
import stat
import time
import tracemalloc
from contextlib import closing
from types import SimpleNamespace

import pytest
from pymongo import monitoring
from pymongo.errors import WriteError

from delphi_agent import backends
from delphi_agent.backends import make_coordinator, make_store, open_store
from delphi_agent.cli.checks import CHECKS
from delphi_agent.errors import ConfigError
from delphi_agent.settings.schema import Settings
from delphi_agent.store import migrations, sqlite_file
from delphi_agent.store.base import Write
from delphi_agent.store.formats import FORMAT
from delphi_agent.store.migrations import mongodb as mongodb_migration
from delphi_agent.store.migrations import sqlite as sqlite_migration
from delphi_agent.store.records import ApiKey, UsageRow
from tests.store import format_1

DAY = "2026-01-01"
COPY = "delphi.db.format-1.bak"


class OldSqlite:
    """A data directory for a store of format 1."""

    def __init__(self, folder, **settings):
        self.settings, self.path = Settings(data_dir=folder, **settings), folder / "delphi.db"

    def write(self, rows=format_1.ROWS):
        shutil.rmtree(self.path.parent, ignore_errors=True)
        format_1.write_sqlite(self.path, rows)

    def stamp(self):
        """The number that every version compares with its own."""
        return query(self.path, "PRAGMA user_version")[0][0]

    def contents(self):
        return dump(self.path)


class OldMongo:
    """A database for a store of format 1."""

    def __init__(self, uri, database, **settings):
        self.database = database
        self.settings = Settings(mongodb_uri=f"{uri}/{database.name}", bucket="file:///unused", **settings)

    def write(self, rows=format_1.ROWS):
        self.database.client.drop_database(self.database)
        format_1.write_mongodb(self.database, rows)

    def stamp(self):
        return self.database.meta.find_one({"_id": "store"})["format"]

    def contents(self):
        names = set(self.database.list_collection_names()) - {"meta"}
        return {name: (list(self.database[name].find()), self.indexes(name)) for name in names}

    def indexes(self, collection):
        return self.database[collection].index_information()


def query(path, statement):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(statement).fetchall()


def dump(path):
    with closing(sqlite3.connect(path)) as db:
        return sorted(db.iterdump())


@pytest.fixture
def redis(redis_url):
    return {"redis_url": redis_url, "redis_prefix": f"test-{secrets.token_hex(6)}"}


@pytest.fixture
def sqlite(tmp_path):
    old = OldSqlite(tmp_path / "data")
    old.write()
    return old


@pytest.fixture
def mongo(mongodb_uri, empty_database, redis):
    old = OldMongo(mongodb_uri, empty_database, **redis)
    old.write()
    return old


@pytest.fixture(params=["sqlite", "mongo"])
def old(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def shared(old, redis):
    """A store that several nodes may use."""
    old.settings = old.settings.model_copy(update=redis)
    return old


async def start_and_stop(settings):
    async with open_store(settings) as store:
        await check_migrated(store)


async def check_migrated(store):
    assert (store.id, await store.stored_format()) == (format_1.STORE_ID, FORMAT)
    sessions = {row["id"]: await store.session("acme", row["id"]) for row in format_1.ROWS["sessions"]}
    assert [id for id, session in sessions.items() if session.model_extra] == []
    assert {id: s.state for id, s in sessions.items() if s.state != "ready"} == {"deleted": "deleted"}
    assert len(await store.sessions("acme", None, None, None, 99)) == len(sessions) - 1
    assert sessions["idle"].idempotent_replies == {"request-1": {"applied": True}}

    first, second = sessions["waiting"].steers
    assert (first.message.text, first.order, first.user_id) == ("one", 0, "user-1")
    assert first.id != second.id
    [ended], [queued] = sessions["unsent"].outbox, sessions["queued"].queue
    stored = (await store.run("run-0")).state
    assert [run.ready_at for run in (sessions["waiting"].active, queued, ended, stored)] == [30, 35, 30, 30]
    mixed = sessions["mixed"]
    older_steers = [sum(steer.order < run.order for steer in mixed.steers) for run in mixed.queue]
    assert older_steers == [0, 1, 2, 3]
    assert ended.output == stored.output == format_1.ENDED["output"]

    due = {each.session_id: each.wake_at for each in await store.due(10**6, None, 99)}
    assert due == {id: s.wake_at for id, s in sessions.items() if s.wake_at is not None}
    changed = {id: s.files_changed_at for id, s in sessions.items() if s.files_changed_at is not None}
    assert changed == {
        "thanked": 40,
        "uploaded": 50,
        "heir": 40,
        "orphan": 10,
        "talking-heir": 10,
        "fork": 20,
    }
    latest = await store.latest_in_project("acme", "user-1", "p")
    assert (latest.id, latest.last_changed_snapshot) == ("uploaded", "c")
    [usage] = await store.usage("acme", DAY, DAY, ["user_id", "model"])
    assert usage == UsageRow(**format_1.ROWS["usage"][0])


def test_every_format_has_its_migration():
    assert [migration.to for migration in migrations.MIGRATIONS] == list(range(2, FORMAT + 1))


async def test_a_migrated_store_has_its_data_and_takes_new_writes(old, caplog):
    async with open_store(old.settings) as store:
        await check_migrated(store)
        more = UsageRow(tenant="acme", date=DAY, user_id="user-1", model="m", tally="new", requests=2)
        assert await store.commit(Write(await store.session("acme", "idle"), usage=[more]))
    async with open_store(old.settings) as store:
        assert (await store.session("acme", "idle")).version == 8
        assert (await store.usage("acme", DAY, DAY))[0].requests == 7
    assert [message.split()[0] for message in caplog.messages] == ["Migrating", "Migrated"]


async def test_a_migrated_file_has_the_schema_of_a_new_one(sqlite, tmp_path):
    def schema(path):
        return {name: "".join(sql.split()) for name, sql in query(path, everything)}

    everything = "SELECT name, coalesce(sql, '') FROM sqlite_master"
    async with open_store(sqlite.settings), open_store(Settings(data_dir=tmp_path / "new")):
        assert schema(sqlite.path) == schema(tmp_path / "new" / "delphi.db")


async def test_a_migrated_database_has_the_indexes_of_a_new_one(mongo):
    await start_and_stop(mongo.settings)
    migrated = {name: indexes for name, (_, indexes) in mongo.contents().items()}
    mongo.database.client.drop_database(mongo.database)
    async with open_store(mongo.settings):
        assert migrated == {name: indexes for name, (_, indexes) in mongo.contents().items()}


async def test_of_nodes_that_start_together_one_migrates(shared, caplog):
    async def node():
        async with open_store(shared.settings) as store:
            # A node that has started must not be taken for one of the older version.
            coordinator = make_coordinator(shared.settings, "node")
            await coordinator.open(SimpleNamespace(), store.id)
            try:
                await check_migrated(store)
                await all_started.wait()
            finally:
                await coordinator.close()

    all_started = asyncio.Barrier(4)
    await asyncio.gather(*(node() for _ in range(4)))
    assert sum(message.startswith("Migrating") for message in caplog.messages) == 1


class Killer(monitoring.CommandListener):
    """Kills its process after a number of SQLite statements or MongoDB writes."""

    def __init__(self, steps):
        self.steps = steps

    def step(self, *_):
        self.steps -= 1
        if not self.steps:
            os.kill(os.getpid(), signal.SIGKILL)

    def succeeded(self, event):
        if event.command_name in ("update", "collMod", "dropIndexes"):
            self.step()

    def started(self, event):
        pass

    failed = started


def migrate_until_killed(settings, steps):
    class Connection(sqlite_file.Connection):
        def __init__(self, path):
            super().__init__(path)
            self.db.set_trace_callback(killer.step)

    killer = Killer(steps)
    monitoring.register(killer)
    sqlite_migration.Connection = Connection
    mongodb_migration.LEASE_MS = 100
    migrations.tools.SLICE = 8  # so that a crash also falls between two batches
    asyncio.run(start_and_stop(settings))


@pytest.mark.timeout(300)
async def test_a_migration_that_is_killed_at_any_step_is_finished_by_the_next_start(old):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__])
    original = old.contents()
    await start_and_stop(old.settings)
    migrated = old.contents()
    # Many of SQLite's statements are alike: one for each row, and VACUUM's own.
    for steps in itertools.count(1, 3 if isinstance(old, OldSqlite) else 1):
        old.write()
        process = processes.Process(target=migrate_until_killed, args=(old.settings, steps))
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        if old.stamp() == 1:  # the older version would open it
            assert old.contents() == original
        for copy in old.settings.data_dir.glob(COPY):
            assert dump(copy) == original
        await start_and_stop(old.settings)
        assert without_object_ids(old.contents()) == without_object_ids(migrated)
    assert steps > 8


def without_object_ids(contents):
    return re.sub(r"ObjectId\('\w+'\)", "", pprint.pformat(contents))


async def test_a_half_migrated_database_is_not_opened(mongo, opened):
    mongo.database.meta.update_one({"_id": "store"}, {"$set": {"format": 2, "unfinished": True}})
    with pytest.raises(ConfigError, match="Start the server, which migrates it"):
        await opened(make_store(mongo.settings))


async def test_an_old_node_that_was_overlooked_cannot_write_a_session(mongo):
    as_it_was = mongo.database.sessions.find_one({"_id": "s_idle"})
    await start_and_stop(mongo.settings)
    with pytest.raises(WriteError):
        mongo.database.sessions.replace_one({"_id": "s_idle", "version": 7}, as_it_was)


async def test_memory_does_not_grow_with_the_store(old):
    steers = [format_1.a_message("x" * 200_000)]
    old.write({"sessions": [format_1.a_session(f"s{n}", steers=steers) for n in range(500)]})
    tracemalloc.start()
    try:
        async with open_store(old.settings) as store:
            peak = tracemalloc.get_traced_memory()[1]
            assert (await store.session("acme", "s499")).steers[0].order == 0
    finally:
        tracemalloc.stop()
    assert peak < 70e6, "the sessions hold 100 MB"


async def test_the_copy_is_whole_private_and_named_in_the_log(sqlite, caplog):
    original, copy = sqlite.contents(), sqlite.path.with_name(COPY)
    copy.write_text("left by an earlier attempt")
    await start_and_stop(sqlite.settings)
    assert (dump(copy), query(copy, "PRAGMA user_version")) == (original, [(1,)])
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600
    assert all(str(copy) in message for message in caplog.messages)


async def test_text_that_was_deleted_under_format_1_goes(sqlite):
    def files_with_it():
        return [file.name for file in sqlite.path.parent.iterdir() if b"a secret" in file.read_bytes()]

    with closing(sqlite3.connect(sqlite.path, isolation_level=None)) as db:
        db.execute("PRAGMA secure_delete = FAST")
        db.execute("INSERT INTO entries VALUES ('gone', 1, '1-a', 1, ?)", ["a secret" * 100_000])
        db.execute("DELETE FROM entries WHERE session_key = 'gone'")
    assert files_with_it() == ["delphi.db"]
    await start_and_stop(sqlite.settings)
    assert files_with_it() == []


async def test_too_little_room_is_said_and_changes_nothing(sqlite, monkeypatch):
    original = sqlite.contents()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(ConfigError, match=r"still has store format 1: it needs 0.2 MB .* has 0.1 MB"):
        await start_and_stop(sqlite.settings)
    assert sqlite.contents() == original
    assert list(sqlite.path.parent.glob("*.bak*")) == []


async def test_a_disk_that_fills_midway_is_said_and_changes_nothing(sqlite, monkeypatch):
    async def filling(store):
        await store.run("PRAGMA max_page_count = 1")
        await migration.sqlite(store)

    original, migration = sqlite.contents(), migrations.MIGRATIONS[0]
    monkeypatch.setattr(migrations, "MIGRATIONS", [migration._replace(sqlite=filling)])
    with pytest.raises(ConfigError, match="still has store format 1: the disk is full"):
        await start_and_stop(sqlite.settings)
    assert (sqlite.stamp(), sqlite.contents()) == (1, original)


async def test_a_newer_format_is_refused_with_both_numbers(sqlite):
    query(sqlite.path, f"PRAGMA user_version = {FORMAT + 1}")
    message = f"has store format {FORMAT + 1}, and this version reads format {FORMAT}. Run the newer version"
    with pytest.raises(ConfigError, match=message):
        await start_and_stop(sqlite.settings)


async def test_an_old_node_on_the_data_directory_stops_the_migration(sqlite, redis):
    with (sqlite.path.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        with pytest.raises(ConfigError, match=r"A node of an older version is using .* Stop every node"):
            await start_and_stop(sqlite.settings.model_copy(update=redis))
    assert sqlite.stamp() == 1


async def test_an_old_node_in_redis_stops_the_migration_until_it_leaves(shared, monkeypatch):
    original, node = shared.contents(), make_coordinator(shared.settings, "old")
    await node.open(SimpleNamespace(), format_1.STORE_ID)
    try:
        monkeypatch.setattr(backends, "DEAD_NODE_TIMEOUT", 0.3)
        with pytest.raises(ConfigError, match="older version is still running"):
            await start_and_stop(shared.settings)
        monkeypatch.undo()
        assert (shared.stamp(), shared.contents()) == (1, original)
        start = asyncio.create_task(start_and_stop(shared.settings))
        assert not (await asyncio.wait([start], timeout=0.5))[0]
    finally:
        await node.close()
    await start


async def test_a_dead_node_in_redis_is_waited_out(mongo, monkeypatch):
    monkeypatch.setattr("delphi_agent.coordination.redis.REGISTRATION_MS", 700)
    node, started = make_coordinator(mongo.settings, "old"), time.monotonic()
    await node.open(SimpleNamespace(), format_1.STORE_ID)  # its entry lapses before its first renewal
    try:
        await start_and_stop(mongo.settings)
    finally:
        await node.close()
    assert time.monotonic() - started > 0.7


async def test_keys_are_managed_on_an_old_store_without_migrating_it(old, opened):
    key, store = ApiKey(id="k", hash="h", tenant="acme", created_at=1), make_store(old.settings)
    await store.open(keys_only=True)
    await store.add_key(key)
    assert (await store.keys(None), await store.stored_format()) == ([key], 1)
    await store.close()
    async with open_store(old.settings) as migrated:
        assert await migrated.key("h") == key


async def test_doctor_says_that_a_migration_is_due_and_changes_nothing(old):
    original = old.contents()
    (first, _), (verdict, detail) = [finding async for finding in CHECKS["store"](old.settings)]
    assert (first, verdict) == ("ok", "warn")
    assert f"migration from store format 1 to {FORMAT} is due" in detail
    assert (old.stamp(), old.contents()) == (1, original)
