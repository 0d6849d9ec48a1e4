"""The store in MongoDB, standalone or a replica set. It uses no transactions.

A write that timed out may still be carried out, even after the writes that followed it. So every write here
is safe to repeat and to land late: it inserts if absent, compares a version, or keeps the larger value.
Updates name their fields, so that a field that a newer version added keeps its value.
"""

import secrets
import sys
from collections.abc import Sequence
from typing import Literal

import pymongo
from pymongo import AsyncMongoClient, IndexModel, ReadPreference, UpdateOne, WriteConcern
from pymongo.errors import ConfigurationError, DuplicateKeyError, PyMongoError
from pymongo.read_concern import ReadConcern

from delphi_agent.capacity.pacing import paced
from delphi_agent.data import now_ms
from delphi_agent.errors import ConfigError, Conflict
from delphi_agent.store.base import Due, Write
from delphi_agent.store.formats import FORMAT, readable_format, require_current
from delphi_agent.store.mongodb_calls import (
    Document,
    below,
    date,
    explaining_denial,
    fitting,
    reaching,
    set_unless,
    upsert,
    write_side_by_side,
)
from delphi_agent.store.mongodb_ledger import HAS_REPORTS, ledger_updates, move_reports, reports_of
from delphi_agent.store.records import ApiKey, AuditRow, Entry, Receipt, Run, Session, Tombstone, UsageRow
from delphi_agent.store.rows import (
    COUNTS,
    PAGE_SIZE,
    SLICE,
    STORE_TIMEOUT,
    Encoded,
    R,
    SessionRow,
    decode,
    ended_run_body,
    int64,
)

DEFAULT_DATABASE = "delphi"
LONG = 120.0  # seconds for a report, or to build indexes
INDEXES = {
    "sessions": [
        IndexModel(["namespace", "id"], unique=True),
        IndexModel(
            ["wake_at", "namespace", "id", "version"], partialFilterExpression={"wake_at": {"$exists": True}}
        ),
        IndexModel(["namespace", "updated_at", "id"]),
        IndexModel(["namespace", "user_id", "updated_at", "id"]),
        IndexModel(
            ["namespace", "project_key", "updated_at", "id"],
            partialFilterExpression={"project_key": {"$exists": True}},
        ),
        IndexModel(
            ["namespace", "user_id", "project_key", "files_changed_at", "updated_at", "id"],
            partialFilterExpression={"project_key": {"$exists": True}, "files_changed_at": {"$exists": True}},
        ),
        IndexModel(["namespace", "stored_bytes"]),
        IndexModel(["reports.version"], partialFilterExpression=HAS_REPORTS),
    ],
    "entries": [IndexModel(["session_key", "seq", "id"], unique=True)],
    "blobs": [IndexModel(["session_key", "id"], unique=True)],
    "runs": [IndexModel(["session_key", "_id"])],
    "receipts": [IndexModel(["expires_at"], expireAfterSeconds=0)],
    "tombstones": [IndexModel(["expires_at"], expireAfterSeconds=0)],
    "audit_logs": [IndexModel(["namespace", "timestamp", "_id"])],
    "usage_metrics": [IndexModel(["namespace", "date", "user_id", "model", "tally"], unique=True)],
    "api_keys": [IndexModel(["hash"], unique=True)],
}


