"""Records what this version stores, for every later version to be tested on.

    scripts/services start mongodb
    python -m tests.formats.record

Run it once for each format, at the commit that releases it, and commit the new folder. It drives a real
server over HTTP on each store, kills it in the middle of its work, and keeps what that leaves, unedited.

The server differs from the released one in two constants: approvals and idempotency keys last 100 years
in place of 24 hours, so that the tests hold on any date. `LONG_LIVES` patches them, so update it when
they move. The clock stays real: with a clock set ahead, what a test adds would sort before the recorded data.
"""

import gzip
import json
import socket
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

import psutil
from bson import json_util
from dotenv import dotenv_values

from delphi_agent.store.formats import FORMAT
from tests.formats.fixtures import SETTINGS, STORES, Fixture, body_of, new_database
from tests.support.agents import answer, encoded, png, respond, waiting
from tests.support.api import Session, Stream, bash, call, eventually, open_streams, script
from tests.support.cluster import Cluster
from tests.support.scenes import busy, fault, head, queue, spawn, stop, together, url
from tests.support.servers import DELPHI, ROOT, clean_environment, start_model
from tests.support.services import ENV_FILE

ODD = "nul \x00, emoji 🦉, CJK 你好世界"
LONG_LIVES = """
from delphi_agent.runtime.commands import idempotency
from delphi_agent.runtime.sessions import transitions

assert idempotency.RECEIPT_LIFE_MS == transitions.ANSWER_TIMEOUT_MS == 24 * 3600 * 1000
idempotency.RECEIPT_LIFE_MS = transitions.ANSWER_TIMEOUT_MS = 36_500 * 24 * 3600 * 1000
"""


