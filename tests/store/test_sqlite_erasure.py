"""Deleted text leaves the SQLite store's files."""

import asyncio
import random
import re
import sqlite3
from contextlib import closing

import pytest

from delphi_agent.store import sqlite_erasure
from delphi_agent.store.base import Write
from delphi_agent.store.sqlite import SqliteStore
from tests.store.samples import a_run, a_session, an_entry


@pytest.fixture
async def store(tmp_path, opened):
    return await opened(SqliteStore(tmp_path / "delphi.db"))


def marks_in(folder):
    return {mark.decode() for file in folder.iterdir() for mark in re.findall(rb"<\w+>", file.read_bytes())}


def needs_vacuum(store):
    with closing(sqlite3.connect(store.path)) as db:
        return db.execute("SELECT needs_vacuum FROM meta").fetchone()[0]


async def write_and_delete(store):
    kept, deleted = a_session("<kept>"), a_session("<deleted>")
    for session in (kept, deleted):
        entries = [an_entry(1, session.id), an_entry(2, session.id * 20_000)]
        await store.commit(Write(session, entries, [a_run(session, session.key)]))
    await store.purge(deleted)


async def test_no_fragment_stays_of_rows_that_moved_between_pages(store, tmp_path):
    rng = random.Random(0)
    sessions = [a_session(f"<session{n}>") for n in range(300)]
    deleted = set()
    for seq in range(1, 9):
        writes = []
        for session in rng.sample(sessions, len(sessions)):
            session.options.name = text = session.id * rng.choice([1, 5, 20, 60])
            writes.append(Write(session, [an_entry(seq, text)]))
        await asyncio.gather(*map(store.commit, writes))
        rng.shuffle(sessions)
        going, sessions = sessions[:30], sessions[30:]
        await asyncio.gather(*map(store.purge, going))
        deleted |= {session.id for session in going}
    await store.close()
    marks = marks_in(tmp_path)
    assert not marks & deleted
    assert marks >= {session.id for session in sessions}
    assert not needs_vacuum(store)


async def test_the_log_is_emptied_though_another_node_runs_on(store, opened, tmp_path):
    other = await opened(SqliteStore(store.path))
    await write_and_delete(store)
    await store.close()
    assert await other.commit(Write(a_session()))
    assert needs_vacuum(store)  # that is left to the last node
    assert marks_in(tmp_path) & {"<kept>", "<deleted>"} == {"<kept>"}
    await other.close()
    assert not needs_vacuum(store)


async def test_a_large_file_is_not_rewritten_but_loses_the_deleted_rows(store, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_erasure, "LARGEST_VACUUM", 1000)
    await write_and_delete(store)
    await store.close()
    assert needs_vacuum(store)
    assert marks_in(tmp_path) & {"<kept>", "<deleted>"} == {"<kept>"}


async def test_the_files_shrink_when_a_session_is_deleted(store, tmp_path):
    kept, deleted = a_session("kept"), a_session("deleted")
    for seq in range(1, 21):  # by turns, so that the pages of the two are mixed
        await store.commit(Write(deleted, [an_entry(seq, "x" * 1_000_000)]))
        await store.commit(Write(kept, [an_entry(seq, "y" * 50_000)]))
    await store.purge(deleted)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1_500_000
    assert await store.entries(kept.key, 20, 20) == [an_entry(seq, "y" * 50_000) for seq in range(20, 0, -1)]
