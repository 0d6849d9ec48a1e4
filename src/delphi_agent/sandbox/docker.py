"""The Docker back end: one container per run, driven through the `docker` command."""

import asyncio
import csv
import io
import os
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from delphi_agent.sandbox import scripts
from delphi_agent.sandbox.base import (
    BIN,
    NOBODY,
    WORKSPACE,
    Sandbox,
    SandboxError,
    SandboxSpec,
    sandbox_threads,
)
from delphi_agent.sandbox.cgroups import count_memory_kills
from delphi_agent.sandbox.command import KILLED
from delphi_agent.sandbox.leftovers import is_abandoned, new_name, sweep_scratch
from delphi_agent.sandbox.pipes import Reader, Writer
from delphi_agent.sandbox.programs import output_of, ripgrep, spawn
from delphi_agent.sandbox.shell import ANSWER_SECONDS, ShellSandbox

LABEL = "delphi.sandbox"
MEMORY_EVENTS = "/sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control"
# Docker closes the output when the process that it started ends, which would kill background processes.
LINGER = "exec >&- 2>&-; while kill -0 -- -$!; do sleep 1; done"


class DockerBackend:
    name = "docker"

    def __init__(self, image: str, environ: Mapping[str, str]) -> None:
        """`environ` is for the `docker` command, which passes none of it on."""
        program = shutil.which("docker")
        if not program:
            raise SandboxError("Docker is not installed.")
        self.program = program
        self.image = image
        self.environ = environ
        self.owner = (NOBODY, NOBODY) if os.geteuid() == 0 else None

    async def check(self, image: str) -> None:
        """Raises unless the daemon answers and has the image. Nothing is ever pulled."""
        try:
            await self.docker("image", "inspect", "--format={{.Id}}", "--", image, timeout=5)
        except SandboxError as error:
            if "no such image" not in str(error).lower():
                raise
            raise SandboxError(
                f"Docker has no image {image!r}. Pull it, or build the default one with "
                f"`docker build -t {image} -f deploy/sandbox.Dockerfile deploy`."
            ) from None

    async def start(self, spec: SandboxSpec) -> Sandbox:
        try:
            return await DockerSandbox(spec, self).open()
        except SandboxError:
            await self.check(spec.image or self.image)
            raise

    async def sweep(self) -> None:
        """A container ends by itself when its node dies. This is for those that were stuck or half made."""
        listing = await self.docker(
            "ps", "--all", f"--filter=label={LABEL}", "--format={{.Names}} {{.State}}"
        )
        for name, state in map(str.split, listing.splitlines()):
            if state in ("exited", "dead") or is_abandoned(name):
                with suppress(SandboxError):  # another node was faster
                    await self.docker("rm", "--force", "--volumes", name)
        await asyncio.to_thread(sweep_scratch)

    async def docker(self, *arguments: str, timeout: float = 30) -> str:
        return await output_of([self.program, *arguments], self.environ, timeout)


class DockerSandbox(ShellSandbox):
    setup = f"PATH=$PATH:{BIN}"
    silence = 0.3  # output and exit status travel apart through the daemon

    def __init__(self, spec: SandboxSpec, backend: DockerBackend) -> None:
        super().__init__(spec)
        self._backend = backend
        self._name = new_name()

    def launch(self) -> subprocess.Popen[bytes]:
        spec, limits = self.spec, self.spec.limits
        # For images without ripgrep. A copy, since the daemon may not see where the server is installed.
        shutil.copyfile(ripgrep(), self.scratch.path / "rg")
        (self.scratch.path / "rg").chmod(0o755)
        mounts = {**spec.mounts, BIN: self.scratch.path}
        uid, gid = self._backend.owner or (os.geteuid(), os.getegid())
        shell, *arguments = scripts.keeper()
        return self._spawn(
            *("run", "--interactive", "--rm", "--pull=never", f"--name={self._name}", f"--label={LABEL}"),
            *("--log-driver=none", "--no-healthcheck", "--init=false", "--hostname=sandbox"),
            *("--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
            f"--network={spec.network}",
            f"--user={uid}:{gid}",
            f"--cpu-quota={max(limits.cpu_quota, 1000)}",
            f"--memory={limits.memory}",
            f"--memory-swap={limits.memory}",
            f"--pids-limit={limits.pids}",
            f"--tmpfs=/tmp:exec,mode=1777,size={limits.tmp}",
            f"--shm-size={limits.tmp // 2}",
            _mount(spec.workspace, WORKSPACE),
            *(_mount(source, inside, "readonly") for inside, source in mounts.items() if source.exists()),
            *(f"--entrypoint={shell}", "--", spec.image or self._backend.image, *arguments),
        )

    def end(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            if self.process.wait(2) == 0:
                return
        with self._spawn("rm", "--force", "--volumes", self._name) as removal:
            for process in (removal, self.process):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(ANSWER_SECONDS)
                process.kill()
                process.wait()

    async def dispatch(self, script: str) -> tuple[Reader, Reader]:
        """Uses `docker exec`, since named pipes do not reach into Docker Desktop's virtual machine."""
        arguments = "exec", "--interactive", self._name, "bash", "--norc", "-c", ". /dev/stdin"
        process = await sandbox_threads.run(self._spawn, *arguments)
        output, report = Reader(process.stdout), Reader(process.stderr)
        Writer(process.stdin).write((script + LINGER).encode(errors="replace"), last=True)
        self.background(_reap(process))
        return output, report

    async def memory_kills(self, status: int) -> int:
        if status != KILLED:
            return 0
        with suppress(SandboxError):
            code = f"cat {MEMORY_EVENTS}; true"
            return count_memory_kills(await self._backend.docker("exec", self._name, "bash", "-c", code))
        return 0

    def _spawn(self, *arguments: str) -> subprocess.Popen[bytes]:
        return spawn([self._backend.program, *arguments], self._backend.environ)


def _mount(source: Path, inside: str, *options: str) -> str:
    fields = io.StringIO()
    csv.writer(fields).writerow(["type=bind", f"source={source.resolve()}", f"target={inside}", *options])
    return "--mount=" + fields.getvalue().strip()


async def _reap(process: subprocess.Popen[bytes]) -> None:
    try:
        while process.poll() is None:
            await asyncio.sleep(0.5)
    finally:
        process.kill()
        await sandbox_threads.run(process.wait)
