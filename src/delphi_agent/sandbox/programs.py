"""Finding and starting the host's programs."""

import atexit
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from delphi_agent.sandbox.base import SandboxError, sandbox_threads
from delphi_agent.sandbox.leftovers import Scratch

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin"


@cache
def ripgrep() -> Path:
    """The system's ripgrep, or else the one that is installed with this package."""
    folders = [SYSTEM_PATH, sysconfig.get_path("scripts"), *os.get_exec_path()]
    found = shutil.which("rg", path=os.pathsep.join(folders))
    if not found:
        raise SandboxError("ripgrep (rg) is missing. Install it: apt install ripgrep.")
    return Path(found).resolve()


_copies: dict[Path, Path] = {}


def under_a_neutral_path(program: Path) -> Path:
    """A mount shows the path of its source, which must not tell where the server is installed. Blocks."""
    if str(program.parent) in SYSTEM_PATH.split(":"):
        return program
    if not (program in _copies and _copies[program].exists()):  # hosts clear their temporary folder
        scratch = Scratch()
        atexit.register(scratch.remove)
        copy = scratch.path / program.name
        try:
            copy.hardlink_to(program)
        except OSError:
            shutil.copy(program, copy)
        _copies[program] = copy
    return _copies[program]


def spawn(argv: Sequence[str], env: Mapping[str, str], keep: Sequence[int] = ()) -> subprocess.Popen[bytes]:
    """Starts a program with pipes on all three streams. Call it in a thread.

    The event loop's own subprocesses would fork, which copies the server's page tables; Popen uses vfork.
    """
    pipe = subprocess.PIPE
    try:
        return subprocess.Popen(
            argv,
            bufsize=0,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=env,
            pass_fds=keep,
            start_new_session=True,
        )
    except OSError as error:
        raise SandboxError(f"Could not start {argv[0]}: {error.strerror}.") from error


async def output_of(argv: Sequence[str], env: Mapping[str, str], timeout: float) -> str:
    """Runs a program to its end. A failure raises SandboxError with what the program said."""

    def run() -> str:
        with spawn(argv, env) as process:
            try:
                output, complaint = process.communicate(timeout=timeout)
            except subprocess.TimeoutExpired:
                process.kill()
                raise SandboxError(f"{argv[0]} gave no answer in {timeout:g} s.") from None
        if process.returncode:
            raise SandboxError(complaint.decode(errors="replace").strip())
        return output.decode(errors="replace")

    return await sandbox_threads.run(run)
