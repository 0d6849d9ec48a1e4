"""Builds stores as version 0.1.0 wrote them, with the cases that the migration must tell apart."""

import json
import sqlite3
from contextlib import closing

from pymongo import IndexModel

STORE_ID = "f" * 32
HUGE = 10**30
SCHEMA = f"""
PRAGMA journal_mode = WAL;
CREATE TABLE meta (store_id TEXT NOT NULL);
INSERT INTO meta VALUES ('{STORE_ID}');
CREATE TABLE sessions (
    namespace TEXT, id TEXT, key TEXT, version INTEGER, user_id TEXT, project_key TEXT,
    updated_at INTEGER, deleted INTEGER, due INTEGER, body TEXT,
    UNIQUE (namespace, id)
);
CREATE INDEX sessions_due ON sessions (due) WHERE due IS NOT NULL;
CREATE INDEX sessions_of_tenant ON sessions (namespace, updated_at, id);
CREATE INDEX sessions_of_user ON sessions (namespace, user_id, updated_at, id);
CREATE INDEX sessions_of_project ON sessions (namespace, project_key, updated_at, id)
    WHERE project_key IS NOT NULL;
CREATE TABLE entries (
    session_key TEXT, seq INTEGER, id TEXT, size INTEGER, body TEXT, UNIQUE (session_key, seq, id)
);
CREATE TABLE runs (id TEXT UNIQUE, session_key TEXT, body TEXT);
CREATE INDEX runs_of_session ON runs (session_key, id);
CREATE TABLE receipts (key TEXT PRIMARY KEY, expires_at INTEGER, body TEXT) WITHOUT ROWID;
CREATE INDEX receipts_by_expiry ON receipts (expires_at);
CREATE TABLE audit (id TEXT PRIMARY KEY, namespace TEXT, timestamp INTEGER, body TEXT) WITHOUT ROWID;
CREATE INDEX audit_by_time ON audit (namespace, timestamp, id);
CREATE TABLE usage (
    namespace TEXT, date TEXT, user_id TEXT, model TEXT,
    input_tokens INTEGER, output_tokens INTEGER, cache_read_tokens INTEGER, cache_write_tokens INTEGER,
    requests INTEGER, tool_calls INTEGER, cost REAL,
    PRIMARY KEY (namespace, date, user_id, model)
) WITHOUT ROWID;
CREATE TABLE api_keys (id TEXT UNIQUE, hash TEXT UNIQUE, tenant TEXT, body TEXT);
PRAGMA user_version = 1;
"""
INDEXES = {
    "sessions": [
        IndexModel(["namespace", "id"], unique=True),
        IndexModel(["due"], partialFilterExpression={"due": {"$exists": True}}),
    ],
    "entries": [IndexModel(["session_key", "seq", "id"], unique=True)],
    "usage_metrics": [IndexModel(["namespace", "date", "user_id", "model"], unique=True)],
}


def a_state(id, status, **fields):
    given = {"userId": "user-1", "createdAt": 30, "abortRequested": False, "waitsUntil": None}
    return {"id": id, "status": status, **given, **fields}


def a_message(text):
    return {"role": "user", "content": [{"type": "text", "text": text}]}


def a_session(id, due=None, **fields):
    body = {"namespace": "acme", "id": id, "key": f"s_{id}", "userId": "user-1", "projectKey": None}
    body |= {"createdAt": 10, "updatedAt": 90, "version": 7, "head": None, "snapshot": None, "active": None}
    body |= {"queue": [], "heldUntil": None, "steers": [], "endings": [], "applied": {}, "deleted": False}
    body |= fields
    row = {"namespace": "acme", "id": id, "key": body["key"], "version": 7, "user_id": "user-1"}
    row |= {"project_key": body["projectKey"], "updated_at": body["updatedAt"], "deleted": body["deleted"]}
    return row | {"due": due, "body": json.dumps(body)}


def an_entry(session, id, parent, snapshot, at, type="message"):
    body = json.dumps({"id": id, "parentId": parent, "type": type, "createdAt": at, "snapshot": snapshot})
    return {"session_key": f"s_{session}", "seq": int(id[0]), "id": id, "size": len(body), "body": body}


