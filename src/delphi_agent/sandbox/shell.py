"""What all back ends share: a keeper shell that holds the sandbox open, and the life of a command in it."""

import asyncio
import shlex
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from delphi_agent.sandbox import scripts
from delphi_agent.sandbox.base import WORKSPACE, SandboxError, SandboxSpec
from delphi_agent.sandbox.disk import DiskMeter
from delphi_agent.sandbox.leftovers import Scratch
from delphi_agent.sandbox.pipes import Reader, writer_of
from delphi_agent.tasks import cancel_all, uninterrupted

KILLED = 128 + signal.SIGKILL
CHUNK = 1 << 16
ANSWER_SECONDS = 10  # a keeper that takes longer is given up, with its sandbox
START_SECONDS = 60
DRAIN_SECONDS = 3  # the longest that a talkative background process holds up its call
DISK_CHECK_SECONDS = 0.1


@dataclass
class Command:
    output: Reader
    report: Reader
    on_output: Callable[[bytes], None] | None  # None once its call is over
    group: int | None = None
    received: int = 0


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
        self._asking = asyncio.Lock()
        self._closing: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._notices: list[str] = []
        self._commands = 0
        self._memory_kills = 0

    @abstractmethod
    def launch(self) -> subprocess.Popen[bytes]:
        """Starts the keeper. Runs in a thread."""

    @abstractmethod
    def end(self) -> None:
        """Returns when the keeper, whose input is closed, and all else inside are gone. Runs in a thread."""

    async def started(self, group: int) -> None:  # noqa: B027
        """Hears of each command's process group."""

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
                if await self._answers.number() is None:
                    complaint = (await self._complaints.read()).decode(errors="replace").strip()
                    raise SandboxError(f"The sandbox did not start: {complaint}")
        except BaseException as error:
            if hasattr(self, "_requests"):
                await self.close()
            if isinstance(error, TimeoutError):
                raise SandboxError(f"The sandbox did not start in {START_SECONDS} s.") from None
            raise
        self.background(self._watch_disk())
        return self

    async def run(
        self, argv: Sequence[str], on_output: Callable[[bytes], None], env: Mapping[str, str] | None = None
    ) -> int:
        script = scripts.command(argv, env or {}, self.folder, self.spec.limits, self.setup)
        if "\0" in script:
            raise SandboxError("A command cannot hold a NUL character. Write it as an escape: printf '\\0'.")
        starting = asyncio.ensure_future(self._start(script, on_output))
        try:
            command, pump = await asyncio.shield(starting)
            status = await command.report.number()
        except asyncio.CancelledError:
            await uninterrupted(self._kill(starting))
            raise
        try:
            await self._drain(command, pump)
        finally:
            command.on_output = None
        status = KILLED if status is None else status
        for notice in await self._limits_hit(status):
            on_output(f"\n[{notice}]\n".encode())
        return status

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await uninterrupted(asyncio.wait([self._closing]))
        self._closing.result()

    async def dispatch(self, script: str) -> tuple[Reader, Reader]:
        """Starts a command's script, and gives its stdout and stderr."""
        self._commands += 1
        names = f"{self._commands}.output", f"{self._commands}.report"
        output, report = [await Reader.of_new_fifo(self.scratch.path / name) for name in names]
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
        self._closing = self._closing or asyncio.create_task(self._close())
        raise SandboxError("The sandbox has stopped. The next command gets a new one, with an empty /tmp.")

    def background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `work` until it ends or the sandbox closes."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _connect(self) -> None:
        def prepare() -> None:
            self.scratch = Scratch()
            try:
                self._disk = DiskMeter(self.spec.workspace, self.spec.limits.disk)
                self.process = self.launch()
            except (OSError, SandboxError) as error:
                self.scratch.remove()
                raise SandboxError(f"The sandbox did not start: {error}") from error

        await asyncio.to_thread(prepare)
        self._answers = await Reader.of(self.process.stdout)
        self._complaints = await Reader.of(self.process.stderr)
        self._requests = await writer_of(self.process.stdin)

    async def _close(self) -> None:
        def end() -> None:
            try:
                self.end()
            finally:
                self.scratch.remove()

        if not self._requests.is_closing():
            self._requests.abort()
        try:
            await asyncio.to_thread(end)
        finally:
            self._answers.close()
            self._complaints.close()
            await cancel_all(self._tasks)

    async def _start(
        self, script: str, on_output: Callable[[bytes], None]
    ) -> tuple[Command, asyncio.Task[None]]:
        # A fork bomb outlives its call, and would leave no room for any later command.
        pids = self.spec.limits.pids
        if await self.ask(f"has_tasks {pids - pids // 8} && {{ kill_all; true; }}"):
            self._notices.append(f"Background processes were killed: they had reached the limit of {pids}.")
            while await self.ask(f"has_tasks {max(2, pids // 2)} && {{ kill_all; true; }}"):
                await asyncio.sleep(0.01)
        command = Command(*await self.dispatch(script), on_output)
        pump = self.background(self._pump(command))
        command.group = await command.report.number()
        if command.group:
            await self.started(command.group)
        return command, pump

    async def _pump(self, command: Command) -> None:
        """Reads on after the call, so that a background process is not killed by a broken pipe."""
        try:
            while chunk := await command.output.read(CHUNK):
                command.received += len(chunk)
                if command.on_output is None:
                    await asyncio.sleep(0.01)
                    continue
                command.on_output(chunk)
                if len(chunk) == CHUNK:
                    await asyncio.sleep(0.001)  # endless output must not take the server's core
        finally:
            command.output.close()

    async def _drain(self, command: Command, pump: asyncio.Task[None]) -> None:
        """Waits for the end of the output, or for silence if a background process holds it open."""
        for _ in range(round(DRAIN_SECONDS / self.silence)):
            received = command.received
            await asyncio.wait([pump], timeout=self.silence)
            if pump.done() or command.received == received:
                return

    async def _kill(self, starting: "asyncio.Future[tuple[Command, asyncio.Task[None]]]") -> None:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                command, pump = await asyncio.shield(starting)
                if command.group:
                    await self.ask(f"kill -9 -- -{command.group}")
                    await command.report.number()
                await asyncio.wait([pump], timeout=self.silence)
                command.on_output = None
        except (SandboxError, TimeoutError):
            await self.close()
            await cancel_all([starting])

    async def _limits_hit(self, status: int) -> list[str]:
        limits = self.spec.limits
        if self.alive:
            await uninterrupted(self._enforce_disk_limit())
            kills = await self.memory_kills(status)
            if kills > self._memory_kills:
                self._memory_kills = kills
                self._notices.append(f"A process was killed: the memory limit is {_size(limits.memory)}.")
        if status == 128 + signal.SIGXFSZ:
            self._notices.append(self._disk_notice)
        notices, self._notices = self._notices, []
        return list(dict.fromkeys(notices))

    @property
    def _disk_notice(self) -> str:
        return f"Stopped at the workspace's disk limit of {_size(self.spec.limits.disk)}. Delete some files."

    async def _watch_disk(self) -> None:
        while self.alive:
            await asyncio.sleep(DISK_CHECK_SECONDS)
            await self._enforce_disk_limit()

    async def _enforce_disk_limit(self) -> None:
        with suppress(SandboxError):
            if await self._disk.grew_past_limit():
                self._notices.append(self._disk_notice)
                await self.ask("kill_all")


def _size(size: int) -> str:
    return f"{size / (1 << 20):.4g} MB"
