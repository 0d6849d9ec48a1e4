"""Sessions, files, the catalog and the tenant's records, on both transports."""

import asyncio
import json
import random
import re
import tracemalloc
from datetime import UTC, datetime, timedelta
from typing import get_args

import pytest

from delphi_agent import BadRequest, Conflict, NotFound, TooLarge, allow, create_app
from delphi_agent.protocol.events import EVENT_TYPES, Event
from delphi_agent.protocol.requests import Command
from delphi_agent.sdk import api
from tests.support.clients import settings_in, write


def test_every_event_has_its_type():
    typed = {get_args(name)[0]: data for name, data in map(get_args, get_args(Event))}
    assert typed == EVENT_TYPES


async def test_every_route_and_command_is_covered(open_delphi, model, tmp_path, monkeypatch):
    for path, text in {
        "skills/tidy/SKILL.md": "---\ndescription: Tidies.\n---\nTidy up.",
        "prompts/review.md": "Review $1",
        "resources/notes.txt": "notes",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    sent, commands, real = set(), set(), api.Request

    def spy(method, target, headers, body, silence):
        sent.add(f"{method} {target.partition('?')[0]}")
        if method == "POST" and body:
            commands.add(json.loads(body).get("command"))
        return real(method, target, headers, body, silence)

    monkeypatch.setattr(api, "Request", spy)
    delphi = await open_delphi()
    acme = delphi.tenant("acme", user="user-1")
    session = await acme.create_session("main", agent="careful", project="shop")
    model.scripts["go"] = [write("a.txt", "one"), "Done."]
    await session.respond(*map(allow, (await session.prompt("go")).pending_inputs))
    written = (await session.entries())[-2]
    await session.steer("also")
    assert (await session.continue_()).text == "Echo: also"
    assert not await session.abort()
    await session.files.write("a.txt", "two")
    assert await session.files.read("a.txt", at=written.id) == b"one"
    fork = await session.fork(written.id, name="again")
    assert ((await fork.info()).name, await fork.files.read("a.txt")) == ("again", b"one")
    await session.files.download_archive(tmp_path / "all.tar.gz")
    await fork.files.upload_archive(tmp_path / "all.tar.gz")
    assert await fork.files.read("a.txt") == b"two"
    await fork.files.delete("a.txt")
    assert await fork.files.list() == []
    assert not await session.compact()
    assert await session.compact(keep=1)
    await session.navigate(written.id)
    assert await session.prune() >= 0
    assert (await session.entries())[-1] == written
    assert "compaction" in [entry.type for entry in await session.entries(tree=True)]
    await session.rename("renamed")
    await fork.delete()
    assert [found.name for found in await acme.sessions(project="shop")] == ["renamed"]
    assert (await acme.find_run((await session.runs())[0].id)).final_text == "Echo: also"

    assert (await acme.me()).user == "user-1"
    assert (await acme.audit(limit=1))[0].action == "session_deleted"
    now = datetime.now(UTC)
    assert await acme.audit(now + timedelta(hours=1)) == []
    rows = await acme.usage((now - timedelta(days=1)).date(), now.date(), by="user")
    assert (rows[0].user_id, sum(row.total_requests for row in rows)) == ("user-1", 2)
    assert (await acme.usage_today()).total_tool_calls == 1
    assert [found.id for found in await acme.models()] == ["scripted"]
    assert [found.name for found in await acme.agents()] == ["careful"]
    assert await acme.skills() == [await acme.skill("tidy")]
    assert [found.content for found in await acme.prompts()] == ["Review $1"]
    assert [(found.name, found.size) for found in await acme.resources()] == [("notes.txt", 5)]
    assert (await acme.reload_catalog()).skills == 1
    assert await delphi.healthy()
    assert await delphi.healthy(liveness=True)
    assert (await delphi.info())["scripted"]
    assert "# TYPE" in await delphi.metrics()

    assert commands - {None} == set(get_args(Command))
    document = await asyncio.to_thread(lambda: create_app(settings_in(tmp_path)).openapi())
    routes = [
        f"{method.upper()} {path}"
        for path, operations in document["paths"].items()
        for method in operations
        if "ag-ui" not in path  # another protocol, with clients of its own
    ]
    patterns = {route: re.sub(r"\{\w+\}", "[^/]+", route) for route in routes}
    assert [route for route in routes if not any(re.fullmatch(patterns[route], s) for s in sent)] == []


async def test_lists_are_paged_to_the_end(delphi, monkeypatch):
    monkeypatch.setattr(api, "PAGE", 2)
    acme = delphi.tenant("acme")
    for number in range(5):
        session = await acme.create_session(f"s{number}")
    for number in range(5):
        await session.prompt(str(number))
    for number in range(9):
        await session.files.write(f"é {number}", "x")
    assert sorted(found.id for found in await acme.sessions()) == [f"s{n}" for n in range(5)]
    assert [entry.text for entry in await session.entries() if entry.role == "user"] == list("01234")
    assert await session.entries(limit=3) == (await session.entries())[-3:]
    assert [run.final_text for run in await session.runs(limit=3)] == ["Echo: 4", "Echo: 3", "Echo: 2"]
    assert [file.path for file in await session.files.list()] == [f"é {n}" for n in range(9)]
    assert await session.last_assistant_text() == "Echo: 4"
    assert sum(row.action == "file_uploaded" for row in await acme.audit()) == 9


async def test_sessions_belong_to_their_user(delphi, session):
    for other in (delphi.tenant("acme", user="user-2"), delphi.tenant("globex")):
        with pytest.raises(NotFound):
            await other.session(session.id).info()
    with pytest.raises(Conflict, match="exists"):
        await delphi.create_session("acme", id=session.id)
    with pytest.raises(BadRequest, match="session id"):
        delphi.tenant("acme").session(f"{session.id}/files/a")
    with pytest.raises(BadRequest, match="user id"):
        delphi.tenant("acme", user="a\r\nb")


async def test_a_sessions_events_go_on_until_it_is_deleted(session):
    await session.prompt("one")
    endings = asyncio.Queue()

    async def follow():
        async for event in session.events():
            if event.name == "run_completed":
                endings.put_nowait(event.data.final_text)

    following = asyncio.create_task(follow())
    assert await endings.get() == "Echo: one"
    await session.prompt("two")
    assert await endings.get() == "Echo: two"
    await session.delete()
    await following


async def test_any_file_name_stays_a_file_name(session):
    names = ["a b/ü?x=1#y.txt", "100%25.txt", "+&;.txt"]
    for name in names:
        await session.files.write(name, name)
        assert await session.files.read(name) == name.encode()
    await session.files.write("empty", b"")
    assert await session.files.read("empty") == b""
    with pytest.raises(BadRequest):
        await session.files.write("../outside", "x")
    assert {file.path for file in await session.files.list()} == {*names, "a b", "empty"}


async def test_large_files_are_streamed(session, tmp_path):
    block = random.Random(1).randbytes(1 << 20)

    async def blocks():
        for _ in range(64):
            yield block

    tracemalloc.start()
    try:
        await session.files.write("big", blocks())
        await session.files.download("big", tmp_path / "big")
        await session.files.write("copy", tmp_path / "big")
        size = 0
        async for chunk in session.files.stream("copy"):
            size += len(chunk)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size == 64 << 20
    assert peak < 32 << 20
    assert (tmp_path / "big").read_bytes() == block * 64


async def test_a_failed_transfer_changes_nothing(open_delphi, tmp_path):
    delphi = await open_delphi(pi={"quota": {"defaults": {"workspace-limit": "1m"}}})
    session = await delphi.create_session("acme")

    async def broken():
        yield b"half"
        raise ValueError("the source broke")

    with pytest.raises(TooLarge):
        await session.files.write("big", bytes(20 << 20))
    with pytest.raises(FileNotFoundError):
        await session.files.write("a", tmp_path / "missing")
    with pytest.raises(ValueError, match="the source broke"):
        await session.files.write("a", broken())
    assert await session.files.list() == []
    (local := tmp_path / "local").mkdir()
    (local / "kept").write_text("mine")
    with pytest.raises(NotFound):
        await session.files.download("a", local / "kept")
    assert [(file.name, file.read_text()) for file in local.iterdir()] == [("kept", "mine")]
