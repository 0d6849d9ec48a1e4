"""SDK clients of both kinds, on an app that runs in the test's own event loop."""

import asyncio
import socket
from contextlib import asynccontextmanager, nullcontext

import uvicorn

from delphi_agent import ScriptedModel, Settings, call, say
from delphi_agent.llm.scripted import current_turn

CAREFUL = {
    "agents": {"careful": {"tools": {"*": "allow", "write": "ask"}, "overridable": ["tools", "outputSchema"]}}
}


def settings_in(folder, **more):
    """With none of the developer's own variables or folders."""
    folders = {f"{kind}_dirs": [folder / kind] for kind in ("skills", "prompts", "resources")}
    return Settings(**{"data_dir": folder / "data", "sandbox": "none", "environ": {}, **folders, **more})


class Plays(ScriptedModel):
    """Plays the steps listed under a prompt, and echoes any other. A step may be a function."""

    def __init__(self, scripts=None, **options):
        self.scripts = dict(scripts or {})
        super().__init__(self._next, **options)

    def _next(self, request):
        prompt = next(message.text for message in reversed(request.messages) if message.role == "user")
        steps = self.scripts.get(prompt, [f"Echo: {prompt[:2000]}"])
        step = steps[sum(message.role == "assistant" for message in current_turn(request))]
        return step(request) if callable(step) else step


def results(request):
    """A step that repeats what the tools said."""
    return say(" | ".join(message.text for message in current_turn(request) if message.role == "tool"))


def write(path, content="x"):
    return call("write", path=path, content=content)


class Gate:
    """A step that keeps the model busy until the test opens it."""

    def __init__(self, then="Released."):
        self.reached, self.open, self._then = asyncio.Event(), asyncio.Event(), then

    async def __call__(self, request):
        self.reached.set()
        await self.open.wait()
        return self._then


@asynccontextmanager
async def serving(app):
    """Serves an ASGI app with its lifespan, and gives its URL."""
    config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    server.capture_signals = nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        task = asyncio.create_task(server.serve([listener]))
        while not (server.started or task.done()):
            await asyncio.sleep(0.005)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task
