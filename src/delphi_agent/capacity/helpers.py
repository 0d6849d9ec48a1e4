"""Starts helper processes, for work whose time and memory only the kernel can limit."""

import subprocess
import sys

from delphi_agent.errors import Unavailable


def start_helper(program: str, purpose: str) -> subprocess.Popen[bytes]:
    """Runs Python code with the server's import path. `purpose` is for errors, as in "checks schemas"."""
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", f"import sys; sys.path[:] = sys.argv[1:]; {program}", *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must not end it, since runs need it while they drain
        )
    except OSError as error:
        raise Unavailable(f"The process that {purpose} cannot start: {error.strerror}.") from error
