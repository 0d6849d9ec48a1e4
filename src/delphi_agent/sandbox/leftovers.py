"""Names for what a process puts on its host, so that another can tell when it has been left behind."""

import os
import re
import secrets
import shutil
import socket
import tempfile
import zlib
from functools import cache
from pathlib import Path


def new_name() -> str:
    return f"delphi-{_pid_space()}-{os.getpid()}-{secrets.token_hex(6)}"


def shared_name(pid: int, number: int) -> str:
    """A name that several processes can work out, for something that lasts as long as the process `pid`."""
    return f"delphi-{_pid_space()}-{pid}-{number % (1 << 48):012x}"


def is_abandoned(name: str) -> bool:
    """Whether the process that made this name is known to be dead."""
    match = re.fullmatch(rf"delphi-{_pid_space()}-(\d{{1,9}})-[0-9a-f]{{12}}", name)
    if not match:
        return False
    try:
        os.kill(int(match[1]), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


class Scratch:
    """A temporary folder that a sandbox's user may read once it is mounted, and no other user of the host."""

    def __init__(self) -> None:
        self._private = Path(tempfile.gettempdir(), new_name())
        self._private.mkdir(0o700)
        self.path = self._private / "files"
        self.path.mkdir()
        self.path.chmod(0o755)

    def remove(self) -> None:
        shutil.rmtree(self._private, ignore_errors=True)


def sweep_scratch() -> None:
    for folder in Path(tempfile.gettempdir()).glob("delphi-*"):
        if is_abandoned(folder.name):
            shutil.rmtree(folder, ignore_errors=True)


@cache
def _pid_space() -> str:
    """Tells apart hosts and containers, in which one process id means different processes."""
    namespace = os.path.basename(os.path.realpath("/proc/self/ns/pid"))
    return f"{zlib.crc32((socket.gethostname() + namespace).encode()):08x}"
