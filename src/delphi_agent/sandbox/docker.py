"""The Docker back end: one container per run, driven through the `docker` command."""

import asyncio
import csv
import io
import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from delphi_agent.capacity.budget import Budget
from delphi_agent.sandbox import scripts
from delphi_agent.sandbox.base import (
    BIN,
    NOBODY,
    WORKSPACE,
    OnWait,
    Sandbox,
    SandboxError,
    SandboxSpec,
    sandbox_threads,
)
from delphi_agent.sandbox.cgroups import count_in
from delphi_agent.sandbox.command import KILLED, Command
from delphi_agent.sandbox.leftovers import is_abandoned, new_name, sweep_scratch
from delphi_agent.sandbox.pipes import Reader, Writer
from delphi_agent.sandbox.pool import Pool
from delphi_agent.sandbox.programs import output_of, ripgrep, spawn
from delphi_agent.sandbox.shell import ANSWER_SECONDS, ShellSandbox

LABEL = "delphi.sandbox"
MEMORY_EVENTS = "/sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control"
# Docker closes the output when the process that it started ends, which would kill background processes.
LINGER = "exec >&- 2>&-; while kill -0 -- -$!; do sleep 1; done"
# The container's own cgroup, read by its keeper, since it may be on another kernel. Caches do not count.
MEMORY_USED = """
cd /sys/fs/cgroup; cd memory
read -r answer <memory.current || read -r answer <memory.usage_in_bytes || answer=0
while read -r name value; do
  case $name in active_file | inactive_file | slab_reclaimable) ((answer -= value)) ;; esac
done <memory.stat
((answer > 0)) || answer=0
cd /
"""
CLIENT_MEMORY = 12 << 20  # of one `docker` process, beside the server
# `docker run` fills in those that it is not given from ~/.docker/config.json, passwords included.
PROXY_VARIABLES = [
    case(f"{kind}_proxy") for kind in ("http", "https", "ftp", "all", "no") for case in (str.lower, str.upper)
]


class DockerBackend:
    name = "docker"

    def __init__(self, program: str, image: str, environ: Mapping[str, str], pool: Pool) -> None:
        """`environ` is for the `docker` command, which passes none of it on."""
        self.program = program
        self.pool = pool
        self._proxies: dict[str, dict[str, str]] = {}  # by image: the values that it sets itself
        self.image = image
        self.environ = environ
        self.owner = (NOBODY, NOBODY) if os.geteuid() == 0 else None

    @property
    def outputs(self) -> Budget:
        return self.pool.outputs

    async def check(self, image: str) -> None:
        """Raises unless the daemon answers and has the image. Nothing is ever pulled."""
        try:
            found = await self.docker("image", "inspect", "--format={{json .Config.Env}}", "--", image)
        except SandboxError as error:
            if "no such image" not in str(error).lower():
                raise
            raise SandboxError(
                f"Docker has no image {image!r}. Pull it, or build the default one with "
                f"`docker build -t {image} -f deploy/sandbox.Dockerfile deploy`."
            ) from None
        own = dict(variable.partition("=")[::2] for variable in json.loads(found) or [])
        self._proxies[image] = {name: own.get(name, "") for name in PROXY_VARIABLES}

    async def start(self, spec: SandboxSpec, on_wait: OnWait | None = None) -> Sandbox:
        image = spec.image or self.image
        if image not in self._proxies:
            await self.check(image)
        try:
            return await DockerSandbox(spec, self, self._proxies[image]).open(on_wait)
        except SandboxError:
            await self.check(image)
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
    least_memory = 2 * CLIENT_MEMORY
    silence = 0.3  # output and exit status travel apart through the daemon

    def __init__(self, spec: SandboxSpec, backend: DockerBackend, proxies: Mapping[str, str]) -> None:
        super().__init__(spec, backend.pool)
        self.setup = f"PATH=$PATH:{BIN}; unset {' '.join(name for name in proxies if not proxies[name])}"
        self._proxies = proxies
        self._clients: dict[Reader, subprocess.Popen[bytes]] = {}  # of `docker exec`, by their output
        self._root: Path | None = None
        self._root_sought = False
        # No cgroup encloses all containers, so the kernel can only hold each one to the budget of all.
        self._memory = min(spec.limits.memory, backend.pool.limit)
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
            f"--memory={self._memory}",
            f"--memory-swap={self._memory}",
            *(f"--oom-score-adj={scripts.oom_score(scripts.KEEPER_SCORE)}", "--cpu-shares=128"),
            *(f"--env={name}={value}" for name, value in self._proxies.items()),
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
        self._clients[output] = process
        self.background(self._reap(output))
        return output, report

    async def hand_over(self, command: Command) -> None:
        """The daemon throws the output away once its client is gone."""
        if client := self._clients.get(command.output):
            client.kill()

    async def memory_kills(self, status: int) -> int:
        if status != KILLED or not self.alive:
            return 0
        with suppress(SandboxError):
            code = f"cat {MEMORY_EVENTS}; true"
            return count_in(await self._backend.docker("exec", self._name, "bash", "-c", code), "oom_kill")
        return 0

    def reached_own_limit(self) -> bool:
        return self._memory == self.spec.limits.memory

    async def memory_used(self) -> int:
        return await self.ask_number(MEMORY_USED) + max(len(self._clients) - 1, 0) * CLIENT_MEMORY

    async def root(self) -> Path | None:
        """Never waits for the daemon, so the first walks go without it."""
        if not self._root_sought:
            self._root_sought = True
            self.background(self._find_root())
        return self._root

    async def _find_root(self) -> None:
        """There is none if the daemon runs on another kernel, or the server in a container."""
        with suppress(SandboxError, OSError):
            pid = await self._backend.docker("inspect", "--format={{.State.Pid}}", self._name)
            root = Path(f"/proc/{pid.strip()}/root")
            if await sandbox_threads.run(self.spec.workspace.samefile, f"{root}{WORKSPACE}"):
                self._root = root

    async def _reap(self, output: Reader) -> None:
        client = self._clients[output]
        try:
            while client.poll() is None:
                await asyncio.sleep(0.1)
        finally:
            del self._clients[output]
            if client.poll() is None:
                client.kill()
                await sandbox_threads.run(client.wait)

    def _spawn(self, *arguments: str) -> subprocess.Popen[bytes]:
        return spawn([*scripts.entering(), self._backend.program, *arguments], self._backend.environ)


def _mount(source: Path, inside: str, *options: str) -> str:
    fields = io.StringIO()
    csv.writer(fields).writerow(["type=bind", f"source={source.resolve()}", f"target={inside}", *options])
    return "--mount=" + fields.getvalue().strip()
