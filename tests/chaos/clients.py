"""A client as the docs advise: it retries under an Idempotency-Key, and reads on from its cursor."""

import random
import threading
import time
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import httpx

from tests.support.api import LAST, TLS, Stream, bash, call, pool, script

ROUNDS = 5
REQUEST_TIMEOUT = 90  # for one request, over all its attempts
SILENCE_SECONDS = 3  # after which a client takes its node for frozen
CATCH_UP_SECONDS = 30  # for the watcher, after the last run


class Stuck(Exception):
    pass


class Answer(NamedTuple):
    status: int | None  # None: the connection failed, or nothing came in time
    code: str | None  # of an error
    began: float
    ended: float

    @classmethod
    def of(cls, response, began):
        if response is None:
            return cls(None, None, began, time.time())
        is_json = response.headers.get("content-type", "").startswith("application/json")
        code = response.json().get("error") if response.is_error and is_json else None
        return cls(response.status_code, code, began, time.time())


@dataclass
class Prompt:
    text: str
    answer: str
    effects: list[str]  # a line that each step adds to the workspace's log, or to the MCP server's
    mode: str = "REJECT"
    run_id: str | None = None
    events: list[dict] = field(default_factory=list)
    abort_applied: bool | None = None  # None: no abort was sent
    interrupted: bool = False  # an INTERRUPT was sent while it may have been active
    refused_when_idle: bool = False
    connections: int = 0

    @property
    def lost_its_files(self):
        return self.events[-1]["data"].get("failureType") == "WORKSPACE_SNAPSHOT_FAILED"


@dataclass
class Steer:
    text: str
    mode: str = "STEER"


