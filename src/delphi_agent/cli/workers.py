"""`delphi serve --workers N`: N nodes on one port, each restarted if it dies."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

from delphi_agent.cli.process import bind
from delphi_agent.errors import ConfigError
from delphi_agent.sandbox.cgroups import own_cgroups
from delphi_agent.settings.schema import Settings
from delphi_agent.telemetry.host_metrics import HostMetrics

SETTLED_SECONDS = 5  # a worker that fails sooner than this would only fail again


def supervise(settings: Settings, count: int) -> None:
    if not settings.redis_url:
        raise ConfigError("--workers needs Redis for the processes to coordinate through. Set REDIS_URL.")
    if not settings.port:
        raise ConfigError("--workers needs a fixed PORT.")
    bind(settings, shared=False).close()  # the workers share the port, and must not share it with a stranger
    own_cgroups()  # on cgroups v2 this must happen while the group has one process
    workers: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
    began, stopping, failed = time.monotonic(), False, False
    host_metrics, metrics_loop = HostMetrics(), asyncio.new_event_loop()
    serving: dict[int, Future[None]] = {}  # a loop holds its tasks only weakly

    def start(number: int) -> None:
        argv = [sys.executable, "-m", "delphi_agent.cli", *sys.argv[1:], "--worker", str(number)]
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(argv, stdin=theirs.fileno(), start_new_session=True)
        serving[number] = asyncio.run_coroutine_threadsafe(host_metrics.serve(ours), metrics_loop)
        workers[process.pid] = number, process

    def pass_on(number: int, _: object = None) -> None:
        nonlocal stopping
        stopping = True
        for pid in workers:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    stop_signals = signal.SIGTERM, signal.SIGINT
    for number in stop_signals:
        signal.signal(number, pass_on)
    # Only the main thread may take these signals, or `os.wait` would sleep through them.
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
    threading.Thread(target=metrics_loop.run_forever, name="metrics", daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals)
    for index in range(count):
        start(index)
    while workers:
        pid, status = os.wait()
        if pid not in workers:
            continue  # an orphan, where this is a container's first process
        index, _ = workers.pop(pid)
        if stopping:
            continue
        if os.WIFEXITED(status) and os.WEXITSTATUS(status) and time.monotonic() - began < SETTLED_SECONDS:
            failed = True
            pass_on(signal.SIGTERM)
        else:
            time.sleep(0.5)
            if not stopping:
                start(index)
    sys.exit(int(failed))
