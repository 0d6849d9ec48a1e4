"""A write that MongoDB applied is in the records once, although the node never heard that it succeeded."""

import re
import socket
import threading
from contextlib import closing

import pytest

from tests.support.api import Session, Stream, call, eventually, fresh, script
from tests.support.cluster import Relay, on_mongodb_and_s3
from tests.support.scenes import audited, url

pytestmark = on_mongodb_and_s3

# The first BSON element of a command is its name, with the collection as the value.
USAGE_WRITE = re.compile(rb"\x02(insert|update|findAndModify)\x00.{4}\w*usage", re.DOTALL)
SESSION_WRITE = re.compile(rb"\x02update\x00.{4}sessions.*\$push", re.DOTALL)  # one that has audit rows
LATE_SECONDS = 6  # a node waits 5 s for the store


class LateRelay(Relay):
    """Once armed, it passes the next such write on, and then delays the answer or hangs up instead."""

    def __init__(self, url, fault):
        self.armed, self.struck = False, threading.Event()
        self.write = USAGE_WRITE
        self._fault, self._victim = fault, None
        super().__init__(url)

    def _forward(self, data, source, sink):
        if self.armed and self.write.search(data):
            self.armed, self._victim = False, sink
        elif source is self._victim:
            self._victim = None
            if self._fault == "late":
                threading.Event().wait(LATE_SECONDS)
            self.struck.set()
            if self._fault == "lost":
                sink.shutdown(socket.SHUT_RDWR)
        sink.sendall(data)


@pytest.fixture(params=["late", "lost"])
def relay(request, cluster):
    with closing(LateRelay(cluster.mongodb.url, request.param)) as relay:
        yield relay


@pytest.fixture
def session(cluster, relay):
    uri = cluster.env["MONGODB_URI"].replace(cluster.mongodb.url, relay.url)
    return Session(cluster.join(MONGODB_URI=uri, PI_CLUSTER_LEASE_TTL_MS="2000"), fresh())


def settled_usage(session, relay):
    """The user's usage, read once a later run's has arrived, so that the node has repeated its writes."""
    assert relay.struck.wait(20), "no write to a usage collection was seen"
    assert Session(session.node, session.tenant, "later").say("hi").answer == "ok"

    def by_user():
        rows = {row["userId"]: row for row in session.get("/api/usage", by="user")}
        return rows.get("later", {}).get("totalOutputTokens") and rows

    return eventually(by_user)[session.user]


def test_tokens_and_tool_calls_count_once(cluster, session, relay, llm):
    steps, tag = [{**call("ls"), "usage": [1000, 10]}, {"text": "done", "usage": [1000, 10]}], fresh()
    run = cluster.held_run(session, *steps, tag=tag)
    eventually(lambda: session.get("/api/usage/today")["totalRequests"])
    relay.armed = True
    cluster.model.restore()
    assert run.finish().answer == "done"
    # A run that could not commit is resumed, and may then really ask the model again.
    usage, calls = settled_usage(session, relay), len(llm.requests(tag))
    assert (usage["totalInputTokens"], usage["totalOutputTokens"]) == (1000 * calls, 10 * calls)
    assert (usage["totalRequests"], usage["totalToolCalls"]) == (1, 1)


def test_a_run_counts_once(session, relay):
    key, relay.armed = {"Idempotency-Key": fresh()}, True

    def accepted():
        response = session.post(key, prompt=script({"text": "done"}), queueMode="FOLLOWUP")
        return response.status_code != 503 and Stream(response)

    assert eventually(accepted, 30).finish().answer == "done"
    assert settled_usage(session, relay)["totalRequests"] == 1


CHANGES = {
    "session_deleted": lambda session: session.http.delete(url(session)),
    "session_renamed": lambda session: session.http.patch(url(session), json={"name": "new"}),
    "command": lambda session: session.post(command="steer", prompt="later"),
}


@pytest.mark.parametrize("action", CHANGES)
def test_a_change_has_its_audit_row(session, relay, action):
    session.http.post("/api/sessions", json={"sessionId": session.id}).raise_for_status()
    relay.write, relay.armed = SESSION_WRITE, True
    assert CHANGES[action](session).status_code == 503
    assert len(audited(session, action)) == 1
