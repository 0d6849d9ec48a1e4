"""Steps and looks that the API tests share."""

import io
import json
import tarfile

import httpx

from tests.support.api import Session, Stream, call, fresh, script, slow
from tests.support.model_server import blocks

ORIGIN = "https://app.example.com"


def busy(session, **body):
    """A run that streams until it is aborted."""
    run = session.start(slow(100), **body)
    run.until("message_delta")
    return run


def stop(session, run):
    assert session.command("abort", runId=run.run_id).last["applied"] is True
    assert run.finish().last["status"] == "ABORTED"


def queue(session, *steps, queueMode="FOLLOWUP", **body):
    run = session.start(*steps, queueMode=queueMode, **body)
    assert run.until("queue_updated")["data"]["decision"] == "QUEUED"
    return run


def spawn(*steps, role="CODER", mode="sync", tag=None, **args):
    return call("subagent_spawn", role=role, mode=mode, task=script(*steps, tag=tag), **args)


def together(*steps):
    """One reply with the calls of all these steps."""
    return {"tools": [tool for step in steps for tool in step["tools"]]}


def fault(status, message="scripted", **headers):
    """A provider's refusal that asks for a retry at once."""
    body = {"error": {"message": message}}
    return {"status": status, "body": body, "headers": {"retry-after-ms": "1", **headers}}


def own_tenant(node):
    """A session in a tenant that nothing else uses, so that its lists and totals are exact."""
    return Session(node, fresh())


def url(session, rest=""):
    return f"/api/sessions/{session.id}{rest}"


def texts(session, role):
    return [message["text"] for message in session.messages() if message["role"] == role]


def head(session):
    return session.get(url(session))["headEntryId"]


def files(session, **query):
    return [found["path"] for found in session.get(url(session, "/files"), **query)]


def everything(session):
    """All that a caller can see of a session."""
    return [session.get(url(session, rest), tree="true") for rest in ("", "/entries", "/runs", "/files")]


def error(response):
    body = response.json()
    assert body.keys() == {"error", "message"}
    assert body["message"]
    return response.status_code, body["error"]


def routes(node):
    paths = httpx.get(node.url + "/openapi.json", trust_env=False).json()["paths"]
    return [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]


def pages(session, path, **query):
    found = []
    while True:
        response = session.http.get(path, params=query)
        assert response.status_code == 200, response.text
        found.append(response.json())
        if "x-next-cursor" not in response.headers:
            return found
        query["cursor"] = response.headers["x-next-cursor"]


def next_request(session, llm, **body):
    """The request that the model gets for one more prompt."""
    tag = fresh()
    assert session.run({"text": "seen"}, tag=tag, **body).answer == "seen"
    return llm.requests(tag)[-1]


def seen(session, llm, **body):
    return json.dumps(next_request(session, llm, **body), ensure_ascii=False)


def offered(request):
    return {tool["name"] for tool in request.get("tools", ())}


def archive(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return packed.getvalue()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


def conversation(request):
    """The (role, text) of each text that a request to either API holds, without the system prompt."""
    return [
        (message["role"], block["text"])
        for message in request["messages"]
        for block in blocks(message)
        if message["role"] in ("user", "assistant") and block["type"] == "text"
    ]


def watch_session(session, after=None):
    """The stream of all the session's runs."""
    query = {"sessionId": session.id, "lastEventId": after}
    request = session.http.build_request("GET", "/api/chat/events", params=query)
    return Stream(session.http.send(request, stream=True))


def names_until_end_of(watcher, run):
    """The names of the watcher's events, up to the last one of this completed run."""
    while watcher.until("run_completed")["runId"] != run.run_id:
        pass
    return watcher.names


def settled_run(session):
    """A run whose last event is stored with its id, so that no node sends it again if the log is lost."""
    run = session.say("hi")
    session.upload("after-the-run", b"")  # taking the session stores that id
    return run


def audited(session, action):
    """The details of the session's audit rows with this action, oldest first."""
    rows = reversed(session.get("/api/audit", limit=10_000))
    return [row["details"] for row in rows if (row["sessionId"], row["action"]) == (session.id, action)]
