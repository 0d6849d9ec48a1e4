"""What runs beside the conversations: uploads, questions about liveness, and new work after the faults."""

import hashlib
import itertools
import random
import time
from contextlib import suppress
from typing import NamedTuple

import httpx

from tests.chaos.clients import SILENCE_SECONDS, Answer
from tests.support.api import TLS, Session

UPLOADS_PER_SESSION = 20
UPLOAD_TIMEOUT = 15  # longer than any pause, so that the answer to a paused request is seen


class Upload(NamedTuple):
    session: str
    path: str
    digest: str
    answer: Answer


class Probe(NamedTuple):
    node: int
    answer: Answer


class Uploader:
    """Sends each file once, under a name of its own, so that each answer can be held against the store."""

    def __init__(self, faults, name, choices):
        self._faults, self._name, self._choices = faults, name, choices
        self.uploads = []

    def work(self, until):
        with self._client() as http:
            for number in itertools.takewhile(lambda _: not until.is_set(), itertools.count()):
                session, path = f"{self._name}-{number // UPLOADS_PER_SESSION}", f"file-{number}"
                content = self._choices.randbytes(self._choices.choice([5, 3000, 300_000]))
                answer = _ask(http, "PUT", f"{self._files(session)}/{path}", content=content)
                self.uploads.append(Upload(session, path, _digest(content), answer))
                until.wait(self._choices.uniform(0.2, 0.8))

    def read_store(self):
        """The digest of each file, or the status that its download gave, by session and path."""
        stored = {}
        with self._client() as http:
            for upload in self.uploads:
                response = http.get(f"{self._files(upload.session)}/{upload.path}")
                found = _digest(response.content) if response.is_success else response.status_code
                stored[upload.session, upload.path] = found
        return stored

    def _files(self, session):
        return f"{random.choice(self._faults.nodes).url}/api/sessions/{session}/files"

    def _client(self):
        headers = {"X-Tenant-Id": "acme", "X-User-Id": self._name}
        return httpx.Client(headers=headers, timeout=UPLOAD_TIMEOUT, trust_env=False, verify=TLS)


def probe_liveness(faults, node, until):
    """Asks on a new connection each time, as an orchestrator does."""
    probes, headers = [], {"Connection": "close"}
    with httpx.Client(headers=headers, timeout=SILENCE_SECONDS, trust_env=False, verify=TLS) as http:
        while not until.wait(0.3):
            probes.append(
                Probe(node, _ask(http, "GET", f"{faults.nodes[node].url}/actuator/health/liveness"))
            )
    return probes


def try_new_work(node):
    """What a command reads from a new upload. With a node that has recovered, that is "again"."""
    session = Session(node, user="latecomer")
    try:
        session.upload("word", "again")
        return session.shell("cp word copy && cat copy").strip()
    except (AssertionError, IndexError, httpx.HTTPError) as error:
        return repr(error)


def _ask(http, method, url, **options):
    began, response = time.time(), None
    with suppress(httpx.TransportError):
        response = http.request(method, url, **options)
    return Answer.of(response, began)


def _digest(content):
    return hashlib.sha256(content).hexdigest()
