"""What a migration works with: plain JSON documents, and each database's way to go through all of them."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, closing
from typing import TYPE_CHECKING, Any

from delphi_agent.store.rows import PAGE_SIZE, SLICE
from delphi_agent.store.sqlite_file import Connection, patiently

if TYPE_CHECKING:  # the driver is slow to import, and a node on SQLite never needs it
    from pymongo.asynchronous.database import AsyncDatabase

Document = dict[str, Any]

# MongoDB's error codes.
NO_SUCH_INDEX = 27
NOT_ALLOWED = (13, 8000)  # the second is what Atlas answers


def parse(body: str) -> Document:
    # orjson would turn a huge integer, say in a tool call's arguments, into a float.
    document: Document = json.loads(body)
    return document


def encode(document: Document) -> str:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))


class SqliteDatabase:
    """A SQLite store that is being migrated."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def run(self, statement: str, *values: Any) -> Any:
        """Runs a statement that may take long, and returns its first value."""
        return await patiently(self._connection.in_thread, self._connection.value, statement, values)

    async def script(self, statements: str) -> None:
        for statement in statements.split(";"):
            await self.run(statement)

    def change_row(self, statement: str, values: Sequence[Any] | Document) -> None:
        """Runs a quick statement, without the trip to a thread."""
        self._connection.change(statement, values)

    async def rows(self, query: str, *values: Any) -> AsyncGenerator[tuple[Any, ...]]:
        """A query's rows, of which one at a time is in memory."""
        with closing(self._connection.db.execute(query, values)) as cursor:
            for count, row in enumerate(cursor, 1):
                yield row
                if count % SLICE == 0:
                    await asyncio.sleep(0)

    async def entries(self, session_key: str, up_to: int) -> AsyncGenerator[Document]:
        """A session's entries, by seq descending from `up_to`."""
        query = "SELECT body FROM entries WHERE session_key = ? AND seq <= ? ORDER BY seq DESC"
        async with aclosing(self.rows(query, session_key, up_to)) as rows:
            async for (body,) in rows:
                yield parse(body)


class MongoDatabase:
    """A MongoDB store that is being migrated. Its calls have no time limit, since a store may be large."""

    def __init__(self, db: "AsyncDatabase[Document]") -> None:
        self.db = db

    async def rewrite(
        self, collection: str, convert: Callable[[Document], Awaitable[Document | None]], unchanged: str
    ) -> None:
        """Applies to each document the update that `convert` returns. None means that it is done already.

        An update counts only while the field `unchanged` is as it was read. So an update that lands late,
        after another node has finished the migration and gone to work, overwrites nothing.
        """
        from pymongo import UpdateOne

        updates: list[UpdateOne] = []
        size = 0
        async for document in self._documents(collection):
            if update := await convert(document):
                read = {"_id": document["_id"], unchanged: document.get(unchanged)}
                updates.append(UpdateOne(read, update))
                size += len(document["body"])
            if len(updates) == SLICE or size > PAGE_SIZE:
                await self.db[collection].bulk_write(updates)
                updates, size = [], 0
        if updates:
            await self.db[collection].bulk_write(updates)

    async def _documents(self, collection: str) -> AsyncIterator[Document]:
        """Asks anew for each page, since the server closes a cursor that is left waiting for long."""
        where: Document = {}
        while True:
            # MongoDB ends a batch at 16 MB, which bounds the page.
            reply = await self.db.command(
                "find", collection, filter=where, sort={"_id": 1}, limit=SLICE, singleBatch=True
            )
            page = reply["cursor"]["firstBatch"]
            if not page:
                return
            for document in page:
                yield document
            where = {"_id": {"$gt": page[-1]["_id"]}}

    async def entries(self, session_key: str, up_to: int) -> AsyncGenerator[Document]:
        """A session's entries, by seq descending from `up_to`."""
        where = {"session_key": session_key, "seq": {"$lte": up_to}}
        async with self.db.entries.find(where, {"body": 1}, sort=[("seq", -1)], batch_size=32) as cursor:
            async for document in cursor:
                yield parse(document["body"])

    async def drop_index(self, collection: str, name: str) -> None:
        """Does nothing if it is gone already."""
        await self.db.command("dropIndexes", collection, index=name, allowable_errors=[NO_SUCH_INDEX])

    async def refuse_writes_without(self, collection: str, field: str) -> None:
        """Keeps out an old node that nobody noticed, say because it was paused during the upgrade.

        This is a second line of defence, so a user without the right to `collMod` goes on without it.
        """
        validator = {field: {"$exists": True}}
        await self.db.command("collMod", collection, validator=validator, allowable_errors=NOT_ALLOWED)
