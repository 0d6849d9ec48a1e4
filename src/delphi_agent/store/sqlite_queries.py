"""The SQLite store's tables and queries.

Every write names its columns and updates a row in place, so that a column that a newer version added keeps
its value.
"""

from delphi_agent.store.formats import FORMAT
from delphi_agent.store.rows import COUNTS, PAGE_SIZE, SLICE, SessionRow

DROPPED_AT_ONCE = 512 << 10  # characters

SCHEMA = f"""
CREATE TABLE meta (store_id TEXT NOT NULL, needs_vacuum INTEGER NOT NULL DEFAULT 0);
INSERT INTO meta (store_id) VALUES (lower(hex(randomblob(16))));

CREATE TABLE sessions (
    namespace TEXT, id TEXT, key TEXT, version INTEGER, user_id TEXT, project_key TEXT,
    updated_at INTEGER, state TEXT, wake_at INTEGER, files_changed_at INTEGER, stored_bytes INTEGER,
    body TEXT, UNIQUE (namespace, id)
);
CREATE INDEX sessions_due ON sessions (wake_at, namespace, id, version) WHERE wake_at IS NOT NULL;
CREATE INDEX sessions_of_tenant ON sessions (namespace, updated_at, id, stored_bytes);
CREATE INDEX sessions_of_user ON sessions (namespace, user_id, updated_at, id);
CREATE INDEX sessions_of_project ON sessions (namespace, project_key, updated_at, id)
    WHERE project_key IS NOT NULL;
CREATE INDEX sessions_with_files
    ON sessions (namespace, user_id, project_key, files_changed_at, updated_at, id)
    WHERE project_key IS NOT NULL AND files_changed_at IS NOT NULL;

CREATE TABLE entries (
    session_key TEXT, seq INTEGER, id TEXT, size INTEGER, body TEXT, UNIQUE (session_key, seq, id)
);

CREATE TABLE blobs (session_key TEXT, id TEXT, size INTEGER, body TEXT, UNIQUE (session_key, id));

CREATE TABLE runs (id TEXT UNIQUE, session_key TEXT, body TEXT);
CREATE INDEX runs_of_session ON runs (session_key, id);

CREATE TABLE receipts (key TEXT PRIMARY KEY, expires_at INTEGER, body TEXT) WITHOUT ROWID;
CREATE INDEX receipts_by_expiry ON receipts (expires_at);

CREATE TABLE tombstones (key TEXT PRIMARY KEY, deleted_at INTEGER, expires_at INTEGER, body TEXT)
    WITHOUT ROWID;
CREATE INDEX tombstones_by_expiry ON tombstones (expires_at);

CREATE TABLE audit (id TEXT PRIMARY KEY, namespace TEXT, timestamp INTEGER, body TEXT) WITHOUT ROWID;
CREATE INDEX audit_by_time ON audit (namespace, timestamp, id);
CREATE TABLE audit_bytes (namespace TEXT PRIMARY KEY, bytes INTEGER) WITHOUT ROWID;

CREATE TABLE usage (
    namespace TEXT, date TEXT, user_id TEXT, model TEXT, tally TEXT,
    input_tokens INTEGER, output_tokens INTEGER, cache_read_tokens INTEGER, cache_write_tokens INTEGER,
    requests INTEGER, tool_calls INTEGER, cost REAL,
    PRIMARY KEY (namespace, date, user_id, model, tally)
) WITHOUT ROWID;

CREATE TABLE api_keys (id TEXT UNIQUE, hash TEXT UNIQUE, tenant TEXT, body TEXT);

PRAGMA user_version = {FORMAT}
"""

