"""The one place that chooses the parts and wires them together."""

import fcntl
import logging
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from secrets import token_hex
from typing import Any

from delphi_agent.agent.tools import Tool
from delphi_agent.catalog.catalog import Catalog
from delphi_agent.coordination.base import Coordinator
from delphi_agent.coordination.memory import MemoryCoordinator
from delphi_agent.errors import ConfigError
from delphi_agent.llm.catalog import ModelCatalog
from delphi_agent.llm.provider import Provider
from delphi_agent.llm.registry import Providers
from delphi_agent.llm.scripted import ScriptedModel
from delphi_agent.runtime import lifecycle
from delphi_agent.runtime.node import Node
from delphi_agent.sandbox.base import NO_SANDBOX_HINT
from delphi_agent.sandbox.choose import choose_backend
from delphi_agent.server.api import DelphiApp
from delphi_agent.server.identity import Identify
from delphi_agent.settings.load import load_settings
from delphi_agent.settings.schema import Settings
from delphi_agent.store.base import Store
from delphi_agent.telemetry import tracing
from delphi_agent.workspace.workspaces import Workspaces

log = logging.getLogger(__name__)


def create_app(
    settings: Settings | None = None,
    *,
    tools: Sequence[Tool[Any]] = (),
    providers: Mapping[str, Provider] | None = None,
    model: ScriptedModel | None = None,
    identify: Identify | None = None,
) -> DelphiApp:
    """The ASGI app.

    `providers` are found by a model's `api`. A scripted `model` answers in place of every configured one.
    `identify` takes a request and returns its Caller, in place of PI_AUTH.
    """
    chosen = settings or load_settings()
    if identify and not chosen.auth:  # strangers will call, so the sandbox must be chosen for that
        chosen = chosen.model_copy(update={"auth": "gateway"})
    return DelphiApp(chosen, _node_opener(chosen, tools, providers or {}, model), identify)


def create_embedded_app(
    settings: Settings,
    *,
    tools: Sequence[Tool[Any]] = (),
    providers: Mapping[str, Provider] | None = None,
    model: ScriptedModel | None = None,
) -> DelphiApp:
    """The app that the SDK calls inside its own process. It must never be served on a port.

    The program names its callers and is their admin, as if PI_AUTH were unset. The node still sees PI_AUTH,
    so that it chooses a sandbox that is fit for strangers.
    """
    trusting = settings.model_copy(update={"auth": None})
    return DelphiApp(trusting, _node_opener(settings, tools, providers or {}, model), None)


def _node_opener(
    settings: Settings,
    tools: Sequence[Tool[Any]],
    providers: Mapping[str, Provider],
    model: ScriptedModel | None,
) -> Callable[[], AbstractAsyncContextManager[Node]]:
    if model:
        settings, providers = _scripted_only(settings, model), {**providers, model.model.api: model}
    return lambda: open_node(settings, tools, providers)


@asynccontextmanager
async def open_node(
    settings: Settings, tools: Sequence[Tool[Any]], custom: Mapping[str, Provider]
) -> AsyncIterator[Node]:
    node_id = settings.node_id or f"{socket.gethostname()}-{token_hex(4)}"
    async with AsyncExitStack() as stack:
        providers = Providers(settings.environ, custom)
        stack.push_async_callback(providers.close)
        providers.check(settings.pi.models)
        models = ModelCatalog(
            settings.pi.models, settings.pi.defaults.provider, settings.pi.defaults.model_id
        )
        tracing.configure()
        if not settings.mongodb_uri:
            stack.enter_context(_data_directory(settings))
        store = make_store(settings)
        stack.push_async_callback(store.close)
        await store.open()
        sandbox = await choose_backend(settings)
        if not sandbox:
            log.warning(NO_SANDBOX_HINT)
        workspaces = Workspaces(settings, sandbox.owner if sandbox else None)
        await workspaces.open()
        stack.push_async_callback(workspaces.close)
        catalog = Catalog(settings)
        stack.push_async_callback(catalog.close)
        coordinator = make_coordinator(settings, node_id)
        node = Node(
            node_id, settings, store, coordinator, workspaces, sandbox, catalog, models, providers, tools
        )
        stack.push_async_callback(lifecycle.stop, node)
        await lifecycle.start(node)
        yield node


def _scripted_only(settings: Settings, scripted: ScriptedModel) -> Settings:
    no_model = {"provider": None, "model_id": None}
    agents = settings.pi.agents.items()
    changes = {
        "models": [scripted.model],
        "defaults": settings.pi.defaults.model_copy(update=no_model),
        "agents": {name: a.model_copy(update={**no_model, "fallback_model_id": None}) for name, a in agents},
    }
    return settings.model_copy(update={"pi": settings.pi.model_copy(update=changes)})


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
