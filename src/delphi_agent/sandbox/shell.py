"""What all back ends share: a keeper shell that holds the sandbox open, and the commands that run in it."""

import asyncio
import shlex
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from delphi_agent.sandbox import scripts
from delphi_agent.sandbox.base import (
    WORKSPACE,
    OnWait,
    SandboxError,
    SandboxSpec,
    in_megabytes,
    sandbox_threads,
)
from delphi_agent.sandbox.command import Command
from delphi_agent.sandbox.disk import DiskMeter, file_too_long, over_limit
from delphi_agent.sandbox.leftovers import Scratch
from delphi_agent.sandbox.pipes import Fifos, Reader, Writer
from delphi_agent.sandbox.pool import Place, Pool
from delphi_agent.tasks import cancel_all, uninterrupted

START_SECONDS = 60
ANSWER_SECONDS = 10  # a keeper that takes longer is given up, with its sandbox
KILL_SECONDS = 2  # likewise, for a command that does not report its death
WATCH_SECONDS = 0.2
# These two bound the server's descriptors.
MOST_COMMANDS = 4  # at a time. Others wait
MOST_LEFT_OPEN = 3  # outputs of ended calls that background processes still hold
STOPPED = "The sandbox has stopped. The next command gets a new one, with an empty /tmp."
MEMORY_SHORT = "A process was killed: the server is short of memory for commands. Run less at a time."