FORMAT_AND_TABLES = "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
STORE_ID = "SELECT store_id FROM meta"
NEEDS_VACUUM = "SELECT needs_vacuum FROM meta"
SET_NEEDS_VACUUM = "UPDATE meta SET needs_vacuum = ?1 WHERE needs_vacuum != ?1"
BYTES_IN_USE = """
    SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""

# These three take a SessionRow.
ADD_SESSION = f"""
    INSERT OR IGNORE INTO sessions ({", ".join(SessionRow._fields)})
    VALUES ({", ".join("?" for _ in SessionRow._fields)})"""
# Setting a column rewrites its indexes even with the same value, so this one is tried first.
REPLACE_SESSION_BODY = """
    UPDATE sessions SET version = ?4, body = ?12
    WHERE namespace = ?1 AND id = ?2 AND key = ?3 AND version = ?4 - 1
        AND user_id = ?5 AND project_key IS ?6 AND updated_at = ?7 AND state = ?8 AND wake_at IS ?9
        AND files_changed_at IS ?10 AND stored_bytes = ?11"""
REPLACE_SESSION = """
    UPDATE sessions
    SET version = ?4, user_id = ?5, project_key = ?6, updated_at = ?7, state = ?8, wake_at = ?9,
        files_changed_at = ?10, stored_bytes = ?11, body = ?12
    WHERE namespace = ?1 AND id = ?2 AND key = ?3 AND version = ?4 - 1"""

SESSION = "SELECT body FROM sessions WHERE namespace = ? AND id = ?"
LATEST_IN_PROJECT = """
    SELECT body FROM sessions
    WHERE namespace = ? AND user_id = ? AND project_key = ? AND files_changed_at IS NOT NULL
        AND state = 'ready'
    ORDER BY files_changed_at DESC, updated_at DESC, id DESC LIMIT 1"""
DUE = """
    SELECT json_array(wake_at, namespace, id, version) AS body FROM sessions
    WHERE wake_at <= ? AND (wake_at, namespace, id) > (?, ?, ?)
    ORDER BY wake_at, namespace, id LIMIT ?"""
DROP_SESSION = "DELETE FROM sessions WHERE namespace = ? AND id = ? AND key = ?"


STORED_BYTES = """
    SELECT (SELECT total(stored_bytes) FROM sessions WHERE namespace = ?1)
        + (SELECT total(bytes) FROM audit_bytes WHERE namespace = ?1)"""
COUNT_AUDIT_BYTES = """
    INSERT INTO audit_bytes (namespace, bytes) VALUES (?1, ?2)
    ON CONFLICT (namespace) DO UPDATE SET bytes = bytes + ?2"""


def within(size: int, table: str, rows: str) -> str:
    """The rowids, as `place`, of a query's rows up to the one that takes them past `size`.

    `rows` is the query from its WHERE on. No more than one body at a time is in memory.
    """
    length = "size" if table in ("entries", "blobs") else "length(body)"
    return f"""
        SELECT place FROM (
            SELECT place, total(size) OVER (ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS ahead
            FROM (SELECT rowid AS place, {length} AS size FROM {table} {rows})
        ) WHERE ahead < {size}"""


def page(table: str, rows: str) -> str:
    """The bodies of a query's rows, ending early if they are large."""
    places = within(PAGE_SIZE, table, rows)
    return f"SELECT (SELECT body FROM {table} WHERE rowid = place) AS body FROM ({places}) LIMIT -1"


def sessions(by_user: bool, by_project: bool) -> str:
    rows = f"""
        WHERE namespace = :namespace AND state = 'ready' AND (updated_at, id) < (:updated_at, :id)
            {"AND user_id = :user" if by_user else ""} {"AND project_key = :project" if by_project else ""}
        ORDER BY updated_at DESC, id DESC LIMIT :limit"""
    return page("sessions", rows)


def drop_some(table: str) -> str:
    """Deleting overwrites each page through the log, so it needs as much free space as it deletes."""
    places = within(DROPPED_AT_ONCE, table, f"WHERE session_key = ? LIMIT {SLICE}")
    return f"DELETE FROM {table} WHERE rowid IN ({places})"


ADD_BLOB = "INSERT OR IGNORE INTO blobs (session_key, id, size, body) VALUES (?1, ?2, length(?3), ?3)"
BLOB = "SELECT body FROM blobs WHERE session_key = ? AND id = ?"

PUT_ENTRY = """
    INSERT INTO entries (session_key, seq, id, size, body) VALUES (?1, ?2, ?3, length(?4), ?4)
    ON CONFLICT (session_key, seq, id) DO UPDATE SET size = excluded.size, body = excluded.body"""
# A page ends at its number of rows, or at the row that takes it past its size. Other bodies are not read.
ENTRIES = f"""
    SELECT (SELECT body FROM entries WHERE rowid = place) AS body FROM (
        SELECT place, total(size) OVER (ORDER BY seq DESC GROUPS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
            AS ahead
        FROM (
            SELECT rowid AS place, seq, size FROM entries WHERE session_key = ?1 AND seq <= ?2
            ORDER BY seq DESC, id DESC LIMIT ?3
        )
    ) WHERE ahead < {PAGE_SIZE} LIMIT ?3"""

ADD_RUN = "INSERT OR IGNORE INTO runs (id, session_key, body) VALUES (?, ?, ?)"
REPLACE_RUN = "UPDATE runs SET body = ?2 WHERE id = ?1"
RUN = "SELECT body FROM runs WHERE id = ?"
NEWEST_RUNS = page("runs", "WHERE session_key = ? ORDER BY id DESC LIMIT ?")
RUNS_BEFORE = page("runs", "WHERE session_key = ? AND id < ? ORDER BY id DESC LIMIT ?")

KEEP_RECEIPT = """
    INSERT INTO receipts (key, expires_at, body) VALUES (:key, :expires_at, :body) ON CONFLICT (key) DO UPDATE
    SET expires_at = :expires_at, body = :body WHERE expires_at <= :now"""
RECEIPT = "SELECT body FROM receipts WHERE key = ?"
DROP_RECEIPT = "DELETE FROM receipts WHERE key = ?"
DROP_SOME_EXPIRED_RECEIPTS = """
    DELETE FROM receipts WHERE key IN (SELECT key FROM receipts WHERE expires_at <= ? LIMIT 20)"""

PUT_TOMBSTONE = """
    INSERT INTO tombstones (key, deleted_at, expires_at, body) VALUES (?1, ?2, ?3, ?4)
    ON CONFLICT (key) DO UPDATE SET deleted_at = ?2, expires_at = ?3, body = ?4 WHERE deleted_at <= ?2"""
TOMBSTONE = "SELECT body FROM tombstones WHERE key = ? AND expires_at > ?"
DROP_SOME_EXPIRED_TOMBSTONES = """
    DELETE FROM tombstones WHERE key IN (SELECT key FROM tombstones WHERE expires_at <= ? LIMIT 20)"""

ADD_AUDIT = "INSERT OR IGNORE INTO audit (id, namespace, timestamp, body) VALUES (?, ?, ?, ?)"
AUDIT_TIME = "SELECT timestamp FROM audit WHERE id = ? AND namespace = ?"
AUDIT = """
    SELECT body FROM audit WHERE namespace = ? AND timestamp >= ? AND (timestamp, id) < (?, ?)
    ORDER BY timestamp DESC, id DESC LIMIT ?"""

PUT_USAGE = f"""
    INSERT INTO usage (namespace, date, user_id, model, tally, {", ".join(COUNTS)})
    VALUES (?, ?, ?, ?, ?, {", ".join("?" for _ in COUNTS)})
    ON CONFLICT (namespace, date, user_id, model, tally) DO UPDATE
    SET {", ".join(f"{count} = max({count}, excluded.{count})" for count in COUNTS)}"""


def usage(by: list[str]) -> str:
    groups = ["namespace", "date", *by]
    fields = [f"'{name}', {name}" for name in groups] + [f"'{name}', sum({name})" for name in COUNTS]
    return f"""
        SELECT json_object({", ".join(fields)}) AS body FROM usage
        WHERE namespace = ? AND date BETWEEN ? AND ?
        GROUP BY {", ".join(groups)} ORDER BY {", ".join(groups)} LIMIT ? OFFSET ?"""


ADD_KEY = "INSERT OR IGNORE INTO api_keys (id, hash, tenant, body) VALUES (?, ?, ?, ?)"
KEY = "SELECT body FROM api_keys WHERE hash = ?"
KEYS = "SELECT body FROM api_keys WHERE :tenant IS NULL OR tenant = :tenant ORDER BY id LIMIT -1"
DROP_KEY = "DELETE FROM api_keys WHERE id = ?"
