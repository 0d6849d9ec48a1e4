"""What is particular to the runtime in this process."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

import pytest

import delphi_agent
from delphi_agent import Delphi, RunFailed, allow
from tests.support.clients import CAREFUL, Gate, settings_in, write


@pytest.mark.parametrize("auth", ["keys", "gateway", "jwt"])
async def test_it_works_whatever_the_server_would_ask_for(tmp_path, model, auth):
    jwt = {"jwt_secret": "s" * 32, "jwt_issuer": "issuer", "jwt_audience": ["delphi"]}
    async with Delphi(settings_in(tmp_path, auth=auth, **jwt), model=model) as delphi:
        await (await delphi.create_session("acme")).prompt("hi")
        assert (await delphi.tenant("acme").usage_today()).total_requests == 1


async def test_leaving_lets_a_short_run_finish_and_keeps_waiting_and_queued_ones(tmp_path, model):
    settings = settings_in(tmp_path, pi=CAREFUL)
    model.scripts |= {"slow": [gate := Gate()], "ask": [write("a"), "Written."]}
    async with Delphi(settings, model=model) as delphi:
        acme = delphi.tenant("acme")
        [request] = (await acme.session("asks").prompt("ask", agent="careful")).pending_inputs
        slow = asyncio.create_task(acme.session("main").prompt("slow"))
        await gate.reached.wait()
        queued = await acme.session("main").start("queued", queue="FOLLOWUP")
        asyncio.get_running_loop().call_later(0.1, gate.open.set)
    assert (await slow).text == "Released."
    with pytest.raises(RuntimeError, match="async with"):
        await acme.sessions()
    async with Delphi(settings, model=model) as delphi:
        acme = delphi.tenant("acme")
        assert (await acme.session("main").run(queued.id).result()).text == "Echo: queued"
        assert (await acme.session("asks").respond(allow(request))).text == "Written."


@pytest.mark.parametrize("crash", [False, True])
async def test_leaving_stops_an_endless_run_and_keeps_its_work(tmp_path, model, crash):
    settings = settings_in(tmp_path, drain_timeout_seconds=1000 if crash else 0.05)
    model.scripts["go"] = [write("a"), gate := Gate()]

    async def program():
        async with Delphi(settings, model=model) as delphi:
            await anext(aiter(delphi.tenant("acme").session("main").stream("go")))  # a stream left open
            await gate.reached.wait()
            if crash:
                raise KeyError

    [outcome] = await asyncio.gather(program(), return_exceptions=True)
    assert isinstance(outcome, KeyError) if crash else outcome is None
    assert asyncio.all_tasks() == {asyncio.current_task()}
    gate.open.set()
    async with Delphi(settings, model=model) as delphi:
        session = delphi.tenant("acme").session("main")
        with pytest.raises(RunFailed, match="SHUTDOWN_TIMEOUT"):
            await session.run((await session.runs())[0].id).result()
        assert await session.files.read("a") == b"x"
        assert (await session.continue_()).text == "Released."


def test_settings_come_one_way(tmp_path):
    with pytest.raises(TypeError, match="either settings or data_dir"):
        Delphi(settings_in(tmp_path), data_dir=tmp_path)


def test_every_export_exists():
    typed = re.findall(r"import (\w+) as \1", Path(delphi_agent.__file__).read_text())
    assert all(getattr(delphi_agent, name) for name in typed)
    assert sorted(typed) == dir(delphi_agent)
    with pytest.raises(ImportError):
        from delphi_agent import nothing  # noqa: F401


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import delphi_agent.cli", {"pydantic", "fastapi", "aiohttp", "rich"}),
        ("import delphi_agent.agent.loop", {"fastapi", "aiohttp", "sqlite3"}),
        ("from delphi_agent import Delphi; Delphi.connect('http://localhost:1')", {"fastapi", "sqlite3"}),
    ],
)
def test_imports_stay_light(code, unwanted):
    argv = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    assert set(subprocess.check_output(argv, text=True).split()) & unwanted == set()
