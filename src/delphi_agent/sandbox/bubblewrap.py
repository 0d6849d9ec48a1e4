"""The bubblewrap back end: Linux namespaces over the host's own /usr."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from delphi_agent.capacity.budget import Budget
from delphi_agent.sandbox import inside, layout, scripts
from delphi_agent.sandbox.base import (
    BIN,
    NOBODY,
    OnWait,
    Sandbox,
    SandboxError,
    SandboxSpec,
    refuse_network,
    sandbox_threads,
)
from delphi_agent.sandbox.cgroups import Cgroups
from delphi_agent.sandbox.leftovers import sweep_scratch
from delphi_agent.sandbox.pool import Pool
from delphi_agent.sandbox.programs import ripgrep, spawn, under_a_neutral_path
from delphi_agent.sandbox.seccomp import seccomp_filter
from delphi_agent.sandbox.shell import ShellSandbox

NAMESPACES = (
    *("--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--as-pid-1", "--die-with-parent", "--new-session", "--hostname", "sandbox"),
)
FROM_USER = ("--unshare-user", "--uid", str(NOBODY), "--gid", str(NOBODY), "--")
# In a user namespace made by root, the sandbox's user would be the real root. So the real user is changed.
# --die-with-parent cannot signal another user's process. So `unshare` stays root to take that signal, and
# the keeper gets a namespace within, from where `unshare` cannot be seen.
FROM_ROOT = (
    *("--cap-drop", "ALL"),
    *("--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_SYS_ADMIN"),
    *("--", "unshare", "--pid", "--fork", "--mount-proc", f"--setuid={NOBODY}", f"--setgid={NOBODY}", "--"),
)


class BubblewrapBackend:
    name = "bubblewrap"

    def __init__(self, pool: Pool, private: Sequence[Path] = ()) -> None:
        """If the pool has no cgroups, limits are rlimits. `private` are the server's files. Blocks."""
        program = shutil.which("bwrap")
        if not program:
            raise SandboxError("bwrap is not installed. Install it: apt install bubblewrap.")
        self.pool = pool
        self.private = layout.exposed(private)
        self.owner = (NOBODY, NOBODY) if os.geteuid() == 0 else None
        self.argv = [program, *NAMESPACES, *layout.system()]

    @property
    def outputs(self) -> Budget:
        return self.pool.outputs

    async def start(self, spec: SandboxSpec, on_wait: OnWait | None = None) -> Sandbox:
        refuse_network(spec, self.name)
        return await BubblewrapSandbox(spec, self).open(on_wait)

    async def sweep(self) -> None:
        await asyncio.to_thread(sweep_scratch)
        await asyncio.to_thread(self.pool.sweep)


class BubblewrapSandbox(ShellSandbox):
    def __init__(self, spec: SandboxSpec, backend: BubblewrapBackend) -> None:
        super().__init__(spec, backend.pool)
        self._backend = backend
        self._cgroups: Cgroups | None = None
        self._kills_at_end = 0, True  # what the group last said of kills for memory, and of their cause
        self._own_processes: set[int] = set()  # the keeper, and those that started it
        self._init: int | None = None  # the id that the sandbox's first process has on the host
        if not backend.pool.cgroups:
            # These hold per process. CPU is a total: the tenant's share of half an hour.
            limits = spec.limits
            seconds = max(1, limits.cpu_quota * 1800 // 100_000)
            self.setup = f"ulimit -d {limits.memory // 1024} -u {limits.pids} -t {seconds}"

    async def open(self, on_wait: OnWait | None = None) -> Self:
        await super().open(on_wait)
        if self._cgroups:
            self._own_processes = set(self._cgroups.processes())
        return self

    def launch(self) -> subprocess.Popen[bytes]:
        info_reader, info_writer = os.pipe()
        descriptors = [info_writer]

        def holding(data: bytes) -> str:
            descriptors.append(os.memfd_create("sandbox"))
            os.pwrite(descriptors[-1], data, 0)
            return str(descriptors[-1])

        with open(info_reader, "rb") as info:
            try:
                argv = [*self._backend.argv, "--info-fd", str(info_writer)]
                for path, text in layout.OWN_FILES.items():
                    mode = "0755" if text.startswith("#!") else "0644"
                    argv += ["--perms", mode, "--file", holding(text.encode()), path]
                if program := seccomp_filter():
                    argv += ["--seccomp", holding(program)]
                argv += layout.hide(self._backend.private)
                argv += layout.own_folders(
                    self.spec, {self.pipes: self.scratch.path, f"{BIN}/rg": under_a_neutral_path(ripgrep())}
                )
                argv += FROM_ROOT if self._backend.owner else FROM_USER
                process = self._spawn_limited([*argv, *scripts.keeper()], descriptors)
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
            self._init = json.loads(info.read() or "{}").get("child-pid")
        return process

    async def signal_all(self, number: signal.Signals) -> None:
        """From outside if it can, since the keeper may have to wait long for the processor."""
        if self._cgroups and self._own_processes:
            for pid in set(self._cgroups.processes()) - self._own_processes:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        if number == signal.SIGKILL or not self._cgroups:  # only the keeper can miss no new process
            await super().signal_all(number)

    def kill(self) -> None:
        if self._init and self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self._init, signal.SIGKILL)

    def end(self) -> None:
        self.kill()
        self.process.wait()  # process 1 of a namespace is reaped after all the others, and bwrap waits for it
        if cgroups := self._cgroups:
            if kills := cgroups.memory_kills():
                self._kills_at_end = kills, cgroups.reached_own_limit()
            self._cgroups = None
            cgroups.remove()

    async def memory_kills(self, status: int) -> int:
        return self._cgroups.memory_kills() if self._cgroups else self._kills_at_end[0]

    def reached_own_limit(self) -> bool:
        return self._cgroups.reached_own_limit() if self._cgroups else self._kills_at_end[1]

    async def memory_used(self) -> int | None:
        if self._backend.pool.cgroups or not (root := await self.root()):
            return None
        return await sandbox_threads.run(inside.memory_used, root)

    async def root(self) -> Path | None:
        return Path(f"/proc/{self._init}/root") if self._init and self.alive else None

    def _spawn_limited(self, argv: list[str], descriptors: list[int]) -> subprocess.Popen[bytes]:
        pool = self._backend.pool
        if not (pool.cgroups and self.place):
            return spawn([*scripts.entering(), *argv], {}, descriptors)
        self._cgroups = pool.make_cgroups(self.place, self.spec.limits)
        try:
            return spawn([*scripts.entering(self._cgroups.entrances()), *argv], {}, descriptors)
        except SandboxError:
            self._cgroups.remove()
            raise
