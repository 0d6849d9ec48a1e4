"""The sandbox seam."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from delphi_agent.capacity.budget import Budget, Share
from delphi_agent.capacity.threads import Threads

WORKSPACE = "/workspace"
BIN = "/run/delphi/bin"  # programs that the server brings along
NOBODY = 65534  # the uid and gid of commands
NO_SANDBOX_HINT = (
    "Commands are off because no sandbox works on this server. "
    "Its log and `delphi doctor` give the cause, and how to mend it."
)

sandbox_threads = Threads("sandbox")

OnWait = Callable[[str], None]  # is given a line for the caller if a wait is long


class SandboxError(Exception):
    """A sandbox could not start, or broke. The message says how to mend it."""


@dataclass(frozen=True)
class Limits:
    cpu_quota: int  # microseconds per 100 ms
    memory: int
    pids: int
    disk: int

    @property
    def tmp(self) -> int:
        """The size of /tmp. It is kept in memory, so it must leave room for processes."""
        return min(self.disk, self.memory // 2)


@dataclass(frozen=True)
class SandboxSpec:
    workspace: Path  # /workspace inside
    limits: Limits
    mounts: Mapping[str, Path] = field(default_factory=dict)  # read-only folders, by their path inside
    image: str | None = None
    network: str = "none"
    disk_share: Share | None = None  # the workspace's share of its Disk. Without one, the disk is not watched


class Sandbox(Protocol):
    """One run's place for commands. Several may run in it at once."""

    notices: list[str]  # about limits that were hit. The next command's output ends with them

    @property
    def alive(self) -> bool:
        """False once it has been closed or has broken."""

    @property
    def overdrawn(self) -> bool:
        """Whether commands have taken more of the server's disk than their tenant may have."""

    async def wait_for_turn(self, on_wait: OnWait | None = None) -> None:
        """Waits while the tenant has more than its share of memory, and raises if that lasts."""

    async def run(
        self,
        argv: Sequence[str],
        on_output: Callable[[bytes], None],
        env: Mapping[str, str] | None = None,
        read_only: bool = False,
    ) -> int:
        """Runs a command in /workspace with no input, and returns its exit status (128 + n for signal n).

        stdout and stderr arrive merged, followed by a line in brackets if a limit stopped something.
        A `read_only` command leaves that line to the next one that is not.
        Cancelling kills the command and what it started before it returns.
        """

    async def busy(self) -> bool:
        """Whether anything may still be running."""

    async def close(self) -> None:
        """Kills all that still runs. Nothing writes to the workspace once this has returned."""


class Backend(Protocol):
    name: str
    owner: tuple[int, int] | None  # the uid and gid that workspace files need, if not the server's own

    @property
    def outputs(self) -> Budget:
        """The room for the saved outputs of commands."""

    async def start(self, spec: SandboxSpec, on_wait: OnWait | None = None) -> Sandbox:
        """Waits for the current tenant's turn, and raises if it does not come."""

    async def sweep(self) -> None:
        """Removes what dead nodes of this host left behind."""


def in_megabytes(size: int) -> str:
    megabytes = size / (1 << 20)
    return f"{megabytes:.0f} MB" if megabytes >= 10 else f"{megabytes:.2g} MB"


def refuse_network(spec: SandboxSpec, backend: str) -> None:
    if spec.network != "none":
        raise SandboxError(
            f"This agent asks for the Docker network {spec.network!r}, but the sandbox is {backend}. "
            "Set PI_SANDBOX=docker, or remove `network` from the agent."
        )
