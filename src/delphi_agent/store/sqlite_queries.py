"""The SQLite store's tables and queries."""

from delphi_agent.store.rows import COUNTS, FORMAT, PAGE_SIZE, SLICE

SCHEMA = f"""
CREATE TABLE meta (store_id TEXT NOT NULL);
INSERT INTO meta VALUES (lower(hex(randomblob(16))));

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

PRAGMA user_version = {FORMAT}
"""

FORMAT_AND_TABLES = "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
STORE_ID = "SELECT store_id FROM meta"

# These three take a SessionRow.
ADD_SESSION = "INSERT OR IGNORE INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
# Setting a column rewrites its indexes even with the same value, so this one is tried first.
REPLACE_SESSION_BODY = """
    UPDATE sessions SET version = ?4, body = ?10
    WHERE namespace = ?1 AND id = ?2 AND key = ?3 AND version = ?4 - 1
        AND user_id = ?5 AND project_key IS ?6 AND updated_at = ?7 AND deleted = ?8 AND due IS ?9"""
REPLACE_SESSION = """
    UPDATE sessions
    SET version = ?4, user_id = ?5, project_key = ?6, updated_at = ?7, deleted = ?8, due = ?9, body = ?10
    WHERE namespace = ?1 AND id = ?2 AND key = ?3 AND version = ?4 - 1"""

SESSION = "SELECT body FROM sessions WHERE namespace = ? AND id = ?"
DUE = "SELECT json_array(namespace, id, version) AS body FROM sessions WHERE due <= ?"
DROP_SESSION = "DELETE FROM sessions WHERE namespace = ? AND id = ? AND key = ?"


def sessions(by_user: bool, by_project: bool) -> str:
    return f"""
        SELECT body FROM sessions
        WHERE namespace = :namespace AND NOT deleted AND (updated_at, id) < (:updated_at, :id)
            {"AND user_id = :user" if by_user else ""} {"AND project_key = :project" if by_project else ""}
        ORDER BY updated_at DESC, id DESC LIMIT :limit"""


PUT_ENTRY = "INSERT OR REPLACE INTO entries VALUES (?1, ?2, ?3, length(?4), ?4)"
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
DROP_SOME_ENTRIES = f"""
    DELETE FROM entries WHERE rowid IN (SELECT rowid FROM entries WHERE session_key = ? LIMIT {SLICE})"""

ADD_RUN = "INSERT OR IGNORE INTO runs VALUES (?, ?, ?)"
REPLACE_RUN = "UPDATE runs SET body = ?2 WHERE id = ?1"
RUN = "SELECT body FROM runs WHERE id = ?"
NEWEST_RUNS = "SELECT body FROM runs WHERE session_key = ? ORDER BY id DESC LIMIT ?"
RUNS_BEFORE = "SELECT body FROM runs WHERE session_key = ? AND id < ? ORDER BY id DESC LIMIT ?"
DROP_SOME_RUNS = f"""
    DELETE FROM runs WHERE rowid IN (SELECT rowid FROM runs WHERE session_key = ? LIMIT {SLICE})"""

KEEP_RECEIPT = """
    INSERT INTO receipts VALUES (:key, :expires_at, :body) ON CONFLICT (key) DO UPDATE
    SET expires_at = :expires_at, body = :body WHERE expires_at <= :now"""
RECEIPT = "SELECT body FROM receipts WHERE key = ?"
DROP_RECEIPT = "DELETE FROM receipts WHERE key = ?"
DROP_SOME_EXPIRED_RECEIPTS = """
    DELETE FROM receipts WHERE key IN (SELECT key FROM receipts WHERE expires_at <= ? LIMIT 20)"""

ADD_AUDIT = "INSERT OR IGNORE INTO audit VALUES (?, ?, ?, ?)"
AUDIT_TIME = "SELECT timestamp FROM audit WHERE id = ? AND namespace = ?"
AUDIT = """
    SELECT body FROM audit WHERE namespace = ? AND timestamp >= ? AND (timestamp, id) < (?, ?)
    ORDER BY timestamp DESC, id DESC LIMIT ?"""

ADD_USAGE = f"""
    INSERT INTO usage VALUES (?, ?, ?, ?, {", ".join("?" for _ in COUNTS)})
    ON CONFLICT (namespace, date, user_id, model) DO UPDATE
    SET {", ".join(f"{count} = {count} + excluded.{count}" for count in COUNTS)}"""


def usage(by: list[str]) -> str:
    groups = ["namespace", "date", *by]
    fields = [f"'{name}', {name}" for name in groups] + [f"'{name}', sum({name})" for name in COUNTS]
    return f"""
        SELECT json_object({", ".join(fields)}) AS body FROM usage
        WHERE namespace = ? AND date BETWEEN ? AND ?
        GROUP BY {", ".join(groups)} ORDER BY {", ".join(groups)} LIMIT ? OFFSET ?"""


ADD_KEY = "INSERT OR IGNORE INTO api_keys VALUES (?, ?, ?, ?)"
KEY = "SELECT body FROM api_keys WHERE hash = ?"
KEYS = "SELECT body FROM api_keys WHERE :tenant IS NULL OR tenant = :tenant ORDER BY id LIMIT -1"
DROP_KEY = "DELETE FROM api_keys WHERE id = ?"
