"""Chooses the store and the coordinator that the settings name, and opens the store for a node."""

import fcntl
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from delphi_agent.coordination.base import Coordinator
from delphi_agent.coordination.memory import MemoryCoordinator
from delphi_agent.errors import ConfigError
from delphi_agent.settings.schema import Settings
from delphi_agent.store.base import Store


def make_store(settings: Settings) -> Store:
    if settings.mongodb_uri:
        from delphi_agent.store.mongodb import MongoStore

        return MongoStore(settings.mongodb_uri)
    from delphi_agent.store.sqlite import SqliteStore

    return SqliteStore(settings.data_dir / "delphi.db")


def make_coordinator(settings: Settings, node_id: str) -> Coordinator:
    if settings.redis_url:
        from delphi_agent.coordination.redis import RedisCoordinator

        return RedisCoordinator(settings.redis_url, settings.redis_prefix, node_id)
    return MemoryCoordinator(node_id)


@asynccontextmanager
async def open_store(settings: Settings) -> AsyncIterator[Store]:
    """The store, open for as long as a node runs."""
    async with AsyncExitStack() as stack:
        if not settings.mongodb_uri:
            stack.enter_context(_data_directory(settings))
        store = make_store(settings)
        stack.push_async_callback(store.close)
        await store.open()
        yield store


@contextmanager
def _data_directory(settings: Settings) -> Iterator[None]:
    """Processes may share a data directory only if all of them have Redis to coordinate through."""
    try:
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (settings.data_dir / "lock").open("w")
    except OSError as error:
        raise ConfigError(f"PI_DATA_DIR: {settings.data_dir} cannot be used: {error.strerror}.") from None
    with lock:
        try:
            fcntl.flock(lock, (fcntl.LOCK_SH if settings.redis_url else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"Another process is using {settings.data_dir}. Give this one its own PI_DATA_DIR, "
                "or give both the same Redis with REDIS_URL."
            ) from None
        yield
