"""The `none` back end: commands run on the host, as the server's user, with nothing to confine them."""

import asyncio
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence

from delphi_agent.capacity.budget import Budget
from delphi_agent.sandbox import scripts
from delphi_agent.sandbox.base import WORKSPACE, OnWait, Sandbox, SandboxSpec, refuse_network
from delphi_agent.sandbox.command import Command
from delphi_agent.sandbox.leftovers import sweep_scratch
from delphi_agent.sandbox.pool import Pool
from delphi_agent.sandbox.programs import SYSTEM_PATH, ripgrep, spawn
from delphi_agent.sandbox.shell import ANSWER_SECONDS, ShellSandbox


class HostBackend:
    name = "none"
    owner: tuple[int, int] | None = None

    def __init__(self, pool: Pool | None = None) -> None:
        """Without a `pool` it is only fit for searches, which save no output."""
        self.pool = pool

    @property
    def outputs(self) -> Budget:
        assert self.pool
        return self.pool.outputs

    async def start(self, spec: SandboxSpec, on_wait: OnWait | None = None) -> Sandbox:
        refuse_network(spec, self.name)
        return await HostSandbox(spec, self.pool).open(on_wait)

    async def sweep(self) -> None:
        await asyncio.to_thread(sweep_scratch)


class HostSandbox(ShellSandbox):
    def launch(self) -> subprocess.Popen[bytes]:
        self.folder = str(self.spec.workspace.resolve())
        self.pipes = str(self.scratch.path)
        (self.scratch.path / "rg").symlink_to(ripgrep())
        path = os.pathsep.join([*os.get_exec_path(), SYSTEM_PATH, self.pipes])
        return spawn([*scripts.entering(), *scripts.keeper()], {"PATH": path})

    def end(self) -> None:
        try:
            self.process.wait(ANSWER_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    async def started(self, command: Command) -> None:
        await self.ask(f"forget_empty_groups; groups[{command.group}]=1")

    async def run(
        self,
        argv: Sequence[str],
        on_output: Callable[[bytes], None],
        env: Mapping[str, str] | None = None,
        read_only: bool = False,
    ) -> int:
        env = {name: self._on_host(value) for name, value in (env or {}).items()}
        return await super().run([self._on_host(argument) for argument in argv], on_output, env, read_only)

    def _on_host(self, argument: str) -> str:
        """Nothing is mounted here, so an argument such as /skills/a/run.sh is given its real path."""
        for inside, folder in {WORKSPACE: self.spec.workspace, **self.spec.mounts}.items():
            if argument == inside or argument.startswith(inside + "/"):
                return str(folder.absolute()) + argument.removeprefix(inside)
        return argument