def a_command(session, command, at):
    body = {"id": f"audit_{at}", "namespace": "acme", "timestamp": at}
    details = {"userId": "user-1", "sessionId": session, "action": "command", "details": {"command": command}}
    return body | {"body": json.dumps(body | details)}


def a_run(session, state):
    body = {"id": state["id"], "namespace": "acme", "sessionId": session, "sessionKey": f"s_{session}"}
    return {"id": state["id"], "session_key": f"s_{session}", "body": json.dumps(body | {"state": state})}


WAITING = a_state("run-1", "WAITING", waitsUntil=500)
ENDED = a_state("run-0", "COMPLETED", endedAt=40, output={"n": HUGE, "a\0b": "é\n🙂"})
ROWS = {
    "sessions": [
        a_session("idle", applied={"request-1": {"applied": True}}),
        a_session("deleted", 0, deleted=True),
        a_session("running", 0, active=a_state("run-2", "RUNNING")),
        a_session("approved", 0, active=a_state("run-3", "ACCEPTED")),
        a_session("aborting", 0, active=a_state("run-4", "WAITING", waitsUntil=500, abortRequested=True)),
        a_session("waiting", 500, active=WAITING, steers=[a_message("one"), a_message("one")]),
        a_session("queued", 0, queue=[a_state("run-5", "QUEUED", createdAt=35)]),
        a_session(
            "mixed",
            0,
            steers=[a_message(text) for text in ("at 20", "at 40", "at 60")],
            queue=[a_state(f"run-at-{at}", "QUEUED", createdAt=at) for at in (15, 30, 50, 70)],
        ),
        a_session("held", 600, queue=[a_state("run-6", "QUEUED")], heldUntil=600),
        a_session("unsent", 0, endings=[ENDED]),
        a_session("thanked", projectKey="p", head="4-a", snapshot="b", updatedAt=99),
        a_session("uploaded", projectKey="p", head="1-a", snapshot="c"),
        a_session("heir", projectKey="p", snapshot="b", createdAt=100, updatedAt=100),
        a_session("orphan", projectKey="p", snapshot="its-source-is-gone"),
        a_session("talking-heir", projectKey="p", head="1-a", snapshot="a"),
        a_session("fork", projectKey="p", head="1-a", snapshot="d", createdAt=80),
    ],
    "entries": [
        an_entry("thanked", "1-a", None, "a", 20),
        an_entry("thanked", "2-a", "1-a", "b", 40),
        an_entry("thanked", "3-b", "2-a", "another-branch", 70),
        an_entry("thanked", "4-a", "2-a", "b", 99),
        an_entry("uploaded", "1-a", None, "c", 50, "files"),
        an_entry("talking-heir", "1-a", None, "a", 60),
        an_entry("fork", "1-a", None, "d", 20),
    ],
    "audit": [
        *(a_command("mixed", "steer", at) for at in (5, 20, 40, 60)),
        a_command("mixed", "abort", 65),
        a_command("waiting", "steer", 66),
    ],
    "runs": [a_run("waiting", WAITING), a_run("unsent", ENDED)],
    "usage": [
        {"namespace": "acme", "date": "2026-01-01", "user_id": "user-1", "model": "m", "input_tokens": 1}
        | {"output_tokens": 2, "cache_read_tokens": 3, "cache_write_tokens": 4, "requests": 5}
        | {"tool_calls": 6, "cost": 0.5}
    ],
}


def write_sqlite(path, rows=ROWS):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as db:
        db.executescript(SCHEMA)
        for table, some in rows.items():
            db.executemany(f"INSERT INTO {table} VALUES (:{', :'.join(some[0])})", some)
        db.commit()


def write_mongodb(database, rows=ROWS):
    database.meta.insert_one({"_id": "store", "format": 1, "store_id": STORE_ID})
    for collection, indexes in INDEXES.items():
        database[collection].create_indexes(indexes)
    for table, some in rows.items():
        names = {"sessions": {"key": "_id"}, "runs": {"id": "_id"}, "audit": {"id": "_id"}}.get(table, {})
        documents = [{names.get(n, n): v for n, v in row.items() if v is not None} for row in some]
        database[{"usage": "usage_metrics", "audit": "audit_logs"}.get(table, table)].insert_many(documents)
