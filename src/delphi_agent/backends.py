"""Chooses the store and the coordinator that the settings name, and opens the store for a node."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from delphi_agent.coordination.base import Coordinator
from delphi_agent.coordination.memory import MemoryCoordinator
from delphi_agent.errors import ConfigError
from delphi_agent.settings.schema import Settings
from delphi_agent.store.base import Store
from delphi_agent.store.data_directory import lock_for_start, lock_for_use
from delphi_agent.store.formats import FORMAT

SQLITE_FILE = "delphi.db"
DEAD_NODE_TIMEOUT = 7.0  # seconds; Redis lists a node as live for 6 s after it has died
STOP_ALL_NODES = f"Stop every node, then start this version again: it migrates the store to format {FORMAT}."


def make_store(settings: Settings) -> Store:
    if settings.mongodb_uri:
        from delphi_agent.store.mongodb import MongoStore

        return MongoStore(settings.mongodb_uri)
    from delphi_agent.store.sqlite import SqliteStore

    return SqliteStore(settings.data_dir / SQLITE_FILE)


def make_coordinator(settings: Settings, node_id: str) -> Coordinator:
    if settings.redis_url:
        from delphi_agent.coordination.redis import RedisCoordinator

        return RedisCoordinator(settings.redis_url, settings.redis_prefix, node_id)
    return MemoryCoordinator(node_id)


def open_store(settings: Settings) -> AbstractAsyncContextManager[Store]:
    """The store, migrated if need be, and open for as long as a node runs."""
    return _open_mongodb(settings, settings.mongodb_uri) if settings.mongodb_uri else _open_sqlite(settings)


@asynccontextmanager
async def _open_mongodb(settings: Settings, uri: str) -> AsyncIterator[Store]:
    from delphi_agent.store.migrations.mongodb import migrate
    from delphi_agent.store.mongodb import MongoStore

    store = MongoStore(uri)
    try:
        await migrate(store, lambda: _require_no_live_node(settings))
        await store.open()
        yield store
    finally:
        await store.close()


@asynccontextmanager
async def _open_sqlite(settings: Settings) -> AsyncIterator[Store]:
    store, directory = make_store(settings), settings.data_dir
    async with AsyncExitStack() as stack:
        async with lock_for_start(directory):
            if (found := await store.stored_format() or FORMAT) < FORMAT:
                await _migrate_sqlite(settings, found)
            # Processes may share a data directory only if all of them have Redis to coordinate through.
            refusal = (
                f"Another process is using {directory}. Give this one its own PI_DATA_DIR, "
                "or give both the same Redis with REDIS_URL."
            )
            stack.enter_context(lock_for_use(directory, shared=bool(settings.redis_url), refusal=refusal))
        stack.push_async_callback(store.close)
        await store.open()
        yield store


async def _migrate_sqlite(settings: Settings, found: int) -> None:
    from delphi_agent.store.migrations.sqlite import migrate

    refusal = f"A node of an older version is using {settings.data_dir}. {STOP_ALL_NODES}"
    with lock_for_use(settings.data_dir, shared=False, refusal=refusal):
        await _require_no_live_node(settings)
        await migrate(settings.data_dir / SQLITE_FILE, found)


async def _require_no_live_node(settings: Settings) -> None:
    """A node joins Redis only once it has opened the store, so any that is there reads the older format."""
    if not settings.redis_url:
        return
    from delphi_agent.coordination.redis_address import parse_url
    from delphi_agent.coordination.redis_connection import Connection

    redis, deadline = Connection(parse_url(settings.redis_url)), time.monotonic() + DEAD_NODE_TIMEOUT
    try:
        while True:
            # Each node's score is the time at which it counts as dead, in microseconds by Redis's clock.
            seconds, microseconds = map(int, await redis.call("TIME"))
            now = seconds * 1_000_000 + microseconds
            if not await redis.call("ZCOUNT", f"{settings.redis_prefix}:nodes", now, "+inf"):
                return
            if time.monotonic() > deadline:
                raise ConfigError(
                    "A node of an older version is still running, under the Redis prefix "
                    f"{settings.redis_prefix!r}. {STOP_ALL_NODES}"
                )
            await asyncio.sleep(0.2)
    finally:
        await redis.close()
