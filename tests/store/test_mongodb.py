"""What is particular to the MongoDB store."""

import asyncio
import traceback
from functools import partial
from urllib.parse import urlsplit

import pytest
from pymongo import AsyncMongoClient, ReadPreference, monitoring

from delphi_agent.data import now_ms
from delphi_agent.errors import ConfigError, TooLarge, Unavailable
from delphi_agent.store import mongodb, mongodb_calls
from delphi_agent.store.base import Due, Write
from delphi_agent.store.mongodb import MongoStore
from delphi_agent.store.records import Tombstone, UsageRow
from delphi_agent.tasks import cancel_all
from tests.store.samples import a_receipt, a_run, a_session, a_state, an_audit_row, an_entry

PASSWORD = "hunter2"


class Link:
    """A TCP relay to the server, which a test can cut or freeze."""

    def __init__(self, uri):
        self.target, self.port, self.relays = urlsplit(uri), 0, []
        self.flowing = asyncio.Event()

    async def mend(self):
        self.flowing.set()
        self.server = await asyncio.start_server(self.relay, "127.0.0.1", self.port)
        self.port = self.server.sockets[0].getsockname()[1]

    async def cut(self):
        self.server.close()
        await cancel_all(self.relays)

    async def relay(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection(self.target.hostname, self.target.port)
        self.relays += map(
            asyncio.create_task, (self.pump(reader, far_writer), self.pump(far_reader, writer))
        )

    async def pump(self, reader, writer):
        try:
            while data := await reader.read(65536):
                await self.flowing.wait()
                writer.write(data)
        finally:
            writer.close()


@pytest.fixture
async def link(mongodb_uri):
    link = Link(mongodb_uri)
    await link.mend()
    yield link
    await link.cut()


@pytest.fixture
async def store(mongodb_uri, database, opened):
    return await opened(MongoStore(f"{mongodb_uri}/{database.name}"))


def test_a_uri_needs_no_database_and_cannot_weaken_commits():
    db = MongoStore("mongodb://127.0.0.1/?w=0&readPreference=secondary").db
    assert (db.name, db.read_preference) == ("delphi", ReadPreference.PRIMARY)
    assert db.sessions.write_concern.document == {"w": "majority", "j": True}


@pytest.mark.parametrize(
    "form", ["http://u:{}@h", "mongodb://u:{}", "mongodb://u:{}/x@h", "mongodb://u:{}@@h"]
)
def test_a_bad_uri_is_refused_without_its_password(form):
    with pytest.raises(ConfigError, match="MONGODB_URI is not valid") as refusal:
        MongoStore(form.format(PASSWORD))
    assert PASSWORD not in "".join(traceback.format_exception(refusal.value))


async def test_a_wrong_password_is_named_but_not_shown(mongodb_uri, opened):
    with pytest.raises(ConfigError, match="check the user and password") as refusal:
        await opened(MongoStore(mongodb_uri.replace("//", f"//user-1:{PASSWORD}@")))
    assert PASSWORD not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize(
    ("collection", "found"),
    [("meta", "has store format 3, and this version reads format 2"), ("sessions", "no format number")],
)
async def test_another_format_is_refused_and_left_alone(
    mongodb_uri, empty_database, opened, collection, found
):
    empty_database[collection].insert_one({"_id": "store", "format": 3})
    with pytest.raises(ConfigError, match=found):
        await opened(MongoStore(f"{mongodb_uri}/{empty_database.name}"))
    assert empty_database.list_collection_names() == [collection]


async def test_a_record_too_large_for_a_document_changes_nothing(store):
    session = a_session()
    with pytest.raises(TooLarge, match="16 MB"):
        await store.commit(Write(session, entries=[an_entry(1), an_entry(2, "é" * 8_100_000)]))
    assert await store.entries(session.key, 9, 9) == []
    assert await store.commit(Write(session))


@pytest.mark.parametrize("fault", ["cut", "frozen"])
async def test_an_outage_is_reported_and_passes(link, database, opened, monkeypatch, fault):
    store = await opened(MongoStore(f"mongodb://127.0.0.1:{link.port}/{database.name}?directConnection=true"))
    session = a_session()
    await store.commit(Write(session))
    await link.cut() if fault == "cut" else link.flowing.clear()

    with monkeypatch.context() as patch:
        patch.setattr(mongodb_calls, "STORE_TIMEOUT", 0.3)
        calls = [
            store.ping(),
            store.commit(Write(session, entries=[an_entry(1)])),
            store.session("acme", "s"),
            store.due(0, None, 9),
            store.usage("acme", "2026-01-01", "2026-12-31"),
        ]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [Unavailable] * 5

    await link.mend() if fault == "cut" else link.flowing.set()
    assert await store.commit(Write(session))
    assert (await store.session("acme", "s")).version == 2


async def test_a_page_reads_only_its_own_documents(store, database):
    sessions = [
        a_session(f"s{n}", updated_at=n, user_id=f"user-{n % 3}", project_key=f"p{n % 4}") for n in range(24)
    ]
    for session in sessions:
        session.files_changed_at = session.updated_at
    first = sessions[0]
    await asyncio.gather(*(store.commit(Write(session)) for session in sessions))
    entries, runs = [an_entry(n) for n in range(9)], [a_run(first, f"run-{n}") for n in range(9)]
    await store.commit(Write(first, entries, runs, audit=[an_audit_row(f"a{n}", n) for n in range(9)]))

    database.command("profile", 2)
    await store.latest_in_project("acme", "user-1", "p1")
    for user, project in [(None, None), ("user-1", None), (None, "p1")]:
        await store.sessions("acme", user, project, (12, "s12"), 2)
    await store.entries(first.key, 5, 2)
    await store.runs(first.key, "run-5", 2)
    await store.audit("acme", 0, 99, "a5", 2)
    database.command("profile", 0)
    queries = list(database.system.profile.find({"op": "query"}))
    database.system.profile.drop()
    assert [query["nreturned"] for query in queries] == [1, 2, 2, 2, 2, 2, 1, 2]
    for query in queries:
        assert query["docsExamined"] <= query["nreturned"] + 1, query["command"]
        assert "hasSortStage" not in query, query["command"]


async def test_due_reads_only_its_page_of_an_index(store, database):
    sessions = [a_session(f"s{n:02}", tenant="ab"[n % 2], active=a_state()) for n in range(60)]
    await asyncio.gather(*(store.commit(Write(session)) for session in sessions))
    database.command("profile", 2)
    for after in (None, Due(0, "a", "s56", 1), Due(0, "b", "s41", 1)):
        await store.due(9, after, 3)
    database.command("profile", 0)
    queries = list(database.system.profile.find({"op": "query"}))
    database.system.profile.drop()
    assert [(query["nreturned"], query["docsExamined"]) for query in queries] == [(3, 0)] * 3
    assert max(query["keysExamined"] for query in queries) < 10


class Writes(monitoring.CommandListener):
    """Records the write commands that a client sends."""

    def __init__(self):
        self.commands = []

    def started(self, event):
        if event.command_name in ("insert", "update", "delete", "findAndModify"):
            envelope = ("$db", "$clusterTime", "$readPreference", "lsid", "txnNumber")
            self.commands.append({name: v for name, v in event.command.items() if name not in envelope})

    def succeeded(self, event):
        pass

    failed = succeeded


async def test_writes_that_land_again_and_late_change_nothing(mongodb_uri, database, opened, monkeypatch):
    writes = Writes()
    monkeypatch.setattr(mongodb, "AsyncMongoClient", partial(AsyncMongoClient, event_listeners=[writes]))
    store = await opened(MongoStore(f"{mongodb_uri}/{database.name}"))
    old, session = a_session(), a_session()
    await store.commit(Write(old))
    await store.purge(old)
    for n in (1, 2, 3):
        usage = [UsageRow(tenant="acme", date="2026-01-01", tally="a", input_tokens=1000 * n)]
        run, ended = a_run(session, f"run-{n}"), a_run(session, f"run-{n - 1}", "COMPLETED")
        session.head = f"{n}-a"
        await store.commit(Write(session, [an_entry(n)], [run], [ended], [an_audit_row(f"a{n}")], usage))
        await store.commit(Write(session, audit_if_stored=[an_audit_row(f"b{n}")], usage_if_stored=usage))
        await store.settle()
        await store.drop_receipt("k")
        await store.keep_receipt(a_receipt(f"r{n}"))
        await store.put_tombstone(Tombstone(key="k", deleted_at=n, expires_at=now_ms() + 60_000))

    def contents():
        return {name: list(database[name].find()) for name in mongodb.INDEXES}

    before = contents()
    assert len(writes.commands) > 30
    for command in writes.commands:
        database.command(command)
        assert contents() == before, command


async def test_any_node_finishes_moving_the_rows_that_report_a_commit(store, database, mongodb_uri, opened):
    session = a_session()
    assert await store.commit(Write(session, audit_if_stored=[an_audit_row("a")]))
    database.command("collMod", "audit_logs", validator={"never": {"$exists": True}})
    try:
        with pytest.raises(Unavailable):
            await store.settle()
    finally:
        database.command("collMod", "audit_logs", validator={})
    other = await opened(MongoStore(f"{mongodb_uri}/{database.name}"))
    await other.settle()
    assert [row.id for row in await store.audit("acme", 0, 9, None, 9)] == ["a"]
    assert database.sessions.find_one()["reports"] == []


async def test_settling_reads_only_the_sessions_that_have_reports(store, database):
    await asyncio.gather(*(store.commit(Write(a_session(f"s{n}"))) for n in range(30)))
    await store.commit(Write(a_session(), audit_if_stored=[an_audit_row("a")]))
    database.command("profile", 2)
    await store.settle()
    await store.settle()
    database.command("profile", 0)
    queries = list(database.system.profile.find({"op": "query"}))
    database.system.profile.drop()
    assert [query["docsExamined"] for query in queries] == [1, 0]