class Recording:
    """The scenes that fill one server. Each is named after the session that it leaves."""

    def __init__(self, cluster, node, keys):
        self.cluster, self.node, self.keys = cluster, node, keys
        self.facts = {"version": version("delphi-agent"), "keys": keys}
        self.answers = []

    def session(self, id=None, tenant="acme", user="user-1"):
        return Session(self.node, tenant, user, id, {"Authorization": f"Bearer {self.keys[tenant]}"})

    def chat(self):
        """Also another tenant's `chat`, and `second-user`, whose prompt has an Idempotency-Key."""
        session = self.session("chat")
        write = {"thinking": "A note will do.", **call("write", path="note.txt", content=ODD)}
        prompt = script(write, call("read", path="note.txt"), {"thinking": "Done.", "text": f"Noted {ODD}"})
        assert session.say(f"{prompt} {ODD}", name=f"Chat {ODD}").answer
        picture = {"mediaType": "image/png", "data": encoded(png())}
        assert session.run(call("read", path="missing"), {"text": "A picture."}, attachments=[picture]).answer
        assert session.run({"fail": [fault(400)]}, tag="refused").last["status"] == "FAILED"

        step = {"thinking": "Look first.", **call("ls")}
        assert self.session("chat", "globex").run(step, {"text": "Empty."}, modelId="gpt").answer
        second, body = self.session("second-user", user="user-2"), {"prompt": "Only once.", "modelId": "gpt"}
        run = Stream(second.post({"Idempotency-Key": "prompt-1"}, **body)).finish()
        self.facts["keyedPrompt"] = {"key": "prompt-1", "body": body, "runId": run.run_id}

    def uploads(self):
        session = self.session("uploads")
        session.upload("notes.txt", b"first\n")
        session.upload("data/bytes.bin", bytes(range(256)))
        session.upload("数据 🦉.txt", ODD.encode())
        session.upload("gone.txt", b"soon deleted\n")
        session.shell(
            r"printf '#!/bin/sh\necho ran\n' > run.sh; chmod 750 run.sh; ln -s notes.txt link; mkdir empty"
        )
        session.shell("echo second >> notes.txt")
        session.http.delete(url(session, "/files/gone.txt")).raise_for_status()

    def fork(self):
        """Forked under an Idempotency-Key, from before the last turn of `source`."""
        source = self.session("source")
        write = {"thinking": "A draft will do.", **call("write", path="draft.txt", content="one")}
        assert source.run(write, {"text": "Wrote one."}, systemPrompt="Be brief.").answer
        body = {"command": "fork", "commandArgs": {"entryId": head(source)}}
        assert source.run(call("write", path="draft.txt", content="two"), {"text": "Wrote two."}).answer
        ack = Stream(source.post({"Idempotency-Key": "fork-1"}, **body)).finish().last
        assert self.session(ack["forkSessionId"]).run({"text": "In the fork."}).answer
        self.facts["keyedFork"] = {"key": "fork-1", "body": body, "ack": ack}

    def branches(self):
        session = self.session("branches")
        assert session.run({"text": "The trunk."}).answer
        trunk = head(session)
        assert session.run(call("write", path="left.txt", content="left"), {"text": "Went left."}).answer
        assert session.command("navigate", entryId=trunk).last["applied"]
        assert session.run(call("write", path="right.txt", content="right"), {"text": "Went right."}).answer

    def compacted(self):
        session = self.session("compacted")
        assert session.run(call("write", path="early.txt", content="x"), {"text": "Summarised away."}).answer
        assert session.run({"text": "Kept."}).answer
        assert session.command("compact", keep=2).last["applied"]
        assert session.run({"text": "After the summary."}).answer

    def subagent(self):
        task = spawn(call("write", path="made.txt", content="by a subagent"), {"text": "Made it."})
        assert self.session("subagent").run(task, {"text": "Delegated."}).answer

    def aborted(self):
        session = self.session("aborted")
        stop(session, busy(session))

    def steered(self):
        session = self.session("steered")
        assert session.run({"text": "Idle now."}).answer
        assert session.command("steer", "A steer for the next run.").last["applied"]

    def deleted(self):
        """Only its audit rows and usage are left."""
        session = self.session("deleted")
        assert session.run({"text": "Soon gone."}).answer
        session.http.delete(url(session)).raise_for_status()

    def project(self):
        """The newest files are those of `project-newer`, but both the other sessions were updated later."""
        older, newer = self.session("project-older"), self.session("project-newer")
        assert older.run(call("write", path="plan.txt", content="older"), projectKey="project").answer
        assert newer.run(call("write", path="plan.txt", content="newer"), projectKey="project").answer
        assert older.run({"text": "Only talk."}).answer
        body = {"sessionId": "project-heir", "projectKey": "project"}
        older.http.post("/api/sessions", json=body).raise_for_status()

    def waiting(self):
        """One of two approvals is given. A follow-up and a steer wait behind the other."""
        session = self.session("waiting")
        calls = together(bash("echo first >> approved.txt"), bash("echo second >> approved.txt"))
        run = session.run({"thinking": "Ask first.", **calls}, {"text": "Approved."}, agent="careful")
        first, _ = waiting(run)
        assert respond(session, answer(first, "allow")).last["status"] == "WAITING"
        queue(session, {"text": "Followed up."})
        assert session.command("steer", "A steer behind the approval.").last["applied"]

    def crashed(self, held):
        """A run whose command is frozen, so that its call stays open. Run again, it takes a second."""
        steps = bash("echo before > log.txt"), bash("echo again >> log.txt; sleep 1")
        self.session("crashed", "globex", "user-2").start(*steps, {"text": "Resumed.", "usage": [700, 7]})

        def sleeper():
            with suppress(psutil.NoSuchProcess):
                children = psutil.Process(self.node.process.pid).children(recursive=True)
                return next((child for child in children if child.cmdline() == ["sleep", "1"]), None)

        process = eventually(sleeper, 30)
        process.suspend()
        held.callback(_kill, process)

    def half_made(self, held):
        """An upload to a new session, whose body never ends."""
        connection = held.enter_context(socket.create_connection(("127.0.0.1", self.node.port)))
        connection.sendall(
            "PUT /api/sessions/half-made/files/big.bin HTTP/1.1\r\nHost: localhost\r\nX-User-Id: user-1\r\n"
            f"Authorization: Bearer {self.keys['acme']}\r\nContent-Length: 1000\r\n\r\nthe start".encode()
        )
        eventually(lambda: self.cluster.redis.admin.exists(self.cluster.lease_key(self.session("half-made"))))

    def unsent(self):
        """A run that ends while Redis is away, so that its ending stays in the outbox."""
        session = self.session("unsent")
        run = self.cluster.held_run(session, {"text": "Never announced."})
        self.cluster.redis.kill()
        self.cluster.model.restore()
        eventually(lambda: session.get(f"/api/runs/{run.run_id}")["status"] == "COMPLETED", 30)

    def play(self, held):
        self.chat()
        self.uploads()
        self.fork()
        self.branches()
        self.compacted()
        self.subagent()
        self.aborted()
        self.steered()
        self.deleted()
        self.project()
        self.waiting()
        self.crashed(held)
        self.half_made(held)
        self.unsent()  # last, because it takes Redis away

    def ask(self, caller, url):
        response = caller.http.get(url)
        assert response.status_code in (200, 404), (url, response.text)
        assert "x-next-cursor" not in response.headers, url
        asked = {"tenant": caller.tenant, "user": caller.user, "url": url}
        self.answers.append({**asked, "status": response.status_code, "body": body_of(response)})
        return self.answers[-1]["body"]

    def ask_everything(self):
        for tenant in ("acme", "globex"):
            for user in ("user-1", "user-2"):
                caller = self.session(None, tenant, user)
                for session in self.ask(caller, "/api/sessions"):
                    self.ask_about(caller, f"/api/sessions/{session['id']}")
            admin = self.session(None, tenant)
            self.ask(admin, "/api/audit?limit=1000")
            for by in ("", "?by=user", "?by=model", "?by=user,model"):
                self.ask(admin, f"/api/usage{by}")
        for rest in ("?projectKey=project", "/deleted", "/half-made", "/second-user", "/crashed"):
            self.ask(self.session(), f"/api/sessions{rest}")

    def ask_about(self, caller, session):
        self.ask(caller, session)
        self.ask(caller, f"{session}/entries")
        tree = self.ask(caller, f"{session}/entries?tree=true")
        for entry in tree:
            if entry["toolName"] == "subagent_spawn":
                self.ask(caller, f"{session}/entries?subagentId={json.loads(entry['text'])['subagentId']}")
        for run in self.ask(caller, f"{session}/runs"):
            self.ask(caller, f"/api/runs/{run['id']}")
        for at in ("", *(f"?entryId={entry['id']}" for entry in tree if entry["files"])):
            self.ask(caller, f"{session}/workspace.tar.gz{at}")
            for file in self.ask(caller, f"{session}/files{at}"):
                if file["type"] == "file":
                    self.ask(caller, f"{session}/files/{quote(file['path'])}{at}")


