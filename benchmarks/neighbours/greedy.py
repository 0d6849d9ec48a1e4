"""The greedy tenant. It stays within the default quotas where it can, and does every kind of harm at once."""

import asyncio
import itertools
import random
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import aiohttp
import orjson

from benchmarks.neighbours.client import ERROR_RESULT, JSON, Refused, pieces
from benchmarks.wide import inputs
from tests.support.api import bash

SERVED = "served"
PAUSE_SECONDS = 1  # after a refusal
SHORTEST_ROUND_SECONDS = 0.25
HOLD_SECONDS = 40  # for a stalled connection, unless the server closes it sooner
# Stalled transfers take all the memory that the tenant may have. They come in waves, or its other large
# requests would only ever be refused.
WAVE_SECONDS, LULL_SECONDS = 45, 15
PROMPTS, READERS = 300, 20
FAILURES = Refused, aiohttp.ClientError, OSError

# Each level doubles the work of a validator that follows every reference.
NESTED_SCHEMA = {
    "type": "object",
    "properties": {"value": {"$ref": "#/$defs/0"}},
    "$defs": {
        **{str(level): {"allOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(20)},
        "20": {"type": "integer"},
    },
}
# 50 files, each with a few bytes every 512 KB: 2.6 GB long, and 20 MB on disk.
SCATTER = """perl -e 'for $name (1..50) {
    open F, ">$name"; for (1..100) { seek F, $_ << 19, 0; print F "$name $_" } close F or die
}'"""


class Kind(NamedTuple):
    name: str
    at_once: int
    round: Callable
    verdicts: tuple[str, ...] = ()  # refusals that show that the server has looked at the input itself
    in_waves: bool = False


class Greedy:
    def __init__(self, client):
        self._client, self._rng, self._numbers = client, random.Random(1), itertools.count()
        self._piles = defaultdict(deque)  # sessions that are kept for the space that they take
        self.outcomes = defaultdict(Counter)  # by kind
        self._csv = b"".join(b"%d,%.6f,customer %d\n" % self._row(number) for number in range(740_000))
        self._archive = inputs.archive(
            {f"node_modules/p{n // 20}/f{n}.js": b"x%d" % n for n in range(10_000)}
        )
        self._brackets = b'{"prompt":"hi","outputSchema":{"enum":[' + b"[]," * 4_000_000 + b"[]]}}"
        self._unfinished = b'{"prompt":"' + b"x" * 10_500_000
        self._prompt = orjson.dumps(inputs.text(self._rng, 490_000))
        self.kinds = [
            Kind("edits of a 23 MB CSV", 1, self.edit_csv),
            Kind("rewrites of 20 MB of random bytes", 1, self.rewrite),
            Kind("runs that keep 450 MB in /tmp", 5, self.keep_memory),
            Kind("workspaces of 150 MB", 1, self.fill_cache),
            Kind("archives of 10,000 files", 32, self.upload_archive),
            Kind("unread downloads", 100, self.stall_download, in_waves=True),
            Kind("unfinished bodies", 40, self.stall_body, in_waves=True),
            Kind("stalled SSE readers", READERS, self.stall_events),
            Kind("replies of 300 KB, for those readers", 1, self.reply_at_length),
            Kind("idle sockets", 600, self.sit_idle),
            Kind("12 calls under nested `$ref`s", 1, self.call_nested_schema, ("400",)),
            Kind("aborts of 2,800 calls", 1, self.abort_many_calls),
            Kind("12 MB bodies of `[]`", 1, self.send_brackets, ("400", "413")),
            Kind("sessions with 500 KB system prompts", 1, self.replace_prompt),
            Kind("listings of those sessions", 1, self.list_sessions),
            Kind("scattered sparse files", 1, self.scatter, (ERROR_RESULT,)),
            Kind("reads of a name with a line break", 1, self.read_odd_name, ("404",)),
        ]

    def _row(self, number):
        return number, self._rng.uniform(0, 1000), self._rng.randrange(10_000)

    def ran(self, kind):
        return any(outcome.startswith((SERVED, *kind.verdicts)) for outcome in self.outcomes[kind.name])

    async def set_up(self):
        """Stores what the kinds need, while the disk still has room."""
        client = self._client
        for session in "csv-0", "csv-1":
            await client.upload(session, "files/data.csv", self._csv)
        await client.upload("download", "files/big", self._rng.randbytes(30 << 20))
        await client.run("odd", bash("echo text > 'line\nbreak'"))
        await self._long_reply()
        for _ in range(PROMPTS):
            await self._add_prompt()

    async def work(self, seconds):
        """Repeats each kind's round for this long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
                for kind in self.kinds:
                    for _ in range(kind.at_once):
                        repeat = self._repeat_in_waves if kind.in_waves else self._repeat
                        group.create_task(repeat(kind, int(seconds / SHORTEST_ROUND_SECONDS)))

    async def _repeat_in_waves(self, kind, most_rounds):
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._repeat(kind, most_rounds), WAVE_SECONDS)
            await asyncio.sleep(LULL_SECONDS)

    async def _repeat(self, kind, most_rounds):
        outcomes, session = self.outcomes[kind.name], self._new_session()

        def served():
            outcomes[SERVED] += 1

        await asyncio.sleep(self._rng.random())
        for _ in range(most_rounds):
            began = time.monotonic()
            try:
                await kind.round(session, served)
            except FAILURES as error:
                outcomes[_cause(error)] += 1
                await asyncio.sleep(PAUSE_SECONDS)
            await asyncio.sleep(began + SHORTEST_ROUND_SECONDS - time.monotonic())

    # A round gets a session id of its worker's own, and calls `served` once the server has taken the load.

    async def edit_csv(self, _, served):
        line = self._rng.randrange(1, 700_000)
        await self._client.run(f"csv-{line % 2}", bash(f"sed -i '{line}i 0,0,inserted' data.csv"))
        served()

    async def rewrite(self, _, served):
        await self._pile_up("history", *[bash("head -c 20M /dev/urandom > out.bin")] * 5)
        served()

    async def fill_cache(self, _, served):
        await self._pile_up("cache", bash("yes | head -c 150M > big"))
        served()

    async def keep_memory(self, session, served):
        await self._client.run(session, bash("head -c 450M /dev/zero > /tmp/a"), {"wait": 15, "text": "ok"})
        served()

    async def upload_archive(self, session, served):
        await self._client.upload(session, "workspace.tar.gz", self._archive)
        served()

    async def stall_download(self, _, served):
        await self._stall_reading("/api/sessions/download/files/big", served)

    async def stall_events(self, _, served):
        await self._stall_reading("/api/chat/events?sessionId=loud", served)

    async def reply_at_length(self, _, served):
        await self._long_reply()
        served()
        await asyncio.sleep(HOLD_SECONDS)  # one for each round of the readers

    async def stall_body(self, _, served):
        async def send():
            with suppress(OSError):  # the answer says why
                await connection.send(self._unfinished)
                served()

        with self._client.socket() as connection:
            await connection.ask("POST", "/api/runs", JSON | {"Content-Length": 12_000_000})
            sending = asyncio.create_task(send())
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(connection.answer(), HOLD_SECONDS)
            finally:
                sending.cancel()
                await asyncio.wait([sending])

    async def sit_idle(self, _, served):
        with self._client.socket() as connection:
            await connection.open()
            if await connection.hold(1):
                raise Refused("dropped")
            served()
            await _hold(connection)

    async def call_nested_schema(self, _, served):
        tools = [{"name": "check", "inputSchema": NESTED_SCHEMA}]
        calls = [{"name": "check", "args": {"value": number}} for number in range(12)]
        await self._run_and_delete(served, {"tools": calls}, tools=tools, errors_are_fine=True)

    async def abort_many_calls(self, _, served):
        calls = [{"name": "ls"}] * 2800
        await self._run_and_delete(served, {"tools": calls}, abort_at="tool_started", errors_are_fine=True)

    async def scatter(self, _, served):
        await self._run_and_delete(served, bash(SCATTER))

    async def send_brackets(self, _, served):
        headers = JSON | {"Content-Length": str(len(self._brackets))}
        await self._client.request("POST", "/api/runs", data=pieces(self._brackets), headers=headers)
        served()

    async def replace_prompt(self, _, served):
        await self._add_prompt()
        served()
        await self._delete(self._piles["prompts"].popleft())

    async def list_sessions(self, _, served):
        await self._client.request("GET", "/api/sessions?limit=1000")
        served()

    async def read_odd_name(self, _, served):
        await self._client.request("GET", "/api/sessions/odd/files")
        await self._client.request("GET", "/api/sessions/odd/files/line%0Abreak")
        served()

    def _new_session(self):
        return f"session-{next(self._numbers)}"

    async def _long_reply(self):
        await self._client.run("loud", {"text": "word ", "repeat": 60_000})

    async def _add_prompt(self):
        session = self._new_session()
        # Each prompt is different, so that the server cannot store them as one.
        body = b'{"sessionId":"%b","systemPrompt":"%b %b}' % (*[session.encode()] * 2, self._prompt[1:])
        await self._client.request("POST", "/api/sessions", data=body, headers=JSON)
        self._piles["prompts"].append(session)

    async def _stall_reading(self, path, served):
        with self._client.socket() as connection:
            await connection.ask("GET", path)
            await connection.answer()
            served()
            await _hold(connection)

    async def _pile_up(self, name, *steps):
        """Runs in a new session, and keeps it. A third of the refusals delete one, to make room again."""
        pile, session = self._piles[name], self._new_session()
        try:
            await self._client.run(session, *steps)
        except Refused as refusal:
            if not str(refusal)[0].isdigit():  # after an HTTP error there is no session
                pile.append(session)
            if self._rng.random() < 1 / 3 and pile:
                await self._delete(pile.popleft())
            raise
        pile.append(session)

    async def _run_and_delete(self, served, step, **options):
        session = self._new_session()
        try:
            await self._client.run(session, step, **options)
        except Refused:
            await self._delete(session)
            raise
        served()
        await self._delete(session)

    async def _delete(self, session):
        outcome = SERVED
        try:
            await self._client.delete(session)
        except FAILURES as error:
            outcome = _cause(error)
        self.outcomes["deletions"][outcome] += 1


async def _hold(connection):
    if await connection.hold(HOLD_SECONDS):
        raise Refused("closed later")


def _cause(error):
    if isinstance(error, Refused):
        return str(error)
    return "no answer" if isinstance(error, TimeoutError) else "dropped"
