"""A small caller of the HTTP API. It checks each event that it reads against the documented shape."""

import json
import ssl
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx

from delphi_agent.protocol.events import EVENT_TYPES, Envelope

LAST = {"run_completed", "run_failed", "quota_rejected", "ack"}
TLS = ssl.create_default_context()  # unused, but httpx would spend 20 ms on one per client
pool = ThreadPoolExecutor(256)
# Closed after each test. If the garbage collector closed one, httpx could deadlock on its own lock.
open_streams = []


def script(*steps, tag=None):
    """A prompt that tells the model server what to answer, one step for each model call."""
    return "@script " + json.dumps({"tag": tag, "steps": steps})


def fresh():
    return "s" + uuid.uuid4().hex[:12]


def call(name, /, **args):
    """A model step that calls one tool."""
    return {"tools": [{"name": name, "args": args}]}


def bash(command, **args):
    return call("bash", command=command, **args)


def slow(seconds):
    """A model step that streams for about this long."""
    return {"words": int(seconds * 20), "gap": 0.05}


def words(count):
    return "".join(f"w{n} " for n in range(count))


def eventually(check, seconds=10):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.1)
    return result


class Stream:
    """An open SSE response, and the events read from it so far."""

    def __init__(self, response):
        self.response, self.events = response, []
        assert response.status_code == 200, (response.status_code, response.read())
        assert response.headers["content-type"].startswith("text/event-stream")
        self.unread = self.parse()
        open_streams.append(self)

    def parse(self):
        fields, rest = {}, b""
        for received in self.response.iter_bytes():
            *lines, rest = (rest + received).split(b"\n")
            for line in lines:
                name, _, value = line.rstrip(b"\r").decode().partition(":")
                if name:
                    fields[name] = value.removeprefix(" ")
                elif not line.strip() and "data" in fields:
                    event = json.loads(fields["data"])
                    assert (event["name"], event["eventId"]) == (fields["event"], fields.get("id"))
                    Envelope.model_validate(event)
                    EVENT_TYPES[event["name"]].model_validate(event["data"])
                    self.events.append({**event, "id": fields.get("id")})
                    fields = {}
                    yield self.events[-1]

    def until(self, name):
        for event in self.unread:
            if event["name"] == name:
                return event
        raise AssertionError(f"no {name} in {self.events[-3:]}")

    def finish(self):
        list(self.unread)
        assert [name for name in self.names if name in LAST] == self.names[-1:] != [], self.names
        return self

    def close(self):
        self.response.close()

    def data(self, name):
        """The data of the main agent's events of this name."""
        return [e["data"] for e in self.events if e["name"] == name and not e.get("subagentId")]

    @property
    def names(self):
        return [event["name"] for event in self.events]

    @property
    def last(self):
        return self.events[-1]["data"]

    @property
    def run_id(self):
        return self.events[0]["runId"]

    @property
    def streamed(self):
        return "".join(data["delta"] for data in self.data("message_delta"))

    @property
    def results(self):
        return self.data("tool_completed")

    @property
    def answer(self):
        assert self.names[-1] == "run_completed", self.events[-1]
        return self.last["finalText"]


class Session:
    """One user's calls about one session, on one node."""

    def __init__(self, node, tenant="acme", user="user-1", id=None, headers=None):
        self.node, self.tenant, self.user, self.id = node, tenant, user, id or fresh()
        self.http = httpx.Client(
            base_url=node.url,
            timeout=40,
            trust_env=False,
            verify=TLS,
            headers={"X-Tenant-Id": tenant, "X-User-Id": user, **(headers or {})},
        )

    def on(self, node):
        return Session(node, self.tenant, self.user, self.id)

    def post(self, headers=None, **body):
        content = json.dumps({"namespace": self.tenant, "sessionId": self.id, **body})
        request = self.http.build_request(
            "POST",
            "/api/chat/stream",
            content=content,
            headers={"Content-Type": "application/json", **(headers or {})},
        )
        response = self.http.send(request, stream=True)
        if response.status_code != 200:
            response.read()
        return response

    def start(self, *steps, tag=None, **body):
        return Stream(self.post(prompt=script(*steps, tag=tag), **body))

    def run(self, *steps, **body):
        return self.start(*steps, **body).finish()

    def say(self, prompt, **body):
        return Stream(self.post(prompt=prompt, **body)).finish()

    def command(self, name, prompt=None, **args):
        return Stream(self.post(command=name, prompt=prompt, commandArgs=args)).finish()

    def shell(self, command, **args):
        return self.run(bash(command, **args)).results[0]["result"]

    def replay(self, run_id, after=None):
        query = {"namespace": self.tenant, "sessionId": self.id, "runId": run_id}
        request = self.http.build_request(
            "GET", "/api/chat/events", params=query, headers={"Last-Event-ID": after} if after else {}
        )
        return self.http.send(request, stream=True)

    def follow(self, run_id, after=None):
        return Stream(self.replay(run_id, after))

    def get(self, path, **query):
        response = self.http.get(path, params=query)
        assert response.status_code == 200, (response.status_code, response.text)
        return response.json()

    def messages(self):
        return [e for e in self.get(f"/api/sessions/{self.id}/entries") if e["type"] == "message"]

    def file(self, path):
        return self.http.get(f"/api/sessions/{self.id}/files/{path}")

    def upload(self, path, content):
        response = self.http.put(f"/api/sessions/{self.id}/files/{path}", content=content)
        assert response.is_success, response.text
