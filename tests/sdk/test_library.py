"""The package inside other programs: the app mounted in a host, and the loop with no server."""

import pytest
from fastapi import FastAPI

from delphi_agent import Caller, Delphi, Forbidden, ScriptedModel, Unauthorized, call, create_app, tool
from delphi_agent.agent import loop
from delphi_agent.agent.host import Host
from delphi_agent.agent.turn import Agent
from delphi_agent.llm.messages import UserMessage
from tests.support.clients import results, serving, settings_in


@pytest.mark.parametrize("with_lifespan", [True, False])
async def test_the_app_mounted_with_the_hosts_identity(tmp_path, model, with_lifespan):
    async def identify(request):
        return Caller("acme", "user-7") if request.cookies.get("login") == "seven" else None

    app = create_app(settings_in(tmp_path), model=model, identify=identify)
    host = FastAPI(lifespan=app.lifespan if with_lifespan else None)
    host.mount("/agent", app)
    async with serving(host) as url:
        async with Delphi.connect(f"{url}/agent/", headers={"Cookie": "login=seven"}) as delphi:
            session = await delphi.tenant("globex", user="user-8").create_session()
            assert (await session.prompt("hi")).text == "Echo: hi"
            await session.files.write("a/b", "x")
            assert await session.files.read("a/b") == b"x"
            info = await session.info()
            assert (info.namespace, info.user_id) == ("acme", "user-7")  # the headers count for nothing
            with pytest.raises(Forbidden):
                await delphi.tenant().audit()
        async with Delphi.connect(f"{url}/agent") as stranger:
            with pytest.raises(Unauthorized):
                await stranger.tenant("acme", user="user-7").sessions()
    assert app.node.draining == with_lifespan
    if not with_lifespan:
        async with app.lifespan():
            pass  # closes what the first request opened


async def test_the_loop_alone():
    @tool
    def add(a: int, b: int) -> int:
        """Adds."""
        return a + b

    model, names = ScriptedModel(lambda r: results(r) if len(r.messages) > 1 else call("add", a=2, b=3)), []
    host = Host([add], on_event=lambda name, data: names.append(name))
    await host.record(UserMessage.of("2 + 3?"))
    assert (await loop.run(Agent(model.model, model), host)).text == "5"
    assert names.count("tool_completed") == 1
