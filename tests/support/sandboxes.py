"""Back ends and tool contexts for the tests of commands and searches."""

import asyncio
import os
from contextlib import asynccontextmanager

import psutil

from delphi_agent.sandbox.base import Limits
from delphi_agent.sandbox.choose import choose_backend
from delphi_agent.settings.schema import Settings
from delphi_agent.tools.context import ToolContext
from delphi_agent.tools.environment import Environment
from delphi_agent.workspace.workspaces import Workspaces

MB = 1 << 20
LIMITS = Limits(cpu_quota=100_000, memory=256 * MB, pids=48, disk=64 * MB)


def settings_for(name, request):
    if name != "docker":
        return Settings(sandbox=name)
    docker = request.getfixturevalue("docker")
    return Settings(sandbox=name, sandbox_image=docker["PI_SANDBOX_IMAGE"], environ=docker)


@asynccontextmanager
async def tool_context(folder, settings, mounts=None, update=lambda text: None):
    """With no `settings`, there is no back end."""
    backend = settings and await choose_backend(settings)
    workspaces = Workspaces(
        Settings(data_dir=folder / "data", workspaces_root=folder / "workspaces"), backend and backend.owner
    )
    await workspaces.open()

    async def read_only():
        return mounts or {}

    workspace = workspaces.checkout("key", None, LIMITS.disk)
    environment = Environment(workspace, backend, LIMITS, read_only)
    try:
        yield ToolContext("acme", "user-1", "session", "run", "call", environment, {}, False, update)
    finally:
        await environment.close()
        await workspace.close()
        await workspaces.close()


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.02)


def unique_sleep():
    """A command that `is_running` can find among the host's processes. It ends by itself after a minute."""
    return f"sleep 60.{int.from_bytes(os.urandom(5))}"


def is_running(command):
    return any(process.info["cmdline"] == command.split() for process in psutil.process_iter(["cmdline"]))
