"""Many tenants' runs on one small node."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from delphi_agent.capacity.budget import current_tenant
from delphi_agent.capacity.limits import HostLimits
from delphi_agent.capacity.plan import Capacity
from delphi_agent.sandbox.choose import choose_backend
from delphi_agent.settings.schema import Settings
from delphi_agent.tools.bash import BASH
from delphi_agent.tools.context import ToolContext
from delphi_agent.tools.environment import Environment
from delphi_agent.workspace.workspaces import Workspaces
from tests.support.api import fresh
from tests.support.sandboxes import LIMITS, MB

ROOMY = replace(LIMITS, memory=1024 * MB, disk=2048 * MB)


def small_node(memory=512 * MB, descriptors=20_000, workers=1):
    """By default, its sandboxes get 256 MB."""
    return Capacity(HostLimits(memory, descriptors, tasks=4096), workers)


class Run:
    def __init__(self, tenant, backend, workspaces, limits):
        async def no_mounts():
            return {}

        token = current_tenant.set(tenant)
        self.workspace = workspaces.checkout(fresh(), None, limits.disk)
        current_tenant.reset(token)
        self.tenant, self.updates = tenant, []
        self.environment = Environment(self.workspace, backend, limits, no_mounts)

    def bash(self, command):
        """Starts at once. Await it for the text of the result."""

        async def call():
            current_tenant.set(self.tenant)
            context = ToolContext(
                self.tenant, "u", "s", "r", "c", self.environment, {}, False, self.updates.append
            )
            return (await BASH.run({"command": command, "timeout": 30}, context)).text.strip()

        return asyncio.create_task(call())

    async def close(self):
        await self.environment.close()
        await self.workspace.close()


@asynccontextmanager
async def crowd(folder, settings, capacity=None):
    """Gives a function that makes a tenant's run, and the pool of sandboxes."""
    backend = await choose_backend(settings, capacity or small_node())
    workspaces = Workspaces(
        Settings(data_dir=folder / "data", workspaces_root=folder / "cache"), backend.owner
    )
    await workspaces.open()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(workspaces.close)

        def new_run(tenant, limits=ROOMY):
            run = Run(tenant, backend, workspaces, limits)
            stack.push_async_callback(run.close)
            return run

        yield new_run, backend.pool
