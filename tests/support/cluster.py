"""Nodes that share a store and a Redis of their own, and the means to break them."""

import os
import signal
import socket
import sqlite3
import threading
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pymongo
import pytest

from tests.support.api import TLS, eventually, fresh, pool
from tests.support.coordination import RedisServer
from tests.support.servers import ROOT, start_delphi

on_both_stores = pytest.mark.parametrize("backends", ["sqlite", "mongodb-and-s3"], indirect=True)
on_mongodb_and_s3 = pytest.mark.parametrize("backends", ["mongodb-and-s3"], indirect=True)


class Relay:
    """Forwards TCP connections to a local server, until it is paused or cut."""

    def __init__(self, url):
        target = urlsplit(url)
        self._target = target.hostname, target.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{target.scheme}://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._cut, self._flowing = set(), False, threading.Event()
        self._flowing.set()
        self._trigger, self.holding = b"", threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def pause(self, at=b""):
        """Connections stay open, but stall at data that contains `at`. `holding` is set when one does."""
        self._trigger = at
        self.holding.clear()
        self._flowing.clear()

    def cut(self):
        self._cut = True
        for each in list(self._sockets):
            _hang_up(each)

    def restore(self):
        self._cut = False
        self._flowing.set()

    def close(self):
        self.cut()
        self._flowing.set()
        _hang_up(self._listener)
        self._listener.close()

    def _accept(self):
        with suppress(OSError), self._listener:
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, near):
        with suppress(OSError), near, socket.create_connection(self._target) as far:
            self._sockets.add(near)
            if not self._cut:
                back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
                back.start()
                self._pump(near, far)
                back.join()
        self._sockets.discard(near)

    def _pump(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while data := source.recv(1 << 16):
                self._forward(data, source, sink)
        _hang_up(source)
        _hang_up(sink)

    def _forward(self, data, source, sink):
        if not self._flowing.is_set() and self._trigger in data:
            self.holding.set()
            self._flowing.wait()
        sink.sendall(data)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Cluster:
    """On SQLite, or on MongoDB and S3 if both are given. `model`, `mongodb` and `s3` are relays."""

    def __init__(self, directory, model, mongodb_uri=None, s3=None, settings=None):
        self.directory, self.settings, self.nodes = directory, settings or {}, []
        self.redis, self.model = RedisServer(directory), Relay(model.url)
        self.env = {"REDIS_URL": self.redis.url, "PYTHONPATH": str(ROOT / "src")}
        self.relays, self._mongodb_uri, self._name = [self.model], mongodb_uri, f"cluster_{fresh()}"
        if mongodb_uri:
            self.mongodb, self.s3 = Relay(mongodb_uri), Relay(s3["PI_WORKSPACE_S3_ENDPOINT"])
            self.relays += self.mongodb, self.s3
            self.env |= s3 | {
                "MONGODB_URI": f"{self.mongodb.url}/{self._name}",
                "PI_WORKSPACE_S3_ENDPOINT": self.s3.url,
                "PI_WORKSPACE_BUCKET": f"{s3['PI_WORKSPACE_BUCKET']}/{self._name}",
            }

    def __enter__(self):
        self.redis.start()
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()
        for relay in self.relays:
            relay.close()
        self.redis.kill()
        if self._mongodb_uri:
            with pymongo.MongoClient(self._mongodb_uri) as client:
                client.drop_database(self._name)

    def join(self, args=(), **env):
        env = self.env | {"PI_NODE_ID": f"node-{fresh()}"} | env
        node = start_delphi(
            self.directory, SimpleNamespace(url=self.model.url), self.settings, env, args=args
        )
        node.id = env["PI_NODE_ID"]
        self.nodes.append(node)
        return node

    def join_many(self, count, **env):
        return list(pool.map(lambda _: self.join(**env), range(count)))

    def mend(self):
        """Brings every back end back, and waits until the nodes have noticed."""
        for relay in self.relays:
            relay.restore()
        if self.redis.process.poll() is not None:
            self.redis.start()
        for node in self.nodes:
            if node.process.poll() is None:
                eventually(lambda node=node: actuator(node, "health").status_code == 200, 30)

    def held_run(self, session, *steps, **body):
        """A run that waits for its model's first answer until `model.restore()`."""
        self.model.pause()
        run = session.start(*steps, **body)
        run.until("message_end")
        return run

    def sqlite(self):
        return sqlite3.connect(self.directory / ".delphi/delphi.db", timeout=0.2)

    def lease_key(self, session):
        return f"delphi:run:by-session:{session.tenant}:{session.id}"

    def expire_lease(self, session):
        """Spares a test the wait for a dead or frozen owner's lease to run out."""
        self.redis.admin.delete(self.lease_key(session))

    def tracebacks(self):
        logs = (path.read_text() for path in self.directory.glob("server-*.log"))
        return [log[log.index("Traceback") :][:10_000] for log in logs if "Traceback" in log]


def freeze(node):
    node.send(signal.SIGSTOP)
    os.waitpid(node.process.pid, os.WUNTRACED)


def thaw(node):
    node.send(signal.SIGCONT)


def actuator(node, path):
    return httpx.get(f"{node.url}/actuator/{path}", trust_env=False, verify=TLS, timeout=30)


def parts_down(node):
    components = actuator(node, "health").json()["components"]
    return {name for name, part in components.items() if part["status"] != "UP"}


def queue(session, *steps, **body):
    run = session.start(*steps, queueMode="FOLLOWUP", **body)
    assert run.until("queue_updated")["data"]["decision"] == "QUEUED"
    return run


def read_on(session, run):
    """The rest of a run's stream, from this session's node."""
    return session.follow(run.run_id, after=run.events[-1]["id"])


def stored(session, run):
    return session.get(f"/api/runs/{run.run_id}")