class ShellSandbox(ABC):
    """A back end says how to launch the keeper and how to end it."""

    folder = WORKSPACE  # where commands start
    pipes = "/run/delphi/pipes"  # where the keeper sees the scratch folder
    setup = ""  # shell code that runs before each command
    silence = 0.1  # how long to wait for more output from what a command left running
    least_memory = 2 << 20  # what an idle sandbox counts for

    scratch: Scratch
    process: subprocess.Popen[bytes]

    def __init__(self, spec: SandboxSpec, pool: Pool | None) -> None:
        self.spec = spec
        self.notices: list[str] = []
        self.pool = pool
        self.place: Place | None = None
        self._disk = spec.disk_share and DiskMeter(spec.workspace, spec.limits.disk, spec.disk_share)
        self._stopped_because: str | None = None
        self._turns = asyncio.Semaphore(MOST_COMMANDS)
        self._connected = False
        self._asking = asyncio.Lock()
        self._closing: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._commands: list[Command] = []
        self._running = 0
        self._has_run = False
        self._watching = False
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

    def reached_own_limit(self) -> bool:
        """Whether those kills were for the sandbox's own limit, and not for that of all sandboxes."""
        return True

    async def memory_used(self) -> int | None:
        """None if the pool measures it through cgroups, or if it cannot be measured."""
        return None

    async def root(self) -> Path | None:
        """Where the host sees the sandbox's file system, if it does."""
        return None

    async def signal_all(self, number: signal.Signals) -> None:
        """Signals every process but the keeper."""
        with suppress(SandboxError):
            await uninterrupted(self.ask("kill_all" if number == signal.SIGKILL else f"signal_all {number}"))

    def kill(self) -> None:  # noqa: B027
        """Begins to end everything inside, if there is a quicker way than `end`. Must not block."""

    @property
    def alive(self) -> bool:
        return self._closing is None and self.process.poll() is None

    @property
    def overdrawn(self) -> bool:
        return bool(self._disk and self._disk.overdrawn)

    async def wait_for_turn(self, on_wait: OnWait | None = None) -> None:
        if self.pool and self.place:
            await self.pool.wait_for_turn(self.place, on_wait)

    async def open(self, on_wait: OnWait | None = None) -> Self:
        if self.pool:
            self.place = await self.pool.enter(self.least_memory, self._stop, on_wait)
        try:
            await uninterrupted(self._connect())
            async with asyncio.timeout(START_SECONDS):
                if await self._answers.number() is not None:
                    return self
                complaint = (await self._complaints.read()).decode(errors="replace").strip()
        except OSError as error:
            complaint = str(error) or f"no answer in {START_SECONDS} s"
        except BaseException:
            await self.close()
            raise
        await self.close()
        raise SandboxError(self._stopped_because or f"The sandbox did not start: {complaint}")

    async def run(
        self,
        argv: Sequence[str],
        on_output: Callable[[bytes], None],
        env: Mapping[str, str] | None = None,
        read_only: bool = False,
    ) -> int:
        async with self._turns:
            largest_file = self._disk.largest_file if self._disk else self.spec.limits.disk
            script = scripts.command(argv, env or {}, self.folder, largest_file, self.setup)
            if "\0" in script:
                raise SandboxError(
                    "A command cannot hold a NUL character. Write it as an escape: printf '\\0'."
                )
            status = await self._run(script, on_output, read_only)
        if not read_only:
            for notice in await self._limits_hit(status, largest_file):
                on_output(f"\n[{notice}]\n".encode())
        return status

    async def _run(self, script: str, on_output: Callable[[bytes], None], read_only: bool) -> int:
        starting = asyncio.create_task(self._start(script, on_output))
        self._running += 1
        try:
            command = await asyncio.shield(starting)
            status = await command.wait()
            await command.drain(self.silence)
        except SandboxError as error:  # a limit that was hit is the better explanation
            notices, self.notices = self.notices, []
            raise SandboxError(
                self._stopped_because or " ".join([*dict.fromkeys(notices), str(error)])
            ) from error
        except asyncio.CancelledError:
            # One that writes nothing is given longer, since giving up takes the other commands along.
            await uninterrupted(self._kill(starting, ANSWER_SECONDS if read_only else KILL_SECONDS))
            raise
        finally:
            self._running -= 1
        return status

    async def busy(self) -> bool:
        try:
            return self._watching and await uninterrupted(self.ask("is_busy"))
        except SandboxError:
            return True  # it is closing, and what ran in it may not be dead yet

    async def close(self) -> None:
        if self._connected:
            await uninterrupted(self._closed())
        else:
            self._leave_pool()

    async def dispatch(self, script: str) -> tuple[Reader, Reader]:
        """Starts a command's script, and gives its stdout and stderr."""
        output, report = await self._fifos.open_pair()
        stdout, stderr = (
            shlex.quote(f"{self.pipes}/{self._fifos.name_of(pipe)}") for pipe in (output, report)
        )
        try:
            await self.ask(f"({script}) </dev/null >{stdout} 2>{stderr} & disown")
        except SandboxError:
            output.close()
            report.close()
            raise
        return output, report

    async def hand_over(self, command: Command) -> None:
        """Lets a process inside throw away a background process's output, so that the server need not."""
        fifo = shlex.quote(f"{self.pipes}/{self._fifos.name_of(command.output)}")
        # Opening it for writing too keeps the open for reading from waiting for a writer.
        await self.ask(f"{{ cat <&4 >/dev/null & disown; }} 3<>{fifo} 4<{fifo} 3>&-")

    async def ask(self, code: str) -> bool:
        """Runs shell code in the keeper, and tells whether it succeeded. Must not be cancelled."""
        return await self.ask_number(code) == 0

    async def ask_number(self, code: str) -> int:
        """As `ask`, but gives the status, or what the code has put in $answer."""
        request = code.encode(errors="replace")
        async with self._asking:
            if self.alive:
                self._requests.write(b"%d\n%b" % (len(request), request))
                with suppress(TimeoutError):
                    async with asyncio.timeout(ANSWER_SECONDS):
                        if (status := await self._answers.number()) is not None:
                            return status
        self._begin_closing()
        raise SandboxError(STOPPED)

    def background(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs `work` until it ends or the sandbox closes."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _connect(self) -> None:
        def prepare() -> None:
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
        self._fifos = Fifos(self.scratch.path)
        self._connected = True
        if self._stopped_because:
            self._begin_closing()

    def _stop(self, reason: str) -> None:
        self._stopped_because = reason
        self.notices.append(reason)
        if self._connected:
            self.kill()
            self._begin_closing()

    def _leave_pool(self) -> None:
        if self.pool and self.place:
            self.pool.leave(self.place)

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
        try:
            await sandbox_threads.run(end)
        finally:
            self._leave_pool()
        self._answers.close()
        self._complaints.close()
        await cancel_all(self._tasks)
        for command in list(self._commands):
            await command.close()

    async def _start(self, script: str, on_output: Callable[[bytes], None]) -> Command:
        if self._has_run and not any(command.running for command in self._commands):
            await self._make_room()  # only now, or else the crowd may be that of a call under way
        await self._forget_ended_commands()
        try:
            command = Command(*await self.dispatch(script), on_output)
        except OSError as error:
            reason = f"The command could not be started: {error.strerror}." if self.alive else STOPPED
            raise SandboxError(reason) from error
        self._commands.append(command)
        self._has_run = True
        if not self._watching:
            self._watching = True
            self.background(self._watch())
        if not await command.started():
            raise SandboxError("The command could not be started: the sandbox was stopped or is full.")
        await self.started(command)
        return command

    async def _forget_ended_commands(self) -> None:
        left_open = [command for command in self._commands if command.over and not command.output.closed]
        surplus = left_open[:-MOST_LEFT_OPEN]
        self._commands = [
            command
            for command in self._commands
            if not (command.over and command.output.closed) and command not in surplus
        ]
        for command in surplus:
            with suppress(SandboxError):
                await self.hand_over(command)
            await command.close()

    async def _make_room(self) -> None:
        """A fork bomb outlives its call, and would leave no room for any later command."""
        pids = self.spec.limits.pids
        half = max(2, pids // 2)
        crowd = max(half, pids - max(8, pids // 8))
        if await self.ask(f"kill_crowd {crowd}"):
            self.notices.append(f"Background processes were killed: they had reached the limit of {pids}.")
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

    async def _limits_hit(self, status: int, largest_file: int) -> list[str]:
        limits = self.spec.limits
        if self.alive and self._disk:
            await self._disk.read_free_space()
            if self._disk.worth_a_walk():
                await self._enforce_disk_limits(self._disk)
        if not self._stopped_because and (kills := await self.memory_kills(status)) > self._memory_kills:
            self._memory_kills = kills
            own_limit = f"A process was killed: the memory limit is {in_megabytes(limits.memory)}."
            self.notices.append(own_limit if self.reached_own_limit() else MEMORY_SHORT)
        if status == 128 + signal.SIGXFSZ:
            is_short = largest_file < limits.disk
            self.notices.append(file_too_long(largest_file) if is_short else over_limit(limits.disk))
        notices, self.notices = self.notices, []
        return list(dict.fromkeys(notices))

    async def _watch(self) -> None:
        """Lasts while anything runs, so that an idle sandbox costs nothing."""
        wake, busy = asyncio.Event(), True
        if self._disk:
            self._disk.watch(wake)
        try:
            while busy or self._running:
                with suppress(TimeoutError):
                    async with asyncio.timeout(WATCH_SECONDS):
                        await wake.wait()
                wake.clear()
                if self._disk and self._disk.worth_a_walk():
                    await self._enforce_disk_limits(self._disk)
                busy = bool(self._running) or await self.ask("is_busy")
                if self.pool and self.place and (used := await self.memory_used()) is not None:
                    self.pool.record(self.place, used)
        except SandboxError:
            pass
        finally:
            self._watching = False
            if self._disk:
                self._disk.unwatch()

    async def _enforce_disk_limits(self, disk: DiskMeter) -> None:
        """On a short disk, commands are paused for the walk. They could fill the rest in less time."""
        paused = disk.should_pause
        try:
            if paused:
                await self.signal_all(signal.SIGSTOP)
            if reason := await disk.reason_to_stop(self.root):
                self.notices.append(reason)
                await self.signal_all(signal.SIGKILL)
        finally:
            if paused:
                await self.signal_all(signal.SIGCONT)
