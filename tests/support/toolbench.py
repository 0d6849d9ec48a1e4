"""Calls tools as the loop does, on a real workspace and catalog."""

from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from delphi_agent.agent.arguments import validate
from delphi_agent.catalog.catalog import Catalog
from delphi_agent.llm.messages import ToolCall
from delphi_agent.sandbox.base import Limits
from delphi_agent.settings.schema import Settings
from delphi_agent.tools.context import ToolContext
from delphi_agent.tools.environment import Environment
from delphi_agent.workspace.workspaces import Workspaces
from tests.loop_guard.watch import serving


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def settings_in(folder, **more):
    dirs = {f"{kind}_dirs": [folder / kind] for kind in ("skills", "prompts", "resources")}
    return Settings(**{"data_dir": folder / "data", **dirs, **more})


@dataclass
class Bench:
    context: ToolContext
    catalog: Catalog
    root: Path

    async def call(self, tool, /, **arguments):
        call = ToolCall(id="call-1", name=tool.name, arguments=arguments)
        return await tool.run(await validate(tool, call), self.context)

    async def text(self, tool, /, **arguments):
        return (await self.call(tool, **arguments)).text


@asynccontextmanager
async def open_bench(folder, backend=None):
    """The tenant is `acme`, and the catalog is read from the usual folders in `folder`."""
    settings = settings_in(folder)
    catalog = Catalog(settings)
    assert await catalog.reload() == []
    workspaces = Workspaces(settings, backend.owner if backend else None)
    await workspaces.open()
    workspace = workspaces.checkout("key", None, 1 << 30)
    limits = Limits(cpu_quota=100_000, memory=1 << 29, pids=64, disk=1 << 30)
    environment = Environment(workspace, backend, limits, lambda: catalog.mounts("acme"))
    skills = catalog.skills("acme")
    context = ToolContext(
        "acme", "user-1", "main", "run-1", "call-1", environment, skills, True, lambda _: None
    )
    try:
        bench = Bench(context, catalog, await workspace.path())
        with serving():
            yield bench
    finally:
        for opened in (environment, workspace, workspaces, catalog):
            await opened.close()
