"""Fills a data directory through the store and the workspaces, before the server starts."""

import asyncio
import random
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import date, timedelta

from benchmarks.wide import inputs
from benchmarks.wide.bench import TENANT, USER
from delphi_agent.data import now_ms
from delphi_agent.llm.messages import AssistantMessage, Text, ToolCall, ToolResult, UserMessage
from delphi_agent.runtime.sessions.entries import add_at_head
from delphi_agent.settings.schema import Settings
from delphi_agent.store.base import Write
from delphi_agent.store.records import AuditRow, Options, Session, UsageRow
from delphi_agent.store.sqlite import SqliteStore
from delphi_agent.workspace.workspaces import Workspaces

FIRST_DAY, DAYS = date(2025, 1, 1), 250
FIRST_MS = 1_735_689_600_000
LIMIT = 1 << 30
BATCH = 10_000


@asynccontextmanager
async def _opened(part):
    await part.open()
    try:
        yield part
    finally:
        await part.close()


def _store(bench):
    return _opened(SqliteStore(bench.data / "delphi.db"))


def _session(id, at, **more):
    return Session(tenant=TENANT, id=id, key=f"s_{id}", user_id=USER, created_at=at, updated_at=at, **more)


async def _body(content):
    yield content


async def conversation(bench, id, count):
    """A coding session of `count` entries, in turns of ten, in a repository with a file for each turn.

    Each turn reads three files and writes its number to progress.txt, so it has a snapshot of its own.
    """
    rng, session, entries = random.Random(count), _session(id, now_ms()), []
    files = inputs.repository(count // 10)

    def add(message):
        entries.append(add_at_head(session, type="message", message=message))

    def call(name, **arguments):
        block = ToolCall(id=f"call_{len(entries)}", name=name, arguments=arguments)
        add(AssistantMessage(content=[Text(text=inputs.text(rng, 80)), block], stop_reason="toolUse"))
        return lambda text: add(ToolResult(tool_call_id=block.id, tool_name=name, content=[Text(text=text)]))

    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(_store(bench))
        workspaces = await stack.enter_async_context(_opened(Workspaces(Settings(data_dir=bench.data), None)))
        snapshot = await workspaces.replace(session.key, None, _body(inputs.archive(files)), LIMIT)
        session.snapshot = snapshot.id
        for turn in range(count // 10):
            add(UserMessage.of(inputs.text(rng, 200)))
            for path in rng.choices(list(files), k=3):
                call("read", path=path)(files[path].decode()[:800])
            answer = call("write", path="progress.txt", content=str(turn))
            snapshot = await workspaces.put(
                session.key, snapshot.id, "progress.txt", _body(b"%d" % turn), LIMIT
            )
            session.snapshot = snapshot.id
            answer("Wrote progress.txt")
            add(AssistantMessage(content=[Text(text=inputs.text(rng, 500))]))
        assert await store.commit(Write(session, entries))
    return [entry.id for entry in entries]


async def sessions(bench, count):
    """Their ids, the newest first. Every tenth is in the project `shop`."""
    rng = random.Random(count)
    made = [
        _session(
            f"chat-{rng.getrandbits(64):x}",
            FIRST_MS + 60_000 * number,
            project_key=None if number % 10 else "shop",
            options=Options(name=inputs.text(rng, 40)),
        )
        for number in range(count)
    ]
    async with _store(bench) as store:
        assert all(await asyncio.gather(*(store.commit(Write(session)) for session in made)))
    return [session.id for session in reversed(made)]


async def audit(bench, count):
    """Rows numbered from 0, spread evenly over DAYS."""
    rng = random.Random(count)

    def row(number):
        return AuditRow(
            id=f"audit_{number:028x}",
            tenant=TENANT,
            user_id=f"user-{rng.randrange(500)}",
            session_id=f"chat-{number // 40}",
            action="tool_call",
            timestamp=FIRST_MS + number * DAYS * 86_400_000 // count,
            details={"number": number, "tool": rng.choice(["read", "bash", "edit"]), "outcome": "ok"},
        )

    async with _store(bench) as store:
        for first in range(0, count, BATCH):
            await store.commit(Write(audit=[row(number) for number in range(first, first + BATCH)]))


async def usage(bench, count):
    """A row for each of DAYS, user and one of two models. Gives each day's input tokens."""
    rng, totals = random.Random(count), []
    async with _store(bench) as store:
        for day in range(DAYS):
            rows = [
                UsageRow(
                    tenant=TENANT,
                    date=str(FIRST_DAY + timedelta(day)),
                    user_id=f"user-{number // 2}",
                    model=("test/claude", "test/gpt")[number % 2],
                    input_tokens=rng.randrange(500_000),
                    output_tokens=rng.randrange(20_000),
                    requests=rng.randrange(1, 30),
                )
                for number in range(count // DAYS)
            ]
            totals.append(sum(row.input_tokens for row in rows))
            await store.commit(Write(usage=rows))
    return totals
