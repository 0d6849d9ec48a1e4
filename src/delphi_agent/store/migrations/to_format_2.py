"""Format 1 to 2.

A session gets a `state` and the time at which its files changed. Steers and runs get an order. Usage rows get
a tally, and tombstones, blobs and audit_bytes are new. A session's stored bytes are counted when it next
changes.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing

from delphi_agent.data import digest
from delphi_agent.store.migrations.tools import Document, MongoDatabase, SqliteDatabase, encode, parse

Entries = Callable[[str, int], AsyncGenerator[Document]]
# Given a session, the bodies of its user's most recent sessions in its project.
Neighbours = Callable[[Document], AsyncIterator[str]]

# Given a session and a time, the bodies of its tenant's audit rows since then.
AuditSince = Callable[[Document, int], AsyncIterator[str]]

NEIGHBOURS = 20


async def convert_session(
    session: Document, entries: Entries, neighbours: Neighbours, audit_since: AuditSince
) -> Document:
    """Changes a session's document, and returns the columns that change with it."""
    # Format 1 did not tell a half-made session from a deleted one. The sweep purges both.
    session["state"] = "deleted" if session.pop("deleted") else "ready"
    session["outbox"] = session.pop("endings")
    session["idempotentReplies"] = session.pop("applied")
    session["steers"] = [_steer(session, place, message) for place, message in enumerate(session["steers"])]
    for run in filter(None, [session["active"], *session["queue"], *session["outbox"]]):
        convert_run_state(run)
    await _order_queue(session, audit_since)
    changed_at = await _files_changed_at(session, entries, neighbours)
    session["filesChangedAt"] = session["snapshotChangedAt"] = changed_at
    session["lastChangedSnapshot"] = session["snapshot"]
    return {
        "state": session["state"],
        "wake_at": _wake_at(session),
        "files_changed_at": session["filesChangedAt"],
        "body": encode(session),
    }


def convert_run_state(run: Document) -> None:
    run["order"], run["readyAt"] = 1, run["createdAt"]


async def _order_queue(session: Document, audit_since: AuditSince) -> None:
    """Places each queued run among the pending steers. Only the audit log says when those were sent."""
    steers, queue = session["steers"], session["queue"]
    steered_at = []
    if steers and queue:
        async for body in audit_since(session, min(run["createdAt"] for run in queue)):
            row = parse(body)
            if row["sessionId"] == session["id"] and row["details"].get("command") == "steer":
                steered_at.append(row["timestamp"])
    for run in queue:
        newer = sum(at > run["createdAt"] for at in steered_at)
        run["order"] = max(0, len(steers) - newer)  # the pending steers are the session's newest ones


def _steer(session: Document, place: int, message: Document) -> Document:
    """Format 1 kept only the message, so the session's own user and time stand in for the sender's."""
    return {
        "id": "steer_" + digest(f"{session['key']}:{place}")[:28],
        "userId": session["userId"],
        "createdAt": session["updatedAt"],
        "order": place,
        "message": message,
    }


def _wake_at(session: Document) -> int | None:
    """`Session.wake_at`, as format 2 first defined it."""
    if session["state"] != "ready" or session["outbox"]:
        return 0
    wake_at: int | None = None
    if run := session["active"]:
        if run["status"] == "RUNNING" or run["abortRequested"]:
            return 0
        wake_at = run["waitsUntil"] or run["readyAt"]
    elif session["queue"]:
        wake_at = session["heldUntil"] or session["queue"][0]["readyAt"]
    return wake_at


async def _files_changed_at(session: Document, entries: Entries, neighbours: Neighbours) -> int | None:
    """Files that a session inherited count from when they were changed, not from when it got them."""
    if not session["snapshot"]:
        return None
    since, inherited = await _has_its_files_since(session, entries)
    if not (inherited and session["projectKey"]):
        return since
    # Format 1 did not record the source. It is the oldest session that has the same files, if one still has.
    source = session
    async for body in neighbours(session):
        other = parse(body)
        if other["snapshot"] == session["snapshot"] and other["createdAt"] < source["createdAt"]:
            source = other
    if source is session:
        return since
    source_since, _ = await _has_its_files_since(source, entries)
    return min(since, source_since)


