"""A client as the docs advise: it retries under an Idempotency-Key, and reads on from its cursor."""

import random
import time
from concurrent.futures import wait
from contextlib import closing, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace

import httpx

from tests.support.api import LAST, TLS, Stream, bash, call, pool, script

ROUNDS = 5
PATIENCE_SECONDS = 90  # for one request, over all its attempts
SILENCE_SECONDS = 3  # after which a client takes its node for frozen


class Stuck(Exception):
    pass


@dataclass
class Prompt:
    text: str
    answer: str
    effects: list[str]  # a line that each step adds to the workspace's log, or to the MCP server's
    run_id: str | None = None
    events: list[dict] = field(default_factory=list)
    abort_applied: bool | None = None  # None: no abort was sent
    refused_when_idle: bool = False
    connections: int = 0


class Conversation:
    """One session: rounds of a prompt with follow-ups, steers and aborts, while a watcher reads it all."""

    def __init__(self, faults, number, choices):
        self.id, self.prompts, self.steers, self.watched, self.stuck = f"talk-{number}", [], [], [], None
        self._faults, self._number, self._choices, self._over = faults, number, choices, False

    def hold(self):
        headers = {"X-Tenant-Id": "acme", "X-User-Id": "user-1"}
        with httpx.Client(
            headers=headers, timeout=SILENCE_SECONDS, trust_env=False, verify=TLS
        ) as self._http:
            watcher = pool.submit(self._watch)
            try:
                for _ in range(ROUNDS):
                    self._round()
                self._read(*self._submit(steps=0))  # takes the steers that came too late for their run
                wait([watcher], SILENCE_SECONDS)
            except Stuck as error:
                self.stuck = str(error)
            finally:
                self._over = True
                watcher.result()

    def read_store(self):
        headers = {"X-Tenant-Id": "acme", "X-User-Id": "user-1"}
        url = f"{random.choice(self._faults.nodes).url}/api/sessions/{self.id}"
        with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False, verify=TLS) as http:
            log = http.get("/files/log")
            return SimpleNamespace(
                runs=http.get("/runs").raise_for_status().json(),
                entries=http.get("/entries").raise_for_status().json(),
                tree=http.get("/entries?tree=true").raise_for_status().json(),
                log=[] if log.status_code == 404 else log.raise_for_status().text.splitlines(),
            )

    def _round(self):
        choose, reading, first = self._choices, [], len(self.prompts)
        for mode in ["REJECT"] + ["FOLLOWUP"] * choose.choice([0, 0, 1, 2]):
            reading.append(pool.submit(self._read, *self._submit(choose.randint(1, 3), mode)))
        for _ in range(choose.choice([0, 1, 2])):
            time.sleep(choose.uniform(0, 0.7))
            text = f"steer {self._number}-{len(self.steers)}"
            self._command(text, command="steer", prompt=text)
            self.steers.append(text)
        if choose.random() < 0.2:
            time.sleep(choose.uniform(0, 0.7))
            victim = choose.choice(self.prompts[first:])
            victim.abort_applied = False
            ack = self._command(
                f"abort {victim.run_id}", command="abort", commandArgs={"runId": victim.run_id}
            )
            victim.abort_applied = ack["applied"]
        for each in reading:
            each.result()

    def _compose(self, count):
        choose, name, steps, effects = self._choices, self._number * 100 + len(self.prompts), [], []
        for number in range(name * 10, name * 10 + count):
            outside = choose.random() < 0.15
            effects.append(f"delete {number}" if outside else f"line {number}")
            command = f"echo line {number} >> log; sleep {choose.uniform(0, 0.3):.2f}"
            step = call("crm_delete", id=number) if outside else bash(command)
            steps.append({"words": choose.randint(1, 12), "gap": 0.02, **step})
        answer = f"done {name}"
        return Prompt(script(*steps, {"text": answer}), answer, effects)

    def _submit(self, steps, mode="REJECT"):
        """Returns once the run is accepted, with the stream that said so."""
        prompt, calm = self._compose(steps), self._faults.calm()
        for attempt, url in enumerate(self._attempts(f"{prompt.answer!r} was never accepted")):
            with suppress(httpx.TransportError):
                stream = self._post(url, prompt.answer, prompt=prompt.text, queueMode=mode, agent="worker")
                if not stream or not (event := next(stream.unread, None)):
                    continue
                if event["name"] != "quota_rejected":
                    prompt.run_id, prompt.events = event["runId"], [event]
                    self.prompts.append(prompt)
                    return prompt, stream
                stream.close()
                # A repeat may find the session held by an earlier attempt.
                prompt.refused_when_idle |= not attempt and calm and self._faults.calm()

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
                return
            stream = None

    def _watch(self):
        while not self._over:
            with suppress(httpx.TransportError):
                url = random.choice(self._faults.nodes).url
                if self.prompts and (stream := self._follow(url, self.watched)):
                    with closing(stream):
                        for event in stream.unread:
                            self.watched.append(event)
                            if event["name"] in LAST and not self._is_before_the_end(event):
                                return
            time.sleep(0.05)

    def _is_before_the_end(self, event):
        last = self.prompts[-1]
        return last.effects or event["runId"] != last.run_id

    def _attempts(self, complaint):
        """The nodes to try. Which are tried depends on timing, so the seed has no say in it."""
        deadline = time.monotonic() + PATIENCE_SECONDS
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
        """None for a 503, which is the only error that a fault may cause."""
        response = self._http.send(self._http.build_request(*request, **options), stream=True)
        if response.status_code == 200:
            return Stream(response)
        response.read()
        if response.status_code != 503:
            raise Stuck(f"{request} {options} gave {response.status_code} {response.text}")
        return None
