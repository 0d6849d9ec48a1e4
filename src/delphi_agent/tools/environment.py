"""One run's files and commands."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from delphi_agent.agent.tools import ToolError
from delphi_agent.sandbox.base import NO_SANDBOX_HINT, Backend, Limits, Sandbox, SandboxError, SandboxSpec
from delphi_agent.sandbox.leftovers import Scratch
from delphi_agent.tasks import uninterrupted
from delphi_agent.workspace.tree import Snapshot
from delphi_agent.workspace.working_copy import Workspace

OUTPUTS = "/outputs"  # where the whole output of a command is kept when its result shows only the end


class Environment:
    """Does nothing until a tool asks, so a run that touches no file pays for none."""

    def __init__(
        self,
        workspace: Workspace,
        backend: Backend | None,
        limits: Limits,
        mounts: Callable[[], Awaitable[Mapping[str, Path]]],
        image: str | None = None,
        network: str = "none",
    ) -> None:
        self.workspace = workspace
        self.backend = backend
        self.limits = limits
        self.started = False  # whether a sandbox was ever started
        self._mounts = mounts
        self._image = image
        self._network = network
        self._sandbox: Sandbox | None = None
        self._outputs: Scratch | None = None
        self._lock = asyncio.Lock()

    @property
    def on_host(self) -> bool:
        """Whether there is no sandbox to confine what runs."""
        return self.backend is None or self.backend.name == "none"

    @property
    def networked(self) -> bool:
        """Whether a command can have effects outside the workspace."""
        return self.backend is not None and (self.on_host or self._network != "none")

    async def mounts(self) -> Mapping[str, Path]:
        """The read-only folders, by their path inside."""
        mounts = await self._mounts()
        return {**mounts, OUTPUTS: self._outputs.path} if self._outputs else mounts

    async def sandbox(self) -> Sandbox:
        """Starts one on first use, and again after `stop` or if it broke."""
        if self.backend is None:
            raise ToolError(NO_SANDBOX_HINT)
        async with self._lock:
            if self._sandbox and self._sandbox.alive:
                return self._sandbox
            workspace = await self.workspace.path()
            return await self._start(self.backend, workspace)

    async def snapshot(self) -> Snapshot:
        """Stores the files, though background processes may be at work on them."""
        return await self.workspace.snapshot(in_use=self._sandbox is not None and await self._sandbox.busy())

    async def stop(self) -> None:
        """Kills every command and background process."""
        if self.started or self._lock.locked():
            await uninterrupted(self._stop())

    async def close(self) -> None:
        """Stops, and removes the saved outputs. The workspace stays open."""
        try:
            await self.stop()
        finally:
            if outputs := self._outputs:
                self._outputs = None
                await uninterrupted(asyncio.to_thread(outputs.remove))

    async def _start(self, backend: Backend, workspace: Path) -> Sandbox:
        if self._sandbox:
            await self._sandbox.close()
        if not self._outputs:
            await uninterrupted(asyncio.to_thread(self._make_outputs))
        spec = SandboxSpec(workspace, self.limits, await self.mounts(), self._image, self._network)
        try:
            self._sandbox = await backend.start(spec)
        except SandboxError as error:
            raise ToolError(str(error)) from error
        self.started = True
        return self._sandbox

    def _make_outputs(self) -> None:
        self._outputs = Scratch()

    async def _stop(self) -> None:
        async with self._lock:
            if sandbox := self._sandbox:
                self._sandbox = None
                await sandbox.close()