async def _has_its_files_since(session: Document, entries: Entries) -> tuple[int, bool]:
    """Walks back along the session's branch. Also says whether the session began with these files."""
    if not session["head"]:
        return session["createdAt"], True
    wanted, since = session["head"], session["updatedAt"]
    async with aclosing(entries(session["key"], int(wanted.partition("-")[0]))) as newest_first:
        async for entry in newest_first:
            if entry["id"] != wanted:
                continue  # it is on another branch
            if entry["snapshot"] != session["snapshot"]:
                break
            wanted, since = entry["parentId"], entry["createdAt"]
            if not wanted:
                # A fork's entries are older than the fork itself.
                return (
                    (since, False) if entry["type"] == "files" else (min(since, session["createdAt"]), True)
                )
    return since, False


# `sessions` is made anew, since an added column would come after `body` and be slow to reach.
# `usage` is made anew for its new primary key.
SQLITE_TABLES = """
ALTER TABLE meta ADD COLUMN needs_vacuum INTEGER NOT NULL DEFAULT 0;

ALTER TABLE sessions RENAME TO old_sessions;
CREATE TABLE sessions (
    namespace TEXT, id TEXT, key TEXT, version INTEGER, user_id TEXT, project_key TEXT,
    updated_at INTEGER, state TEXT, wake_at INTEGER, files_changed_at INTEGER, stored_bytes INTEGER,
    body TEXT, UNIQUE (namespace, id)
);

ALTER TABLE usage RENAME TO old_usage;
CREATE TABLE usage (
    namespace TEXT, date TEXT, user_id TEXT, model TEXT, tally TEXT,
    input_tokens INTEGER, output_tokens INTEGER, cache_read_tokens INTEGER, cache_write_tokens INTEGER,
    requests INTEGER, tool_calls INTEGER, cost REAL,
    PRIMARY KEY (namespace, date, user_id, model, tally)
) WITHOUT ROWID;
INSERT INTO usage
    SELECT namespace, date, user_id, model, '', input_tokens, output_tokens, cache_read_tokens,
        cache_write_tokens, requests, tool_calls, cost
    FROM old_usage;
DROP TABLE old_usage;

CREATE TABLE blobs (session_key TEXT, id TEXT, size INTEGER, body TEXT, UNIQUE (session_key, id));

CREATE TABLE audit_bytes (namespace TEXT PRIMARY KEY, bytes INTEGER) WITHOUT ROWID;

CREATE TABLE tombstones (key TEXT PRIMARY KEY, deleted_at INTEGER, expires_at INTEGER, body TEXT)
    WITHOUT ROWID;
CREATE INDEX tombstones_by_expiry ON tombstones (expires_at)
"""
SQLITE_NEIGHBOURS = f"""
    SELECT body FROM old_sessions WHERE namespace = ? AND project_key = ? AND user_id = ?
    ORDER BY updated_at DESC, id DESC LIMIT {NEIGHBOURS}"""
SQLITE_AUDIT_SINCE = "SELECT body FROM audit WHERE namespace = ? AND timestamp > ?"
SQLITE_MOVE_SESSION = """
    INSERT INTO sessions
    SELECT namespace, id, key, version, user_id, project_key, updated_at,
        :state, :wake_at, :files_changed_at, 0, :body
    FROM old_sessions WHERE rowid = :rowid"""
SQLITE_INDEXES = """
DROP TABLE old_sessions;
CREATE INDEX sessions_due ON sessions (wake_at, namespace, id, version) WHERE wake_at IS NOT NULL;
CREATE INDEX sessions_of_tenant ON sessions (namespace, updated_at, id, stored_bytes);
CREATE INDEX sessions_of_user ON sessions (namespace, user_id, updated_at, id);
CREATE INDEX sessions_of_project ON sessions (namespace, project_key, updated_at, id)
    WHERE project_key IS NOT NULL;
CREATE INDEX sessions_with_files
    ON sessions (namespace, user_id, project_key, files_changed_at, updated_at, id)
    WHERE project_key IS NOT NULL AND files_changed_at IS NOT NULL
"""