def _kill(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()


def create_keys(folder, env):
    def create(*options):
        argv = [*DELPHI, "keys", "create", "--tenant", *options]
        done = subprocess.run(argv, cwd=folder, env=clean_environment(**env), capture_output=True, check=True)
        return done.stdout.decode().strip()

    return {
        "acme": create("acme", "--admin"),
        "globex": create("globex", "--admin"),
        "member": create("acme", "--user", "user-2"),
    }


def dump(database):
    collections = {
        name: {"indexes": list(database[name].list_indexes()), "documents": list(database[name].find())}
        for name in sorted(database.list_collection_names())
    }
    return json_util.dumps(collections, json_options=json_util.CANONICAL_JSON_OPTIONS, indent=1).encode()


def pack(data_dir):
    """The snapshots and SQLite's files, without their owner's name."""

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    path = data_dir / "files.tar"
    with tarfile.open(path, "w") as tar:
        for name in ("snapshots", "delphi.db", "delphi.db-wal"):
            if (data_dir / name).exists():
                tar.add(data_dir / name, name, filter=anonymous)
    return path.read_bytes()


def record(store):
    """The fixture's files, by name."""
    with ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory()))
        data_dir = folder / "data"
        (data_dir / "snapshots").mkdir(parents=True)
        model = start_model(folder)
        held.callback(model.kill)
        env = {"PI_DATA_DIR": str(data_dir), "PI_AUTH": "keys", "PI_NODE_ID": "node-1"}
        if store == "mongodb":
            uri = dotenv_values(ENV_FILE)["MONGODB_URI"]
            database = held.enter_context(new_database(uri))
            bucket = (data_dir / "snapshots").as_uri()
            env |= {"MONGODB_URI": f"{uri}/{database.name}", "PI_WORKSPACE_BUCKET": bucket}
        cluster = held.enter_context(Cluster(folder, model, settings=SETTINGS))
        keys = create_keys(folder, cluster.env | env)
        (folder / "sitecustomize.py").write_text(LONG_LIVES)
        node = cluster.join(**env, PYTHONPATH=f"{folder}:{ROOT / 'src'}")
        assert "sitecustomize" not in node.log.read_text(), "LONG_LIVES does not fit this version"

        recording = Recording(cluster, node, keys)
        recording.play(held)
        recording.ask_everything()
        node.kill()
        while open_streams:
            open_streams.pop().close()
        assert cluster.tracebacks() == []

        files = {
            "facts.json": json.dumps(recording.facts, indent=2).encode() + b"\n",
            "answers.json.gz": json.dumps(recording.answers, indent=1).encode(),
            "files.tar.gz": pack(data_dir),
        }
        if store == "mongodb":
            files["mongodb.json.gz"] = dump(database)
        for name, content in files.items():
            for local in (folder, ROOT, "127.0.0.1"):
                assert str(local).encode() not in content, f"{name} holds {local}"
        return files


def main():
    folders = {store: Fixture(FORMAT, store).folder for store in STORES}
    if any(folder.exists() for folder in folders.values()):
        sys.exit(f"Format {FORMAT} is recorded already. What a released version wrote must stay as it is.")
    recorded = {store: record(store) for store in STORES}
    for store, files in recorded.items():
        folders[store].mkdir(parents=True)
        for name, content in files.items():
            packed = gzip.compress(content, mtime=0) if name.endswith(".gz") else content
            (folders[store] / name).write_bytes(packed)
            print(f"{FORMAT}/{store}/{name}: {len(packed):,} bytes")


if __name__ == "__main__":
    main()
