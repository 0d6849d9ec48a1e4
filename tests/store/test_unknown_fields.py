"""What a newer version added to a record survives this version's writes, during a rolling upgrade."""

import json
import sqlite3
from contextlib import closing

import pytest

from delphi_agent.data import now_ms
from delphi_agent.llm.messages import UserMessage
from delphi_agent.protocol.runs import PendingInput
from delphi_agent.store.base import Write
from delphi_agent.store.records import Compacting, Options, Steer, Tombstone, UsageRow
from tests.store.samples import a_receipt, a_run, a_session, a_state, an_entry

NEW = {"addedLater": {"deep": [1, None]}}


async def write_session(store, n):
    session = await store.session("acme", "s") or a_session(key="k")
    session.updated_at = n // 2  # SQLite has another statement for a commit that changes no column
    assert await store.commit(Write(session))


async def write_entry(store, n):
    session = await store.session("acme", "s") or a_session(key="k")
    assert await store.commit(Write(session, [an_entry(1, str(n))]))


async def write_run(store, n):
    session = a_session()
    await store.commit(Write(new_runs=[a_run(session)], ended_runs=[a_run(session, status="FAILED")] * n))


async def write_usage(store, n):
    await store.commit(Write(usage=[UsageRow(tenant="acme", date="2026-01-01", requests=n)]))


async def write_receipt(store, n):
    await store.keep_receipt(a_receipt(str(n), lasts=60_000))


async def write_tombstone(store, n):
    await store.put_tombstone(Tombstone(key="k", deleted_at=n, expires_at=now_ms() + 60_000))


WRITERS = {
    "sessions": write_session,
    "entries": write_entry,
    "runs": write_run,
    "usage": write_usage,
    "receipts": write_receipt,
    "tombstones": write_tombstone,
}


@pytest.mark.parametrize("table", WRITERS)
async def test_a_column_keeps_its_value(store, request, table):
    write = WRITERS[table]
    if store.name == "sqlite":
        with closing(sqlite3.connect(store.path, isolation_level=None)) as db:
            db.execute(f"ALTER TABLE {table} ADD COLUMN added_later TEXT")
            await write(store, 0)
            db.execute(f"UPDATE {table} SET added_later = 'kept'")
            await write(store, 1)
            await write(store, 2)
            assert db.execute(f"SELECT added_later FROM {table}").fetchall() == [("kept",)]
    else:
        collection = request.getfixturevalue("database")["usage_metrics" if table == "usage" else table]
        await write(store, 0)
        collection.update_many({}, {"$set": {"added_later": "kept"}})
        await write(store, 1)
        await write(store, 2)
        assert [document.get("added_later") for document in collection.find()] == ["kept"]


async def test_every_part_of_a_session_keeps_its_fields(store):
    pending = PendingInput(tool_call_id="c", kind="tool", tool_name="t", args={}, **NEW)
    message = UserMessage(content=[{"type": "text", "text": "hi", **NEW}], **NEW)
    parts = {
        "options": Options(**NEW),
        "active": a_state(pending_inputs=[pending], usage=NEW, **NEW),
        "queue": [a_state(**NEW)],
        "outbox": [a_state(**NEW)],
        "steers": [Steer(id="a", user_id="u", created_at=1, order=1, message=message, **NEW)],
        "compacting": Compacting(node_id="n", **NEW),
    }
    await store.commit(Write(a_session(**parts, **NEW)))
    session = await store.session("acme", "s")
    session.head = "1-a"
    assert await store.commit(Write(session))
    stored = (await store.session("acme", "s")).model_dump()
    assert json.dumps(stored).count(json.dumps(NEW)[1:-1]) == 11


async def test_an_entry_that_a_fork_copies_keeps_its_fields(store):
    source, fork = a_session("source"), a_session("fork")
    await store.commit(Write(source, [an_entry(1).model_copy(update=NEW)]))
    await store.commit(Write(fork, await store.entries(source.key, 1, 1)))
    [entry] = await store.entries(fork.key, 1, 1)
    assert entry.model_extra == NEW


async def test_a_run_keeps_its_fields_when_it_ends(store):
    session = a_session()
    await store.commit(Write(session, new_runs=[a_run(session).model_copy(update=NEW)]))
    await store.commit(Write(session, ended_runs=[a_run(session, status="COMPLETED")]))
    run = await store.run("run-1")
    assert (run.state.status, run.model_extra) == ("COMPLETED", NEW)