async def sqlite(store: SqliteDatabase) -> None:
    async def neighbours(session: Document) -> AsyncIterator[str]:
        project = session["namespace"], session["projectKey"], session["userId"]
        async for (body,) in store.rows(SQLITE_NEIGHBOURS, *project):
            yield body

    async def audit_since(session: Document, time: int) -> AsyncIterator[str]:
        async for (body,) in store.rows(SQLITE_AUDIT_SINCE, session["namespace"], time):
            yield body

    await store.script(SQLITE_TABLES)
    async for rowid, body in store.rows("SELECT rowid, body FROM old_sessions"):
        columns = await convert_session(parse(body), store.entries, neighbours, audit_since)
        store.change_row(SQLITE_MOVE_SESSION, {**columns, "rowid": rowid})
    await store.script(SQLITE_INDEXES)
    async for rowid, body in store.rows("SELECT rowid, body FROM runs"):
        run = parse(body)
        convert_run_state(run["state"])
        store.change_row("UPDATE runs SET body = ? WHERE rowid = ?", (encode(run), rowid))


async def mongodb(store: MongoDatabase) -> None:
    async def neighbours(session: Document) -> AsyncIterator[str]:
        where = {"namespace": session["namespace"], "project_key": session["projectKey"]}
        where["user_id"] = session["userId"]
        sort = [("updated_at", -1), ("id", -1)]
        async for document in store.db.sessions.find(where, {"body": 1}, sort=sort, limit=NEIGHBOURS):
            yield document["body"]

    async def audit_since(session: Document, time: int) -> AsyncIterator[str]:
        where = {"namespace": session["namespace"], "timestamp": {"$gt": time}}
        async for document in store.db.audit_logs.find(where, {"body": 1}):
            yield document["body"]

    async def session_update(document: Document) -> Document | None:
        if "state" in document:
            return None
        columns = await convert_session(parse(document["body"]), store.entries, neighbours, audit_since)
        present = {name: value for name, value in columns.items() if value is not None}
        return {"$set": present, "$unset": {"deleted": "", "due": ""}}

    async def run_update(document: Document) -> Document | None:
        run = parse(document["body"])
        if "order" in run["state"]:
            return None
        convert_run_state(run["state"])
        return {"$set": {"body": encode(run)}}

    db, exists = store.db, {"$exists": True}
    # These come first, since they also make the collections of a store whose first start was cut short.
    await db.sessions.create_index(
        ["wake_at", "namespace", "id", "version"], partialFilterExpression={"wake_at": exists}
    )
    await db.sessions.create_index(
        ["namespace", "user_id", "project_key", "files_changed_at", "updated_at", "id"],
        partialFilterExpression={"project_key": exists, "files_changed_at": exists},
    )
    await db.sessions.create_index(
        ["reports.version"], partialFilterExpression={"reports.version": {"$gt": 0}}
    )
    await db.sessions.create_index(["namespace", "stored_bytes"])
    await db.blobs.create_index(["session_key", "id"], unique=True)
    await db.usage_metrics.create_index(["namespace", "date", "user_id", "model", "tally"], unique=True)
    await db.tombstones.create_index(["expires_at"], expireAfterSeconds=0)

    await store.refuse_writes_without("sessions", "state")
    await store.rewrite("sessions", session_update, unchanged="version")
    await store.rewrite("runs", run_update, unchanged="ended")
    await db.usage_metrics.update_many({"tally": {"$exists": False}}, {"$set": {"tally": ""}})
    await store.drop_index("sessions", "due_1")
    await store.drop_index("usage_metrics", "namespace_1_date_1_user_id_1_model_1")
