"""The store in one SQLite file, which several processes of a host may share."""

import asyncio
import shutil
import sqlite3
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import orjson

from delphi_agent.data import now_ms
from delphi_agent.errors import ConfigError, Conflict, Unavailable
from delphi_agent.store import sqlite_queries as sql
from delphi_agent.store.base import Due, Write
from delphi_agent.store.formats import readable_format, require_current
from delphi_agent.store.records import ApiKey, AuditRow, Entry, Receipt, Run, Session, Tombstone, UsageRow
from delphi_agent.store.rows import COUNTS, Encoded, SessionRow, decode, ended_run_body, int64
from delphi_agent.store.sqlite_erasure import erase_traces, shrink
from delphi_agent.store.sqlite_file import Connection, patiently
from delphi_agent.store.sqlite_reserve import Reserve
from delphi_agent.store.sqlite_writer import Writer

Statement = tuple[str, Sequence[Any]]

LEAST_FREE = 64 << 10  # bytes that opening the file may need


class SqliteStore:
    """The Store in SQLite. Each commit is one transaction, or a part of one that several share."""

    name = "sqlite"
    id: str

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_open = False

    async def stored_format(self) -> int | None:
        with self._explaining():
            return await patiently(asyncio.to_thread, self._read_format)

    def _read_format(self) -> int | None:
        if not self.path.exists():
            return None
        with closing(sqlite3.connect(self.path, timeout=0)) as db:
            found, tables = db.execute(sql.FORMAT_AND_TABLES).fetchone()
        return readable_format(found, str(self.path)) if found or tables else None

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, Unavailable) as error:
            cause = str(error.__cause__ or error)
            with suppress(OSError):
                if shutil.disk_usage(self.path.parent).free < LEAST_FREE:
                    cause = "its disk is full."  # SQLite only says "disk I/O error"
            raise ConfigError(f"Cannot open the store {self.path}: {cause}") from error

    async def open(self, keys_only: bool = False) -> None:
        with self._explaining():
            self.id = await patiently(asyncio.to_thread, self._prepare, keys_only)
            await patiently(asyncio.to_thread, self._connect)
        self._keys_only, self._is_open = keys_only, True

    def _connect(self) -> None:
        # Each kind of call has a connection, so that a slow kind never holds up a quick one.
        self._points, self._pages, self._lists, self._reports = (Connection(self.path) for _ in range(4))
        self._writes = writes = Connection(self.path)
        writes.value("PRAGMA synchronous = FULL")
        writes.value("PRAGMA cache_spill = OFF")  # only COMMIT writes to the disk
        writes.value("PRAGMA secure_delete = ON")  # what is deleted is overwritten with zeros
        writes.value(f"PRAGMA journal_size_limit = {16 << 20}")
        self._writer = Writer(writes, Reserve(self.path.parent))

    def _prepare(self, keys_only: bool) -> str:
        """Makes the tables of a new file, and returns the store's id."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Only a new file is touched: closing a descriptor drops the process's locks on that file.
        with suppress(FileExistsError):
            self.path.touch(mode=0o600, exist_ok=False)
        with closing(sqlite3.connect(self.path, timeout=0, isolation_level=None)) as db:
            if db.execute(sql.FORMAT_AND_TABLES).fetchone() == (0, 0):
                db.execute("PRAGMA auto_vacuum = INCREMENTAL")  # so that the file can shrink
                db.execute("PRAGMA journal_mode = WAL")
                db.execute("BEGIN IMMEDIATE")
                if db.execute(sql.FORMAT_AND_TABLES).fetchone() == (0, 0):  # no other process came first
                    for statement in sql.SCHEMA.split(";"):
                        db.execute(statement)
                db.commit()
            found = readable_format(db.execute(sql.FORMAT_AND_TABLES).fetchone()[0], str(self.path))
            if not keys_only:
                require_current(found, str(self.path))
            db.execute("PRAGMA journal_mode = WAL")  # a restored backup may have another mode
            return str(db.execute(sql.STORE_ID).fetchone()[0])

    async def close(self) -> None:
        if self._is_open:
            self._is_open = False
            await self._writer.close()
            for reader in (self._points, self._pages, self._lists, self._reports):
                await reader.close()
            if not self._keys_only:
                await erase_traces(self._writes)
            await self._writes.close()

    async def ping(self) -> None:
        await self._points.read(sql.STORE_ID)

    async def commit(self, write: Write) -> bool:
        encoded = Encoded(write.session, write) if write.session else None
        if_won: list[Statement] = []
        if encoded:
            key = encoded.row.key
            if_won += [(sql.PUT_ENTRY, (key, entry.seq, entry.id, body)) for entry, body in encoded.entries]
            if_won += [(sql.ADD_BLOB, (key, blob_id, body)) for blob_id, body in write.blobs.items()]
        runs = [(run.id, run.session_key, run.model_dump_json()) for run in write.new_runs]
        if_won += [(sql.ADD_RUN, run) for run in runs]
        if_won += ledger_statements(write.audit_if_stored, write.usage_if_stored)
        always = ledger_statements(write.audit, write.usage)

        def job(connection: Connection) -> bool:
            won = not encoded or compare_and_set(connection, encoded.row)
            for statement in always + if_won if won else always:
                connection.change(*statement)
            for run in write.ended_runs if won else ():
                if stored := connection.value(sql.RUN, (run.id,)):
                    connection.change(sql.REPLACE_RUN, (run.id, ended_run_body(stored, run)))
            return won

        size = encoded.size + sum(len(body) for *_, body in runs) if encoded else 0
        size += sum(len(run.model_dump_json()) for run in write.ended_runs)
        won = await self._writer.run(job, size)
        if won and encoded:
            encoded.note_stored()
        return won

    async def settle(self) -> None:
        """Each commit has put all of its rows in place already."""

    async def _change(self, statement: str, *values: Any) -> int:
        """A small write of its own."""
        return await self._writer.run(lambda connection: connection.change(statement, values))

    async def session(self, tenant: str, session_id: str) -> Session | None:
        body = await self._points.read(sql.SESSION, (tenant, session_id))
        return Session.model_validate_json(body) if body else None

    async def sessions(
        self,
        tenant: str,
        user: str | None,
        project: str | None,
        before: tuple[int, str] | None,
        limit: int,
    ) -> list[Session]:
        updated_at, below = before or (2**63, "")
        values = {"namespace": tenant, "user": user, "project": project, "limit": int64(limit)}
        values |= {"updated_at": int64(updated_at), "id": below}
        query = sql.sessions(user is not None, project is not None)
        return await decode(Session, await self._lists.scan(query, values))

    async def stored_bytes(self, tenant: str) -> int:
        lists = self._lists
        return int(await patiently(lists.in_thread, lists.value, sql.STORED_BYTES, (tenant,)))

    async def count_audit_bytes(self, tenant: str, size: int) -> None:
        await self._change(sql.COUNT_AUDIT_BYTES, tenant, size)

    async def blob(self, session_key: str, blob_id: str) -> str | None:
        body: str | None = await self._points.read(sql.BLOB, (session_key, blob_id))
        return body

    async def latest_in_project(self, tenant: str, user: str, project: str) -> Session | None:
        body = await self._points.read(sql.LATEST_IN_PROJECT, (tenant, user, project))
        return Session.model_validate_json(body) if body else None

    async def due(self, now: int, after: Due | None, limit: int) -> list[Due]:
        above = (after.wake_at, after.tenant, after.session_id) if after else (-(2**63), "", "")
        lines = await self._pages.scan(sql.DUE, (int64(now), *above, int64(limit)))
        return [Due(*orjson.loads(line)) for line in lines]

    async def purge(self, session: Session) -> None:
        def drop_some(connection: Connection) -> bool:
            tables = ("entries", "blobs", "runs")
            if any(connection.change(sql.drop_some(table), (session.key,)) for table in tables):
                return True
            connection.change(sql.SET_NEEDS_VACUUM, (True,))
            connection.change(sql.DROP_SESSION, (session.tenant, session.id, session.key))
            return False

        while await self._writer.run(drop_some, sql.DROPPED_AT_ONCE, frees_space=True):
            pass
        await shrink(self._writer, self._lists)

    async def entries(self, session_key: str, up_to: int, limit: int) -> list[Entry]:
        return await decode(
            Entry, await self._pages.scan(sql.ENTRIES, (session_key, int64(up_to), int64(limit)))
        )

    async def run(self, run_id: str) -> Run | None:
        body = await self._points.read(sql.RUN, (run_id,))
        return Run.model_validate_json(body) if body else None

    async def runs(self, session_key: str, before: str | None, limit: int) -> list[Run]:
        if before is None:
            return await decode(Run, await self._lists.scan(sql.NEWEST_RUNS, (session_key, int64(limit))))
        return await decode(Run, await self._lists.scan(sql.RUNS_BEFORE, (session_key, before, int64(limit))))

    async def keep_receipt(self, receipt: Receipt) -> Receipt:
        values = {"key": receipt.key, "expires_at": receipt.expires_at, "body": receipt.model_dump_json()}

        def job(connection: Connection) -> Any:
            now = now_ms()
            connection.change(sql.DROP_SOME_EXPIRED_RECEIPTS, (now,))
            connection.change(sql.KEEP_RECEIPT, values | {"now": now})
            return connection.value(sql.RECEIPT, (receipt.key,))

        return Receipt.model_validate_json(await self._writer.run(job))

    async def drop_receipt(self, key: str) -> None:
        await self._change(sql.DROP_RECEIPT, key)

    async def put_tombstone(self, tombstone: Tombstone) -> None:
        values = (tombstone.key, tombstone.deleted_at, tombstone.expires_at, tombstone.model_dump_json())

        def job(connection: Connection) -> None:
            connection.change(sql.DROP_SOME_EXPIRED_TOMBSTONES, (now_ms(),))
            connection.change(sql.PUT_TOMBSTONE, values)

        await self._writer.run(job)

    async def tombstone(self, key: str) -> Tombstone | None:
        body = await self._points.read(sql.TOMBSTONE, (key, now_ms()))
        return Tombstone.model_validate_json(body) if body else None

    async def audit(
        self, tenant: str, start: int, end: int, before: str | None, limit: int
    ) -> list[AuditRow]:
        below = (int64(end), "")
        if before is not None:
            timestamp = await self._points.read(sql.AUDIT_TIME, (before, tenant))
            if timestamp is None:
                return []
            below = min(below, (timestamp, before))
        values = (tenant, int64(start), *below, int64(limit))
        return await decode(AuditRow, await self._lists.scan(sql.AUDIT, values))

    async def usage(
        self,
        tenant: str,
        first: str,
        last: str,
        by: Sequence[Literal["user_id", "model"]] = (),
        skip: int = 0,
        limit: int = sys.maxsize,
    ) -> list[UsageRow]:
        # Admission reads one day's total, which must not wait behind a year's report.
        connection = self._pages if first == last and not by else self._reports
        values = (tenant, first, last, int64(limit), int64(skip))
        return await decode(UsageRow, await connection.scan(sql.usage(list(by)), values))

    async def add_key(self, key: ApiKey) -> None:
        if not await self._change(sql.ADD_KEY, key.id, key.hash, key.tenant, key.model_dump_json()):
            raise Conflict("That API key exists already.")

    async def key(self, key_hash: str) -> ApiKey | None:
        body = await self._points.read(sql.KEY, (key_hash,))
        return ApiKey.model_validate_json(body) if body else None

    async def keys(self, tenant: str | None) -> list[ApiKey]:
        return await decode(ApiKey, await self._pages.scan(sql.KEYS, {"tenant": tenant}))

    async def remove_key(self, key_id: str) -> bool:
        return bool(await self._change(sql.DROP_KEY, key_id))


def ledger_statements(audit: Sequence[AuditRow], usage: Sequence[UsageRow]) -> list[Statement]:
    statements: list[Statement] = [
        (sql.ADD_AUDIT, (a.id, a.tenant, a.timestamp, a.model_dump_json())) for a in audit
    ]
    for u in usage:
        counts = (getattr(u, count) for count in COUNTS)
        statements.append((sql.PUT_USAGE, (u.tenant, u.date, u.user_id, u.model, u.tally, *counts)))
    return statements


def compare_and_set(connection: Connection, row: SessionRow) -> bool:
    if row.version == 1:
        return bool(connection.change(sql.ADD_SESSION, row))
    return bool(
        connection.change(sql.REPLACE_SESSION_BODY, row) or connection.change(sql.REPLACE_SESSION, row)
    )