class Conversation:
    """One user's session: rounds of prompts, steers, aborts and interrupts, while a watcher reads it all.

    Its id is also the user's, and the tag of its requests to the model.
    """

    def __init__(self, faults, number, choices):
        self.id, self.watched, self.stuck = f"talk-{number}", [], None
        self.accepted = []  # prompts and steers; each is acknowledged before the next is sent
        self.watcher_connections, self.refusals = 0, []
        self._faults, self._number, self._choices = faults, number, choices
        self._headers = {"X-Tenant-Id": "acme", "X-User-Id": self.id}
        self._all_ended, self._over = threading.Event(), False

    @property
    def prompts(self):
        return [each for each in self.accepted if isinstance(each, Prompt)]

    @property
    def steers(self):
        return [each.text for each in self.accepted if isinstance(each, Steer)]

    def hold(self):
        with httpx.Client(
            headers=self._headers, timeout=SILENCE_SECONDS, trust_env=False, verify=TLS
        ) as self._http:
            watcher = pool.submit(self._watch)
            try:
                for _ in range(ROUNDS):
                    self._round()
                self._read(*self._submit(steps=0))  # takes the steers that came too late for their run
                self._all_ended.set()
                wait([watcher], CATCH_UP_SECONDS)
            except Stuck as error:
                self.stuck = str(error)
            finally:
                self._over = True
                watcher.result()

    def read_store(self):
        url = random.choice(self._faults.nodes).url
        with httpx.Client(
            base_url=url, headers=self._headers, timeout=60, trust_env=False, verify=TLS
        ) as http:

            def get(path):
                return http.get(path).raise_for_status().json()

            session = f"/api/sessions/{self.id}"
            log = http.get(f"{session}/files/log")
            return SimpleNamespace(
                runs=get(f"{session}/runs"),
                entries=get(f"{session}/entries"),
                tree=get(f"{session}/entries?tree=true"),
                log=[] if log.status_code == 404 else log.raise_for_status().text.splitlines(),
                usage=[day for day in get("/api/usage?by=user") if day["userId"] == self.id],
            )

    def _round(self):
        choose, first, reading = self._choices, len(self.prompts), set()

        def submit(mode):
            reading.add(pool.submit(self._read, *self._submit(choose.randint(1, 3), mode)))

        submit("REJECT")
        sends = ["FOLLOWUP"] * choose.choice([0, 0, 1, 2]) + ["STEER"] * choose.choice([0, 1, 2])
        choose.shuffle(sends)
        for mode in sends:
            if mode == "STEER":
                time.sleep(choose.uniform(0, 0.7))
                self._steer()
            else:
                submit(mode)
        if stop := choose.choices([None, "abort", "interrupt"], [0.65, 0.2, 0.15])[0]:
            time.sleep(choose.uniform(0, 0.5))
            if choose.random() < 0.7:
                self._steer()  # with no pause after it, so that it is mostly still pending at the stop
            if stop == "abort":
                self._abort(choose.choice(self.prompts[first:]))
            else:
                for prompt in self.prompts[first:]:
                    prompt.interrupted = not any(event["name"] in LAST for event in prompt.events)
                submit("INTERRUPT")
        while reading:
            ended, _ = wait(reading, return_when=FIRST_COMPLETED)
            reading -= ended
            prompts = [each.result() for each in ended]
            if reading and any(prompt.lost_its_files for prompt in prompts):
                submit("FOLLOWUP")  # the queued runs now wait until a caller starts another

    def _steer(self):
        text = f"steer {self._number}-{len(self.steers)}"
        self._command(text, command="steer", prompt=text)
        self.accepted.append(Steer(text))

    def _abort(self, victim):
        victim.abort_applied = False
        ack = self._command(f"abort {victim.run_id}", command="abort", commandArgs={"runId": victim.run_id})
        victim.abort_applied = ack["applied"]

    def _compose(self, count, mode):
        choose, name, steps, effects = self._choices, self._number * 100 + len(self.prompts), [], []
        for number in range(name * 10, name * 10 + count):
            outside = choose.random() < 0.15
            effects.append(f"delete {number}" if outside else f"line {number}")
            command = f"echo line {number} >> log && sleep {choose.uniform(0, 0.3):.2f}"
            step = call("crm_delete", id=number) if outside else bash(command)
            steps.append({"words": choose.randint(1, 12), "gap": 0.02, "usage": self._usage(), **step})
        answer = f"done {name}"
        steps.append({"text": answer, "usage": self._usage()})
        return Prompt(script(*steps, tag=self.id), answer, effects, mode)

    def _usage(self):
        """More than the server would estimate, so that a reply that is cut never counts above this."""
        return [self._choices.randint(50_000, 90_000), self._choices.randint(500, 900)]

    def _submit(self, steps, mode="REJECT"):
        """Returns once the run is accepted, with the stream that said so."""
        prompt, calm = self._compose(steps, mode), self._faults.history.calm()
        for attempt, url in enumerate(self._attempts(f"{prompt.answer!r} was never accepted")):
            with suppress(httpx.TransportError):
                stream = self._post(url, prompt.answer, prompt=prompt.text, queueMode=mode, agent="worker")
                if not stream or not (event := next(stream.unread, None)):
                    continue
                if event["name"] != "quota_rejected":
                    prompt.run_id, prompt.events = event["runId"], [event]
                    self.accepted.append(prompt)
                    return prompt, stream
                stream.close()
                # A repeat may find the session held by an earlier attempt.
                prompt.refused_when_idle |= not attempt and calm and self._faults.history.calm()

    def _command(self, key, **body):
        for url in self._attempts(f"{key} was never acknowledged"):
            with suppress(httpx.TransportError):
                if (stream := self._post(url, key, **body)) and list(stream.unread):
                    assert stream.names == ["ack"], stream.events
                    return stream.last

    def _read(self, prompt, stream):
        """Reads to the last event. It also hangs up now and then, for no reason."""
        events = prompt.events
        for url in self._attempts(f"{prompt.run_id} never ended"):
            with suppress(httpx.TransportError):
                if stream := stream or self._follow(url, events, runId=prompt.run_id):
                    prompt.connections += 1
                    with closing(stream):
                        for event in stream.unread:
                            events.append(event)
                            if event["name"] not in LAST and random.random() < 0.03:
                                break
            if any(event["name"] in LAST for event in events):
                return prompt
            stream = None

    def _watch(self):
        """Reads the whole session. Now and then it hangs up, and may stay away while runs come and go."""
        while not self._over and not self._watcher_is_done():
            with suppress(httpx.TransportError):
                url = random.choice(self._faults.nodes).url
                if self.prompts and (stream := self._follow(url, self.watched)):
                    self.watcher_connections += 1
                    with closing(stream):
                        for event in stream.unread:
                            self.watched.append(event)
                            if self._watcher_is_done():
                                return
                            if random.random() < (0.3 if event["name"] in LAST else 0.02):
                                break
                    self._all_ended.wait(random.choice([0, random.uniform(0, 4)]))
            time.sleep(0.05)

    def _watcher_is_done(self):
        """Whether it has seen the last run end, or has only a `resync` left when all runs have ended."""
        if not self.watched:
            return False
        event, last = self.watched[-1], self.prompts[-1]
        if event["name"] == "resync":
            return self._all_ended.is_set()
        return event["name"] in LAST and not last.effects and event["runId"] == last.run_id

    def _attempts(self, complaint):
        """The nodes to try. Which are tried depends on timing, so the seed has no say in it."""
        deadline = time.monotonic() + REQUEST_TIMEOUT
        while time.monotonic() < deadline and not self._faults.stopped:
            yield random.choice(self._faults.nodes).url
            time.sleep(0.05)
        raise Stuck(complaint)

    def _post(self, url, key, **body):
        body, headers = {"sessionId": self.id, **body}, {"Idempotency-Key": key}
        return self._open("POST", f"{url}/api/chat/stream", json=body, headers=headers)

    def _follow(self, url, seen, **query):
        cursor = next(({"Last-Event-ID": event["id"]} for event in reversed(seen) if event["id"]), {})
        return self._open(
            "GET", f"{url}/api/chat/events", params={"sessionId": self.id, **query}, headers=cursor
        )

    def _open(self, *request, **options):
        """None for a 503 or a 413, the errors that a fault may cause. Whether one did is checked later."""
        began = time.time()
        response = self._http.send(self._http.build_request(*request, **options), stream=True)
        if response.status_code == 200:
            return Stream(response)
        response.read()
        if response.status_code not in (413, 503):
            raise Stuck(f"{request} {options} gave {response.status_code} {response.text}")
        self.refusals.append(Answer.of(response, began))
        return None
