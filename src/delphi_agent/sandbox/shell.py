"""What all back ends share: a keeper shell that holds the sandbox open, and the commands that run in it."""

import asyncio
import shlex
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from delphi_agent.sandbox import scripts
from delphi_agent.sandbox.base import WORKSPACE, SandboxError, SandboxSpec, sandbox_threads
from delphi_agent.sandbox.command import Command
from delphi_agent.sandbox.disk import DiskMeter
from delphi_agent.sandbox.leftovers import Scratch
from delphi_agent.sandbox.pipes import Reader, Writer
from delphi_agent.tasks import cancel_all, uninterrupted

START_SECONDS = 60
ANSWER_SECONDS = 10  # a keeper that takes longer is given up, with its sandbox
KILL_SECONDS = 2  # likewise, for a command that does not report its death
DISK_CHECK_SECONDS = 0.1


class ShellSandbox(ABC):
    """A back end says how to launch the keeper and how to end it."""

    folder = WORKSPACE  # where commands start
    pipes = "/run/delphi/pipes"  # where the keeper sees the scratch folder
    setup = ""  # shell code that runs before each command
    silence = 0.1  # how long to wait for more output from what a command left running

    scratch: Scratch
    process: subprocess.Popen[bytes]

    def __init__(self, spec: SandboxSpec) -> None:
        self.spec = spec
        self._connected = False
        self._asking = asyncio.Lock()
        self._closing: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._commands: list[Command] = []
        self._fifos = 0
        self._running = 0
        self._watching = False
        self._notices: list[str] = []
        self._memory_kills = 0

    @abstractmethod
    def launch(self) -> subprocess.Popen[bytes]:
        """Starts the keeper. Runs in a thread."""

    @abstractmethod
    def end(self) -> None:
        """Returns when the keeper, whose input is closed, and all else inside are gone. Runs in a thread."""

    async def started(self, command: Command) -> None:  # noqa: B027
        """Hears of each command once it has a process group."""

    async def memory_kills(self, status: int) -> int:
        """How many processes the kernel has killed for memory so far. Asked after each command."""
        return 0

    @property
    def alive(self) -> bool:
        return self._closing is None and self.process.poll() is None

    async def open(self) -> Self:
        try:
            await uninterrupted(self._connect())
            async with asyncio.timeout(START_SECONDS):
                if await self._answers.number() is not None:
                    return self
                complaint = (await self._complaints.read()).decode(errors="replace").strip()
        except OSError as error:
            complaint = str(error) or f"no answer in {START_SECONDS} s"
        except asyncio.CancelledError:
            await self.close()
            raise
        await self.close()
        raise SandboxError(f"The sandbox did not start: {complaint}")

    async def run(
        self,
        argv: Sequence[str],
        on_output: Callable[[bytes], None],
        env: Mapping[str, str] | None = None,
        read_only: bool = False,
    ) -> int:
        script = scripts.command(argv, env or {}, self.folder, self.spec.limits, self.setup)
        if "\0" in script:
            raise SandboxError("A command cannot hold a NUL character. Write it as an escape: printf '\\0'.")
        starting = asyncio.create_task(self._start(script, on_output))
        self._running += 1
        try:
            command = await asyncio.shield(starting)
            status = await command.wait()
            await command.drain(self.silence)
        except asyncio.CancelledError:
            # One that writes nothing is given longer, since giving up takes the other commands along.
            await uninterrupted(self._kill(starting, ANSWER_SECONDS if read_only else KILL_SECONDS))
            raise
        finally:
            self._running -= 1
        if not read_only:
            for notice in await self._limits_hit(status):
                on_output(f"\n[{notice}]\n".encode())
        return status

    async def busy(self) -> bool:
        try:
            return self._watching and await uninterrupted(self.ask("is_busy"))
        except SandboxError:
            return True  # it is closing, and what ran in it may not be dead yet

    async def close(self) -> None:
        if self._connected:
            await uninterrupted(self._closed())

    async def dispatch(self, script: str) -> tuple[Reader, Reader]:
        """Starts a command's script, and gives its stdout and stderr."""
        self._fifos += 1
        names = f"{self._fifos}.output", f"{self._fifos}.report"
        output, report = [Reader.of_new_fifo(self.scratch.path / name) for name in names]
        stdout, stderr = (shlex.quote(f"{self.pipes}/{name}") for name in names)
        try:
            await self.ask(f"({script}) </dev/null >{stdout} 2>{stderr} & disown")
        except SandboxError:
            output.close()
            report.close()
            raise
        return output, report

    async def ask(self, code: str) -> bool:
        """Runs shell code in the keeper, and tells whether it succeeded. Must not be cancelled."""
        request = code.encode(errors="replace")
        async with self._asking:
            if self.alive:
                self._requests.write(b"%d\n%b" % (len(request), request))
                with suppress(TimeoutError):
                    async with asyncio.timeout(ANSWER_SECONDS):
                        if (status := await self._answers.number()) is not None:
                            return status == 0
        self._begin_closing()
        raise SandboxError("The sandbox has stopped. The next command gets a new one, with an empty /tmp.")

    def background(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs `work` until it ends or the sandbox closes."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _connect(self) -> None:
        def prepare() -> None:
            self._disk = DiskMeter(self.spec.workspace, self.spec.limits.disk)
            self.scratch = Scratch()
            try:
                self.process = self.launch()
            except Exception:
                self.scratch.remove()
                raise

        await sandbox_threads.run(prepare)
        self._answers = Reader(self.process.stdout)
        self._complaints = Reader(self.process.stderr)
        self._requests = Writer(self.process.stdin)
        self._connected = True

    def _begin_closing(self) -> asyncio.Task[None]:
        self._closing = self._closing or asyncio.create_task(self._close())
        return self._closing

    async def _closed(self) -> None:
        await self._begin_closing()

    async def _close(self) -> None:
        def end() -> None:
            self.end()
            self.scratch.remove()

        self._requests.close()
        await sandbox_threads.run(end)
        self._answers.close()
        self._complaints.close()
        await cancel_all(self._tasks)
        for command in self._commands:
            await command.close()

    async def _start(self, script: str, on_output: Callable[[bytes], None]) -> Command:
        if not any(command.running for command in self._commands):  # or else the crowd may be that call's
            await self._make_room()
        try:
            command = Command(*await self.dispatch(script), on_output)
        except OSError as error:
            raise SandboxError(f"The command could not be started: {error.strerror}.") from error
        self._commands.append(command)
        if not self._watching:
            self._watching = True
            self.background(self._watch_disk())
        if not await command.started():
            raise SandboxError("The command could not be started: the sandbox was stopped or is full.")
        await self.started(command)
        return command

    async def _make_room(self) -> None:
        """A fork bomb outlives its call, and would leave no room for any later command."""
        pids = self.spec.limits.pids
        half = max(2, pids // 2)
        crowd = max(half, pids - max(8, pids // 8))
        if await self.ask(f"kill_crowd {crowd}"):
            self._notices.append(f"Background processes were killed: they had reached the limit of {pids}.")
            while await self.ask(f"kill_crowd {half}"):
                await asyncio.sleep(0.01)

    async def _kill(self, starting: asyncio.Task[Command], seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                command = await asyncio.shield(starting)
                await self.ask(f"kill_tree {command.group}")
                await command.wait()
            await command.drain(self.silence, longest=self.silence)
        except (SandboxError, TimeoutError):
            await self.close()
            await cancel_all([starting])

    async def _limits_hit(self, status: int) -> list[str]:
        if self.alive:
            await uninterrupted(self._enforce_disk_limit())
        if self.alive and (kills := await self.memory_kills(status)) > self._memory_kills:
            self._memory_kills = kills
            self._notices.append(
                f"A process was killed: the memory limit is {_size(self.spec.limits.memory)}."
            )
        if status == 128 + signal.SIGXFSZ:
            self._notices.append(self._disk_notice)
        notices, self._notices = self._notices, []
        return list(dict.fromkeys(notices))

    @property
    def _disk_notice(self) -> str:
        return f"Stopped at the workspace's disk limit of {_size(self.spec.limits.disk)}. Delete some files."

    async def _watch_disk(self) -> None:
        """Lasts while anything runs, so that an idle sandbox costs nothing."""
        with suppress(SandboxError):
            while self._running or await self.ask("is_busy") or self._running:
                await asyncio.sleep(DISK_CHECK_SECONDS)
                await self._enforce_disk_limit()
        self._watching = False

    async def _enforce_disk_limit(self) -> None:
        with suppress(SandboxError):
            if await self._disk.grew_past_limit():
                self._notices.append(self._disk_notice)
                await self.ask("kill_all")


def _size(size: int) -> str:
    return f"{size / (1 << 20):g} MB"
