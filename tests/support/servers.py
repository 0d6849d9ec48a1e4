"""Starts and stops the processes that end-to-end tests and benchmarks need, on the loopback address."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
DELPHI = [sys.executable, "-m", "delphi_agent.cli"]
API_KEY = "sk-test-secret"
# What turns on tests/loop_guard in a server. Only pytest fills it, so benchmarks run unguarded.
guard_environment = {}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def clean_environment(**extra):
    """None of the developer's own settings or keys."""
    return {name: os.environ[name] for name in ("PATH", "HOME", "LANG") if name in os.environ} | extra


class Server:
    """A process in a group of its own. Raises RuntimeError, with its output, unless it opens its port."""

    def __init__(self, argv, port, cwd, env=None, cpu=None):
        self.port, self.url, self.cwd = port, f"http://127.0.0.1:{port}", Path(cwd)
        self.log = self.cwd / f"server-{port}.log"
        pin = [] if cpu is None else ["taskset", "-c", cpu]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [str(word) for word in (*pin, *argv)],
                cwd=cwd,
                env=clean_environment(**env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and self.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return
            time.sleep(0.01)
        self.kill()
        raise RuntimeError(f"{argv} did not start:\n{self.log.read_text()[-3000:]}")

    def cpu_seconds(self):
        return self._total(lambda member: sum(member.cpu_times()[:4]))

    def megabytes(self):
        return self._total(lambda member: member.memory_full_info().pss) / 1e6

    def _total(self, measure):
        parent = psutil.Process(self.process.pid)
        total = measure(parent)
        for child in parent.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += measure(child)
        return total

    def send(self, number):
        self.process.send_signal(number)

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def start_model(cwd, cpu=None):
    port = free_port()
    argv = [sys.executable, "-m", "tests.support.model_server", port]
    return Server(argv, port, cwd, {"PYTHONPATH": str(ROOT)}, cpu)


def start_redis(cwd, port=None, cpu=None):
    port = port or free_port()
    return Server(["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""], port, cwd, cpu=cpu)


def start_delphi(cwd, model, settings=None, env=None, cpu=None, args=()):
    """`delphi serve` in `cwd`, with the model server as its only provider and no tight quota."""

    def entry(name, api, path="", window=1_000_000, **more):
        known = {"id": name, "provider": "test", "api": api, "base-url": model.url + path}
        return {**known, "context-window": window, "max-tokens": 2048, **more}

    config = {
        "models": [
            entry("claude", "anthropic-messages", images=True),
            entry("gpt", "openai-completions", "/v1", prices={"input": 2, "output": 10}),
            entry("tiny", "anthropic-messages", window=16_000),
        ],
        "defaults": {"provider": "test", "model-id": "claude"},
        "rate-limit": {"default-rpm": 10_000_000},
        "quota": {"defaults": {"max-concurrent-sessions": 100_000, "daily-token-limit": 10**12}},
    }
    for key, value in (settings or {}).items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    port = int((env or {}).get("PORT") or free_port())
    file = Path(cwd) / f"delphi-{port}.yaml"
    file.write_text(json.dumps({"pi": config}))
    base = {"PORT": str(port), "TEST_API_KEY": API_KEY, "PI_CONFIG": str(file)}
    return Server([*DELPHI, "serve", *args], port, cwd, base | guard_environment | (env or {}), cpu)


@contextmanager
def running_delphi(cwd, model, settings=None, env=None):
    """A server for several tests to share. Afterwards its log must hold no traceback."""
    server = start_delphi(cwd, model, settings, env)
    try:
        yield server
    finally:
        server.kill()
    assert "Traceback" not in server.log.read_text(), server.log.read_text()
