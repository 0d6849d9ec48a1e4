"""What is particular to a server: credentials, lost connections and restarts."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

import pytest

from delphi_agent import ConfigError, Delphi, Forbidden, Unauthorized, Unavailable, create_app
from delphi_agent.tenancy.keys import create_key
from tests.support.clients import CAREFUL, Plays, serving, settings_in, write
from tests.support.servers import free_port


async def test_keys(tmp_path, model):
    app = create_app(settings_in(tmp_path, auth="keys"), model=model)
    async with serving(app) as url:
        for user in (None, "user-1"):
            _, key = await create_key(app.node.store, "acme", user)
            async with Delphi.connect(url, api_key=key) as delphi:
                session = await delphi.create_session("acme")
                assert (await session.info()).user_id == (user or "default")
                assert (await delphi.tenant().me()).tenant == "acme"
                with pytest.raises(Forbidden):
                    await delphi.create_session("globex")
        async with Delphi.connect(url, api_key="wrong") as delphi:
            with pytest.raises(Unauthorized, match="unknown or revoked"):
                await delphi.create_session("acme")


async def test_patience_is_bounded():
    with pytest.raises(ConfigError, match="http://"):
        Delphi.connect("localhost:8080")
    async with Delphi.connect(f"http://127.0.0.1:{free_port()}", patience=0.2) as delphi:
        assert not await delphi.healthy()
        session = delphi.tenant("acme").session("main")
        for attempt in (session.info(), session.prompt("hi"), session.files.write("a", "x")):
            with pytest.raises(Unavailable, match=r"No answer from http://127\.0\.0\.1"):
                await attempt


@asynccontextmanager
async def cutting(url, budgets):
    """A proxy that cuts each connection after the next of `budgets` bytes of answer, until they run out."""

    async def relay(reader, writer):
        upstream, to_upstream = await asyncio.open_connection("127.0.0.1", url.rpartition(":")[2])

        async def forward():
            while data := await reader.read(65536):
                to_upstream.write(data)
            to_upstream.close()

        forwarding = asyncio.create_task(forward())
        with suppress(ConnectionError):
            while data := await upstream.read(65536):
                if budgets and budgets[0] < len(data):
                    writer.write(data[: budgets.pop(0)])
                    break
                if budgets:
                    budgets[0] -= len(data)
                writer.write(data)
        forwarding.cancel()
        writer.close()
        to_upstream.close()

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def test_a_stream_that_is_cut_again_and_again_has_no_gap_or_repeat(tmp_path):
    text = " ".join(f"w{n}" for n in range(60))
    model = Plays({"go": [write("a"), text]}, pace=0.005)
    budgets = [0, 0, 200, *[900, 50, 1400] * 20]
    async with (
        serving(create_app(settings_in(tmp_path, pi=CAREFUL), model=model)) as url,
        cutting(url, budgets) as proxy,
        Delphi.connect(proxy) as flaky,
        Delphi.connect(url) as direct,
    ):
        run = flaky.tenant("acme").session("main").stream("go", agent="careful", approve=lambda _: True)
        events = [event async for event in run]
        session = direct.tenant("acme").session("main")
        assert len(budgets) < 55
        assert events == [event async for event in session.run(run.id)]
        assert "".join(event.data.delta for event in events if event.name == "message_delta") == text
        assert len(await session.runs()) == 1


async def test_a_change_whose_answer_is_lost_happens_once(tmp_path, model):
    budgets = []
    async with (
        serving(create_app(settings_in(tmp_path), model=model)) as url,
        cutting(url, budgets) as proxy,
        Delphi.connect(proxy) as delphi,
    ):
        acme = delphi.tenant("acme")

        async def unanswered(change):
            budgets.append(0)
            outcome = await change
            assert budgets == []
            return outcome

        session = await unanswered(acme.create_session())
        await unanswered(session.steer("once"))
        await (await unanswered(session.start("hi"))).result()
        await unanswered(session.files.write("a", "x"))
        fork = await unanswered(session.fork())
        assert {found.id for found in await acme.sessions()} == {session.id, fork.id}
        assert sorted(e.text for e in await session.entries() if e.role == "user") == ["hi", "once"]

        async def once_only():
            yield b"y"

        with pytest.raises(Unavailable):
            await unanswered(session.files.write("a", once_only()))
        assert await session.files.read("a") == b"y"
        await unanswered(session.files.delete("a"))
        await unanswered(fork.delete())
        assert [found.id for found in await acme.sessions()] == [session.id]


async def test_a_stream_outlives_kill_9_and_a_restart(launch):
    server = launch()
    steps = [
        {"tools": [{"name": "write", "args": {"path": "a", "content": "x"}}]},
        {"words": 40, "gap": 0.02},
    ]
    async with Delphi.connect(server.url) as delphi:
        session = await delphi.create_session("acme")
        run, names, restart = session.stream(f"@script {json.dumps({'steps': steps})}"), [], None
        async for event in run:
            names.append(event.name)
            if event.name == "message_delta" and not restart:
                server.kill()
                restart = asyncio.create_task(asyncio.to_thread(launch, PORT=str(server.port)))
        await restart
        assert (await run.result()).text.split() == [f"w{n}" for n in range(40)]
        once = ["run_started", "tool_completed", "run_resumed", "run_completed"]
        assert [name for name in names if name in once] == once
        assert [(found.id, found.resumes) for found in await session.runs()] == [(run.id, 1)]
