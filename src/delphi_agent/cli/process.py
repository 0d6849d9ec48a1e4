"""One server process: it listens only once it is ready, and drains before it stops listening."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
import uvloop

from delphi_agent.app import create_app
from delphi_agent.errors import ConfigError
from delphi_agent.llm.demo import NOTICE, demo_model
from delphi_agent.runtime.node import Node
from delphi_agent.settings.schema import Settings
from delphi_agent.telemetry import logs, tracing

log = logging.getLogger("delphi_agent")

BACKLOG = 4096


class _Server(uvicorn.Server):
    """uvicorn's server without its signal handlers, so that it keeps listening while the node drains."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would close the listener at once


def run_server(settings: Settings, demo: bool, worker: int | None) -> None:
    logs.configure(settings.log_level, settings.log_json)
    if worker is not None and settings.node_id:
        settings = settings.model_copy(update={"node_id": f"{settings.node_id}-{worker}"})
    with suppress(ValueError):  # each stream takes two sockets
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        with bind(settings, shared=worker is not None) as listener:
            uvloop.run(_serve(settings, demo, listener, worker is not None))
    finally:
        tracing.shutdown()


def bind(settings: Settings, shared: bool) -> socket.socket:
    """Takes the port without opening it, so that a second server fails before it has touched any run."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise ConfigError(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. Set HOST or PORT."
        ) from None
    return listener


async def _serve(settings: Settings, demo: bool, listener: socket.socket, supervised: bool) -> None:
    app = create_app(settings, model=demo_model() if demo else None)
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=75,  # longer than the usual load balancer's
        timeout_graceful_shutdown=2,
    )
    server = _Server(config)
    async with app.lifespan():
        node = app.node

        async def drain(timeout: float) -> None:
            await node.drain(timeout)
            server.should_exit = True

        draining: list[asyncio.Task[None]] = []

        def on_signal(number: int) -> None:
            hurry = number == signal.SIGINT and bool(draining)
            if not draining:
                log.info("Draining %d runs. Ctrl-C stops them now.", len(node.readers.local_runs))
            draining.append(asyncio.create_task(drain(0 if hurry else settings.drain_timeout_seconds)))

        def on_orphaned() -> None:
            loop.remove_reader(0)
            on_signal(signal.SIGTERM)

        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, on_signal, number)
        if supervised:  # its input is a pipe that closes when the supervisor dies
            loop.add_reader(0, on_orphaned)
        _greet(node, listener, demo)
        # What was imported lives for good, and nearly all else is freed by reference counts.
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        await server.serve([listener])


def _greet(node: Node, listener: socket.socket, demo: bool) -> None:
    host, port = listener.getsockname()[:2]
    sandbox = node.sandbox.name if node.sandbox else "no sandbox"
    parts = ", ".join([node.store.name, node.coordinator.name, node.workspaces.name, sandbox])
    log.info("Delphi Agent is at http://%s:%d (%s)", f"[{host}]" if ":" in host else host, port, parts)
    if demo:
        return log.info(NOTICE)
    wanted = [node.providers.missing_key(node.models.default), *node.settings.pi.api_keys]
    for variable in dict.fromkeys(filter(None, wanted)):
        if not node.settings.environ.get(variable):
            log.warning("%s is not set. Put it in .env, or try `delphi serve --demo`.", variable)
