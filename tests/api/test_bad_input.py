"""No input gives a 500, and none leaves a session unusable."""

import json
import random
from urllib.parse import quote

import httpx
import pymongo
import pytest

from tests.support.api import Session, Stream, call, eventually, fresh
from tests.support.scenes import error, everything, head, own_tenant, routes, texts


@pytest.mark.parametrize(
    ("status", "named", "body"),
    [
        (400, "prompt", {}),
        (400, "prompt", {"prompt": " \n"}),
        (400, "prompt", {"prompt": 7}),
        (400, "prompt", {"command": "steer"}),
        (400, "queueMode", {"prompt": "hi", "queueMode": "SOON"}),
        (400, "session id", {"prompt": "hi", "sessionId": "../x"}),
        (400, "session id", {"prompt": "hi", "sessionId": "s" * 129}),
        (400, "session id", {"prompt": "hi", "sessionId": "line\n"}),
        (400, "namespace", {"prompt": "hi", "namespace": "a b"}),
        (400, "absent", {"prompt": "hi", "modelId": "absent"}),
        (400, "absent", {"prompt": "hi", "provider": "absent"}),
        (400, "command", {"command": "dance"}),
        (400, "sessionId", {"command": "abort", "sessionId": None}),
        (400, "entryId", {"command": "navigate"}),
        (400, "keep", {"command": "compact", "commandArgs": {"keep": -1}}),
        (403, "namespace", {"prompt": "hi", "namespace": "other"}),
        (413, "prompt", {"prompt": "x" * (4 << 20) + "x"}),
        (413, "body", {"prompt": "hi", "padding": "x" * (12 << 20)}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_is_told_why_and_changes_nothing(node, llm, status, named, body):
    known = own_tenant(node)
    known.say("hi")
    before = everything(known)
    for session in (known, Session(node, known.tenant)):
        response = session.post(name="changed", **body)
        assert error(response)[0] == status
        assert named in response.json()["message"]
    assert (everything(known), len(known.get("/api/sessions"))) == (before, 1)


@pytest.mark.parametrize("command", ["abort", "steer", "continue", "compact", "fork", "navigate", "prune"])
def test_a_command_on_an_unknown_session_is_a_404(session, command):
    response = session.post(command=command, prompt="hi", commandArgs={"entryId": "1-a"})
    assert error(response) == (404, "not_found")


def test_bodies_that_are_no_json_object(session):
    for body in (
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"prompt": "\xff"}',
        b"[" * 100_000,
        b'["\\ud800",' + b"[" * 9999,
    ):
        assert error(session.http.post("/api/chat/stream", content=body)) == (400, "bad_request")
    endless = (b" " * (1 << 20) for _ in range(13))
    assert error(session.http.post("/api/chat/stream", content=endless)) == (413, "too_large")


def test_unknown_routes_and_methods_are_json_too(session):
    assert error(session.http.get("/api/nothing")) == (404, "not_found")
    assert error(session.http.delete("/api/chat/stream")) == (405, "method_not_allowed")


def test_odd_but_valid_text_is_kept(session):
    body = json.dumps({"sessionId": session.id, "prompt": "a\x00b\ud800c 🌍"})
    assert (
        Stream(session.http.post("/api/chat/stream", content=b"\xef\xbb\xbf" + body.encode())).finish().answer
    )
    assert texts(session, "user") == ["a\x00bc 🌍"]


def nested(levels, key=None):
    value = "x"
    for _ in range(levels):
        value = {key: value} if key else [value]
    return value


TEXTS = [
    *(
        "",
        " ",
        "\x00",
        "a\x00b",
        "\ud800",
        "\udfff\ud800",
        "🌍",
        "\r\n",
        "\u2028",
        "x" * 300,
        "é" * 200,
        "%",
        "%s{0}",
    ),
    *(
        "$ne",
        "a.b",
        "' OR 1=1 --",
        "..",
        "../..",
        "/",
        "a//b",
        ".",
        "\\",
        "*",
        "(",
        "-1",
        "0",
        "nan",
        "inf",
        "1e999",
    ),
    *(
        "9" * 19,
        "9" * 5000,
        "٣",
        "1-0",
        "1-é",
        "999999999999999-" + "9" * 20,
        "999999999999999.a",
        "1.é",
        "true",
    ),
    *(
        "0001-01-01T00:00+23:59",
        "9999-12-31",
        "9999-12-31T23:59:59.999999",
        "0001-01-01",
        "2027-W01",
        "/fix \x00",
    ),
]
VALUES = [
    *(None, True, 0, -1, 1.5, 2**63, 2**64 - 1, -(2**63), 10**40, 1e308, float("nan"), [], {}, [None], [{}]),
    *(
        {"$ne": 1},
        {"a.b": {"\x00": 2**64 - 1}},
        {"type": 7},
        {"$ref": "#"},
        {"pattern": "("},
        {"const": 2**64 - 1},
    ),
    *(nested(70), nested(300), nested(300, "not"), {"default": nested(300)}, nested(60, "items")),
]

CALLS = {
    "read": {"path": "note", "offset": 1, "limit": 1},
    "write": {"path": "other", "content": "x"},
    "edit": {"path": "note", "edits": [{"oldText": "x", "newText": "x x"}]},
    "bash": {"command": "true", "timeout": 30},
    "grep": {"pattern": "x", "path": ".", "glob": "*", "context": 1, "limit": 1},
    "find": {"pattern": "*", "path": ".", "limit": 1},
    "ls": {"path": ".", "limit": 1},
    "task_planning": {"task": "t", "steps": [{"title": "t", "status": "pending"}]},
    "subagent_spawn": {
        "role": "CODER",
        "task": "t",
        "context": "c",
        "mode": "sync",
        "maxDurationSeconds": 30,
    },
    "subagent_result": {"subagentId": "s"},
}


class Fuzzer:
    """Spoils one or two parts of a valid request at a time, so that it gets past the first checks."""

    def __init__(self, node, seed):
        self.random, self.session = random.Random(seed), Session(node, fresh())
        self.run_id = self.session.run(call("write", path="note", content="x")).run_id
        self.entry_id = head(self.session)
        document = self.session.get("/openapi.json")["paths"]
        self.queries = {
            route: [
                p["name"] for p in document[path][method.lower()].get("parameters", ()) if p["in"] == "query"
            ]
            for route in routes(node)
            for method, path in [route.split()]
            if path.startswith("/api/") and route != "DELETE /api/sessions/{session_id}"
        }

    def text(self):
        return self.random.choice(TEXTS)

    def escaped(self):
        return quote(self.text(), safe="", errors="surrogatepass").replace(".", "%2E")

    def spoil(self, value):
        if isinstance(value, dict | list) and value and self.random.random() < 0.85:
            key = self.random.choice(list(value) if isinstance(value, dict) else range(len(value)))
            value = value.copy()
            value[key] = self.spoil(value[key])
            return value
        return (
            self.text()
            if isinstance(value, str) and self.random.random() < 0.7
            else self.random.choice(VALUES)
        )

    def body(self, path):
        if "ag-ui" in path:
            messages = [{"id": fresh(), "role": "user", "content": "hi"}]
            empty = {"state": {}, "tools": [], "context": [], "forwardedProps": {}}
            return self.spoil({"threadId": self.session.id, "runId": fresh(), "messages": messages, **empty})
        answer = {"toolCallId": "c", "decision": "allow", "result": 1}
        args = {"entryId": self.entry_id, "runId": self.run_id, "keep": 1, "responses": [answer]}
        commands = ("abort", "steer", "continue", "compact", "fork", "navigate", "respond", "prune")
        part = self.random.choice(
            [
                {"prompt": "hi", "name": "n", "systemPrompt": "s", "projectKey": "p"},
                {"sessionId": fresh(), "projectKey": "p", "name": "n"},
                {
                    "provider": "test",
                    "modelId": "gpt",
                    "queueMode": "FOLLOWUP",
                    "agent": None,
                    "namespace": None,
                },
                {"tools": [{"name": "mine", "description": "d", "inputSchema": {"properties": {"a": {}}}}]},
                {"outputSchema": {"type": "object", "default": {}}},
                {"attachments": [{"path": "note"}]},
                {"attachments": [{"mediaType": "image/png", "data": "AAAA"}]},
                *[{"commandArgs": args}] * 3,
            ]
        )
        command = self.random.choice(commands) if "commandArgs" in part else None
        spoiled = self.spoil(part)
        usual = {"sessionId": self.session.id, "prompt": "hi", "command": command}
        return usual | spoiled if isinstance(spoiled, dict) else spoiled

    def request(self):
        chat = self.random.random() < 0.4
        route = self.random.choice(
            ["POST /api/chat/stream", "POST /api/runs"] if chat else list(self.queries)
        )
        method, path = route.split()
        known = {"session_id": self.session.id, "run_id": self.run_id, "path": "note", "name": "n"}
        odds = {"session_id": 0.15, "run_id": 0.5, "path": 0.8, "name": 1}
        path = path.format(
            **{k: self.escaped() if self.random.random() < odds[k] else v for k, v in known.items()}
        )
        query = {"runId": self.run_id} if path.endswith("/events") else {}
        if names := self.queries[route]:
            query |= {
                name: self.escaped() for name in self.random.choices(names, k=self.random.choice([1, 1, 2]))
            }
        headers = {}
        if self.random.random() < 0.25:
            name = self.random.choice(
                ["Idempotency-Key"] * 3 + ["Last-Event-ID", "X-User-Id", "Content-Type"]
            )
            text = self.text() + (str(self.random.randrange(99)) if name == "Idempotency-Key" else "")
            headers[name] = bytes(b for b in text.encode(errors="surrogatepass") if b > 32)
        content = json.dumps(self.body(path)) if method in ("POST", "PATCH", "PUT") else None
        target = f"{path}?{'&'.join(f'{name}={value}' for name, value in query.items())}"
        return {"method": method, "url": target, "headers": headers, "content": content}

    def fault_of(self, request):
        try:
            with self.session.http.stream(**request) as response:
                if "/events" in request["url"] and response.is_success:
                    return None  # without a run id it has no end
                body = response.read()
        except httpx.HTTPError as broken:
            return repr(broken)
        if response.status_code >= 500 or b'"failureType":"UNKNOWN"' in body:
            return body[-300:]
        if response.status_code >= 400 and response.json().keys() != {"error", "message"}:
            return body
        if response.status_code == 202:
            self.session.http.get(f"/api/runs/{response.json()['id']}?wait=30")
        return None

    def run(self, count):
        requests = [self.request() for _ in range(count)]
        faults = [(str(request)[:400], fault) for request in requests if (fault := self.fault_of(request))]
        assert faults == []
        eventually(lambda: not self.session.get(f"/api/sessions/{self.session.id}")["activeRunId"])
        assert self.session.say("still there?").names[-1] == "run_completed"
        assert everything(self.session)
        assert self.session.get("/api/sessions")
        assert self.session.get("/api/audit", limit=10_000)
        assert "Traceback" not in self.session.node.log.read_text()

    def play_model(self, count):
        """Spoiled tool calls. Each gets a result that was written for the model, not a bare exception."""
        for _ in range(count // 10):
            session = Session(self.session.node, self.session.tenant)
            calls = [
                {"name": name, "args": self.spoil(CALLS[name])}
                for name in self.random.choices(list(CALLS), k=10)
            ]
            run = session.run(call("write", path="note", content="x"), {"tools": calls}, {"text": "done"})
            assert (run.answer, len(run.results)) == ("done", 11)
            for made, result in zip(calls, run.results[1:], strict=True):
                assert "The tool failed with" not in result["result"], made
            assert everything(session)
        assert "Traceback" not in self.session.node.log.read_text()


def test_fuzz(launch):
    fuzzer = Fuzzer(launch(), seed=1)
    fuzzer.run(1500)
    fuzzer.play_model(300)


def test_fuzz_on_mongodb_and_redis(launch, tmp_path, mongodb_uri, redis_url):
    name = f"fuzz_{fresh()}"
    (tmp_path / "bucket").mkdir()
    node = launch(
        MONGODB_URI=f"{mongodb_uri}/{name}",
        REDIS_URL=redis_url,
        PI_CLUSTER_REDIS_KEY_PREFIX=name,
        PI_WORKSPACE_BUCKET=(tmp_path / "bucket").as_uri(),
    )
    try:
        fuzzer = Fuzzer(node, seed=2)
        fuzzer.run(200)
        fuzzer.play_model(40)
    finally:
        node.kill()
        with pymongo.MongoClient(mongodb_uri) as client:
            client.drop_database(name)
