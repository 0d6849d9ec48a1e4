"""Migrates a MongoDB store in place. After a crash, the next node to start carries on.

Before a migration changes anything, the store gets the new format's number and the mark `unfinished`. The
number keeps older versions out, and the mark keeps this one from using the store too early.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from pymongo.asynchronous.database import AsyncDatabase

from delphi_agent.errors import Unavailable
from delphi_agent.store.formats import FORMAT
from delphi_agent.store.migrations import migrations_after
from delphi_agent.store.migrations.tools import Document, MongoDatabase
from delphi_agent.store.mongodb import MongoStore
from delphi_agent.store.mongodb_calls import reaching, translating
from delphi_agent.tasks import cancel_all

log = logging.getLogger(__name__)

LEASE_MS = 5000  # how long the others wait for a node that died while it migrated
RETRY_SECONDS = 0.2


async def migrate(store: MongoStore, require_no_live_node: Callable[[], Awaitable[None]]) -> None:
    """Returns once the store has the current format, whether this node or another brought it there."""
    holder, waiting = secrets.token_hex(8), False
    while (await store.stored_format() or FORMAT) < FORMAT:
        if await _take_lease(store.db, holder):
            async with _renewing(store.db, holder):
                # The last holder may have finished just now, and then it is a live node itself.
                if (found := await store.stored_format() or FORMAT) < FORMAT:
                    await require_no_live_node()
                    await _run(store.db, found)
            return
        if not waiting:
            waiting = True
            log.warning(
                "Waiting for another node, which is migrating the MongoDB database %s.", store.db.name
            )
        await asyncio.sleep(RETRY_SECONDS)


async def _run(db: AsyncDatabase[Document], found: int) -> None:
    started = time.monotonic()
    log.warning("Migrating the MongoDB database %s from store format %d to %d.", db.name, found, FORMAT)
    with translating():
        for migration in migrations_after(found):
            begun = {"format": migration.to, "unfinished": True}
            await db.meta.update_one({"_id": "store", "format": migration.to - 1}, {"$set": begun})
            await migration.mongodb(MongoDatabase(db))
            await db.meta.update_one({"_id": "store", **begun}, {"$unset": {"unfinished": ""}})
    seconds = time.monotonic() - started
    log.warning("Migrated the MongoDB database %s to store format %d in %.1f s.", db.name, FORMAT, seconds)


async def _take_lease(db: AsyncDatabase[Document], holder: str) -> bool:
    """Takes or renews the right to migrate, by the server's clock.

    The lease only saves work. A node that loses it unawares repeats steps that are safe to repeat.
    """
    free = {"$or": [{"$eq": ["$holder", holder]}, {"$not": [{"$gt": ["$until", "$$NOW"]}]}]}
    taken = {"holder": holder, "until": {"$add": ["$$NOW", LEASE_MS]}}
    update = [{"$set": {name: {"$cond": [free, new, f"${name}"]} for name, new in taken.items()}}]
    with reaching():
        lease = await db.meta.find_one_and_update(
            {"_id": "migration"}, update, upsert=True, return_document=True
        )
    return bool(lease and lease["holder"] == holder)


@asynccontextmanager
async def _renewing(db: AsyncDatabase[Document], holder: str) -> AsyncIterator[None]:
    async def renew() -> None:
        while True:
            await asyncio.sleep(LEASE_MS / 5000)
            with suppress(Unavailable):
                await _take_lease(db, holder)

    renewal = asyncio.create_task(renew(), name="migration lease")
    try:
        yield
    finally:
        await cancel_all([renewal])
        with suppress(Unavailable), reaching():  # then it expires
            await db.meta.delete_one({"_id": "migration", "holder": holder})
