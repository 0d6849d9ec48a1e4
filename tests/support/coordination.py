"""A listener that records, and a Redis server that a test may break."""

import asyncio
import shutil
import socket
import subprocess
import time

import pytest
import redis

from delphi_agent.coordination.base import Lease

ENVELOPE = b'"sessionId":"s-1"'


class Recorder:
    """A coordinator's listener that keeps all that it is told."""

    def __init__(self):
        self.told = []
        self.signals = []

    def on_events(self, log, previous, events):
        self.told.append((log, previous, list(events)))

    def on_signal(self, topic, subject):
        self.signals.append((topic, subject))

    @property
    def events(self):
        return [event for _, _, events in self.told for event in events]


def drafts(*values, size=0):
    return [("delta", ENVELOPE, f'"{value}"'.encode().ljust(size)) for value in values]


def values(events):
    return [event.data.strip().decode()[1:-1] for event in events]


async def leased(node, session="s", run="run-1", ttl_ms=30_000, pool=None):
    lease = Lease(f"acme:{session}", run, ttl_ms, pool, log=session)
    assert await node.acquire(lease, 0, 10_000) == "taken"
    return lease


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.005)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RedisServer:
    """A `redis-server` of the test's own. `admin` is a client that bypasses the code under test."""

    def __init__(self, directory, *options, password=None):
        if not shutil.which("redis-server"):
            pytest.skip("redis-server is not installed")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.admin = redis.Redis("127.0.0.1", self.port, password=password, protocol=2, retry=None)
        self._command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._command += ["--dir", str(directory), "--requirepass", password or "", *map(str, options)]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        while True:
            assert self.process.poll() is None, "redis-server did not start"
            try:
                self.admin.ping()
                return
            except redis.ConnectionError:
                time.sleep(0.01)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.admin.close()

    async def restart(self):
        """Kills the server and starts it from its last dump. Clients see their connections close."""
        self.kill()
        await asyncio.to_thread(self.start)

    def keys_without_expiry(self):
        return [key for key in self.admin.keys() if self.admin.pttl(key) == -1]  # noqa: SIM118