class MongoStore:
    """The Store in MongoDB. A commit counts from the moment that its session is written."""

    name = "mongodb"
    id: str

    def __init__(self, uri: str) -> None:
        try:
            self._client: AsyncMongoClient[Document] = AsyncMongoClient(uri, connect=False)
            # These win over the URI's options: a commit counts only when no failover can lose it.
            self.db = self._client.get_default_database(
                DEFAULT_DATABASE,
                read_preference=ReadPreference.PRIMARY,
                read_concern=ReadConcern("local"),
                write_concern=WriteConcern("majority", j=True),
            )
        except (PyMongoError, ValueError, OSError):
            raise ConfigError(
                "MONGODB_URI is not valid. Its form is mongodb://user:password@host:port/database?options, "
                "with the user and password percent-encoded, and any files that it names must exist."
            ) from None
        self._description = f"The MongoDB database {self.db.name}"

    async def stored_format(self) -> int | None:
        with explaining_denial(), reaching():
            try:
                used = await self.db.sessions.find_one({}, {"_id": 1})
                meta = await self.db.meta.find_one({"_id": "store"}) or {}
            except ConfigurationError:
                raise ConfigError("MONGODB_URI names a host or an option that cannot be used.") from None
        return self._format_of(meta) if meta or used else None

    def _format_of(self, meta: Document) -> int:
        found = readable_format(meta.get("format"), self._description)
        return found - 1 if meta.get("unfinished") else found  # see migrations/mongodb.py

    async def open(self, keys_only: bool = False) -> None:
        await self.stored_format()  # refuses a database with other data, before anything is written to it
        with explaining_denial(), reaching(LONG):
            stamp = {"$setOnInsert": {"format": FORMAT, "store_id": secrets.token_hex(16)}}
            meta = await self.db.meta.find_one_and_update(
                {"_id": "store"}, stamp, upsert=True, return_document=True
            )
            assert meta  # an upsert returns its document
            self.id, found = meta["store_id"], self._format_of(meta)
            if keys_only and found < FORMAT:
                return
            require_current(found, self._description)
            for collection, indexes in INDEXES.items():
                await self.db[collection].create_indexes(indexes)

    async def close(self) -> None:
        with pymongo.timeout(STORE_TIMEOUT):
            await self._client.close()

    async def ping(self) -> None:
        with reaching():
            await self.db.command("ping")

    async def commit(self, write: Write) -> bool:
        """Writes what the session refers to, and then the session with the report of its change."""
        encoded = Encoded(write.session, write) if write.session else None
        if encoded:
            fitting(encoded.row.body)
        await write_side_by_side(self.db, await self._parts(write, encoded))
        if encoded:
            row = encoded.row
            if not await self._compare_and_set(row, reports_of(write, row.version)):
                # Under a key that no session has, nothing would ever remove what was just written.
                if (write.entries or write.blobs or write.new_runs) and not await self._has_session(row.key):
                    await self._drop_children(row.key)
                return False
            encoded.note_stored()
        return True

    async def settle(self) -> None:
        await move_reports(self.db, {})

    async def _parts(self, write: Write, encoded: Encoded | None) -> dict[str, list[UpdateOne]]:
        entries, blobs = [], []
        if encoded:
            key = encoded.row.key
            entries = [
                upsert({"session_key": key, "seq": e.seq, "id": e.id}, "$set", {"body": fitting(body)})
                for e, body in encoded.entries
            ]
            blobs = [
                upsert({"session_key": key, "id": blob_id}, "$setOnInsert", {"body": fitting(body)})
                for blob_id, body in write.blobs.items()
            ]
        runs = [
            upsert(
                {"_id": r.id},
                "$setOnInsert",
                {"session_key": r.session_key, "body": fitting(r.model_dump_json())},
            )
            for r in write.new_runs
        ]
        if write.ended_runs:
            runs += await self._endings(write.ended_runs, write.new_runs)
        return {"entries": entries, "blobs": blobs, "runs": runs, **ledger_updates(write.audit, write.usage)}

    async def _endings(self, ended: Sequence[Run], new: Sequence[Run]) -> list[UpdateOne]:
        """A run ends only once, since this is written even by a node whose compare-and-set then fails."""
        bodies = {run.id: run.model_dump_json() for run in new}
        with reaching():
            async for found in self.db.runs.find({"_id": {"$in": [run.id for run in ended]}}, {"body": 1}):
                bodies[found["_id"]] = found["body"]
        return [
            UpdateOne(
                {"_id": run.id, "ended": None},
                {"$set": {"ended": True, "body": fitting(ended_run_body(bodies[run.id], run))}},
            )
            for run in ended
            if run.id in bodies
        ]

    async def _compare_and_set(self, row: SessionRow, reports: list[Document]) -> bool:
        fields = {name: value for name, value in row._asdict().items() if value is not None and name != "key"}
        with reaching():
            if row.version > 1:
                read = {"_id": row.key, "version": row.version - 1}
                # A field without a value is left out, which keeps the session out of the partial indexes.
                absent = {name: "" for name, value in row._asdict().items() if value is None}
                update: Document = {"$set": fields, "$unset": absent} if absent else {"$set": fields}
                if reports:
                    update["$push"] = {"reports": {"$each": reports}}
                return (await self.db.sessions.update_one(read, update)).matched_count == 1
            try:
                await self.db.sessions.insert_one({"_id": row.key, **fields, "reports": reports})
            except DuplicateKeyError:
                return False
            return True

    async def _has_session(self, key: str) -> bool:
        with reaching():
            return await self.db.sessions.find_one({"_id": key}, {"_id": 1}) is not None

    async def _one(self, kind: type[R], collection: str, where: Document) -> R | None:
        with reaching():
            found = await self.db[collection].find_one(where, {"body": 1})
        return kind.model_validate_json(found["body"]) if found else None

    async def _page(
        self,
        kind: type[R],
        collection: str,
        where: Document,
        order: list[str],
        limit: int,
        size: int = sys.maxsize,
    ) -> list[R]:
        """The records that come first when sorted by `order`, descending, until they pass `size`."""
        if limit <= 0:  # to MongoDB, 0 means no limit
            return []
        sort = [(field, pymongo.DESCENDING) for field in order]
        bodies = []
        with reaching():
            async with self.db[collection].find(where, {"body": 1}, sort=sort, limit=int64(limit)) as found:
                async for document in found:
                    bodies.append(document["body"])
                    if (size := size - len(bodies[-1])) <= 0:
                        break
        return await decode(kind, bodies)

    async def session(self, tenant: str, session_id: str) -> Session | None:
        return await self._one(Session, "sessions", {"namespace": tenant, "id": session_id})

    async def sessions(
        self,
        tenant: str,
        user: str | None,
        project: str | None,
        before: tuple[int, str] | None,
        limit: int,
    ) -> list[Session]:
        wanted = {"namespace": tenant, "user_id": user, "project_key": project, "state": "ready"}
        where: Document = {name: value for name, value in wanted.items() if value is not None}
        if before:
            where |= below("updated_at", before[0], "id", before[1])
        return await self._page(Session, "sessions", where, ["updated_at", "id"], limit, PAGE_SIZE)

    async def stored_bytes(self, tenant: str) -> int:
        pipeline: list[Document] = [
            {"$match": {"namespace": tenant}},
            {"$group": {"_id": None, "bytes": {"$sum": "$stored_bytes"}}},
        ]
        with reaching():
            sums = await (await self.db.sessions.aggregate(pipeline)).to_list()
            audit = await self.db.audit_bytes.find_one({"_id": tenant})
        return sum(int(found["bytes"]) for found in (*sums, audit) if found)

    async def count_audit_bytes(self, tenant: str, size: int) -> None:
        with reaching():
            await self.db.audit_bytes.update_one({"_id": tenant}, {"$inc": {"bytes": size}}, upsert=True)

    async def blob(self, session_key: str, blob_id: str) -> str | None:
        with reaching():
            found = await self.db.blobs.find_one({"session_key": session_key, "id": blob_id}, {"body": 1})
        return str(found["body"]) if found else None

    async def latest_in_project(self, tenant: str, user: str, project: str) -> Session | None:
        where: Document = {"namespace": tenant, "user_id": user, "project_key": project, "state": "ready"}
        where["files_changed_at"] = {"$exists": True}
        found = await self._page(Session, "sessions", where, ["files_changed_at", "updated_at", "id"], 1)
        return found[0] if found else None

    async def due(self, now: int, after: Due | None, limit: int) -> list[Due]:
        if limit <= 0:
            return []
        where: Document = {"wake_at": {"$lte": int64(now)}}
        if after:
            # Three ranges of the index, so that a page does not walk over the sessions before it.
            ranges = [
                {"wake_at": after.wake_at, "namespace": after.tenant, "id": {"$gt": after.session_id}},
                {"wake_at": after.wake_at, "namespace": {"$gt": after.tenant}},
            ]
            later = {"wake_at": {"$gt": after.wake_at, "$lte": int64(now)}}
            where = {"$or": [*ranges, later]} if after.wake_at <= now else later
        fields = ("wake_at", "namespace", "id", "version")
        only_indexed = {"_id": False} | dict.fromkeys(fields, True)
        sort = [(field, pymongo.ASCENDING) for field in fields[:3]]
        with reaching():
            found = await self.db.sessions.find(where, only_indexed, sort=sort, limit=int64(limit)).to_list()
        # The driver gives a subclass of int, which Redis's client refuses.
        return [Due(int(each["wake_at"]), each["namespace"], each["id"], each["version"]) for each in found]

    async def purge(self, session: Session) -> None:
        await self._drop_children(session.key)
        await move_reports(self.db, {"_id": session.key})
        with reaching():
            await self.db.sessions.delete_one({"_id": session.key})

    async def _drop_children(self, session_key: str) -> None:
        for collection in (self.db.entries, self.db.blobs, self.db.runs):
            while True:
                with reaching():
                    some = await collection.find({"session_key": session_key}, ["_id"], limit=SLICE).to_list()
                    if some:
                        await collection.delete_many({"_id": {"$in": [each["_id"] for each in some]}})
                if len(some) < SLICE:
                    break

    async def entries(self, session_key: str, up_to: int, limit: int) -> list[Entry]:
        where = {"session_key": session_key, "seq": {"$lte": int64(up_to)}}
        sort = [("seq", pymongo.DESCENDING), ("id", pymongo.DESCENDING)]
        bodies: list[str] = []
        size, seq = 0, None
        with reaching():
            async with self.db.entries.find(where, sort=sort, limit=int64(limit)) as found:
                async for document in found:
                    if size >= PAGE_SIZE and document["seq"] != seq:
                        break
                    bodies.append(document["body"])
                    size, seq = size + len(document["body"]), document["seq"]
        return await decode(Entry, bodies[:limit])

    async def run(self, run_id: str) -> Run | None:
        return await self._one(Run, "runs", {"_id": run_id})

    async def runs(self, session_key: str, before: str | None, limit: int) -> list[Run]:
        where: Document = {"session_key": session_key}
        if before is not None:
            where["_id"] = {"$lt": before}
        return await self._page(Run, "runs", where, ["_id"], limit, PAGE_SIZE)

    async def keep_receipt(self, receipt: Receipt) -> Receipt:
        document = {"expires_at": date(receipt.expires_at), "body": receipt.model_dump_json()}
        # MongoDB deletes expired receipts only once a minute, so one may still be there.
        stands = {"$gt": ["$expires_at", date(now_ms())]}
        with reaching():
            kept = await self.db.receipts.find_one_and_update(
                {"_id": receipt.key}, set_unless(stands, document), upsert=True, return_document=True
            )
        assert kept  # an upsert returns its document
        return Receipt.model_validate_json(kept["body"])

    async def drop_receipt(self, key: str) -> None:
        with reaching():
            # The delete names the receipt that is there now. If it lands late, it spares a newer one.
            if found := await self.db.receipts.find_one({"_id": key}, {"body": 1}):
                await self.db.receipts.delete_one(found)

    async def put_tombstone(self, tombstone: Tombstone) -> None:
        document = {
            "deleted_at": tombstone.deleted_at,
            "expires_at": date(tombstone.expires_at),
            "body": tombstone.model_dump_json(),
        }
        update = set_unless({"$gt": ["$deleted_at", tombstone.deleted_at]}, document)
        with reaching():
            await self.db.tombstones.update_one({"_id": tombstone.key}, update, upsert=True)

    async def tombstone(self, key: str) -> Tombstone | None:
        return await self._one(Tombstone, "tombstones", {"_id": key, "expires_at": {"$gt": date(now_ms())}})

    async def audit(
        self, tenant: str, start: int, end: int, before: str | None, limit: int
    ) -> list[AuditRow]:
        where: Document = {"namespace": tenant, "timestamp": {"$gte": int64(start), "$lt": int64(end)}}
        if before is not None:
            last = await self._one(AuditRow, "audit_logs", {"_id": before, "namespace": tenant})
            if not last:
                return []
            where = {"$and": [where, below("timestamp", last.timestamp, "_id", before)]}
        return await self._page(AuditRow, "audit_logs", where, ["timestamp", "_id"], limit)

    async def usage(
        self,
        tenant: str,
        first: str,
        last: str,
        by: Sequence[Literal["user_id", "model"]] = (),
        skip: int = 0,
        limit: int = sys.maxsize,
    ) -> list[UsageRow]:
        groups = {name: f"${name}" for name in ("date", *by)}
        pipeline: list[Document] = [
            {"$match": {"namespace": tenant, "date": {"$gte": first, "$lte": last}}},
            {"$group": {"_id": groups, **{count: {"$sum": f"${count}"} for count in COUNTS}}},
            {"$sort": {"_id": 1}},
            {"$skip": int64(skip)},
            {"$limit": int64(limit)},
        ]
        await self.ping()  # an outage shows quickly, though a report may take long
        with reaching(LONG):
            sums = await (await self.db.usage_metrics.aggregate(pipeline, allowDiskUse=True)).to_list()
        return [UsageRow(tenant=tenant, **each.pop("_id"), **each) async for each in paced(sums)]

    async def add_key(self, key: ApiKey) -> None:
        document = {"_id": key.id, "hash": key.hash, "tenant": key.tenant, "body": key.model_dump_json()}
        with reaching():
            try:
                await self.db.api_keys.insert_one(document)
            except DuplicateKeyError:
                raise Conflict("That API key exists already.") from None

    async def key(self, key_hash: str) -> ApiKey | None:
        return await self._one(ApiKey, "api_keys", {"hash": key_hash})

    async def keys(self, tenant: str | None) -> list[ApiKey]:
        where = {} if tenant is None else {"tenant": tenant}
        return (await self._page(ApiKey, "api_keys", where, ["_id"], 2**31 - 1))[::-1]

    async def remove_key(self, key_id: str) -> bool:
        with reaching():
            return (await self.db.api_keys.delete_one({"_id": key_id})).deleted_count == 1
