"""Pipes to and from a sandbox.

These watch their descriptors themselves. uvloop's pipe transports close a descriptor twice, and the second
time its number may already stand for a file that another thread has opened.
"""

import asyncio
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from delphi_agent.sandbox.base import sandbox_threads


def _without_blocking(pipe: IO[bytes] | None) -> IO[bytes]:
    assert pipe
    os.set_blocking(pipe.fileno(), False)
    return pipe


def _open_new_fifo(path: Path) -> IO[bytes]:
    """A named pipe that the sandbox's user can open. It ends once a writer has come and gone. Blocks."""
    os.mkfifo(path)
    path.chmod(0o666)
    return os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0)


class Reader(asyncio.StreamReader):
    def __init__(self, pipe: IO[bytes] | None) -> None:
        super().__init__()
        self._pipe = _without_blocking(pipe)
        self._events = asyncio.get_running_loop()
        self.set_transport(self)  # type: ignore[arg-type]  # it only pauses and resumes one
        self.resume_reading()

    @property
    def closed(self) -> bool:
        return self._pipe.closed

    def pause_reading(self) -> None:
        if not self._pipe.closed:
            self._events.remove_reader(self._pipe.fileno())

    def resume_reading(self) -> None:
        if not self._pipe.closed:
            self._events.add_reader(self._pipe.fileno(), self._take)

    def _take(self) -> None:
        with suppress(BlockingIOError):
            if data := os.read(self._pipe.fileno(), 1 << 16):
                self.feed_data(data)
            else:
                self.close()

    async def number(self) -> int | None:
        """The next line that holds a number, past any warnings of the shell. None if there is none."""
        with suppress(ValueError):  # an endless line, from a command that has found the pipe
            for _ in range(20):
                if (line := await self.readline()).strip().isdigit():
                    return int(line)
        return None

    def close(self) -> None:
        if not self._pipe.closed:
            self.pause_reading()
            self._pipe.close()
            self.feed_eof()


class Writer:
    def __init__(self, pipe: IO[bytes] | None) -> None:
        self._pipe = _without_blocking(pipe)
        self._events = asyncio.get_running_loop()
        self._unsent = bytearray()
        self._last = False

    def write(self, data: bytes, last: bool = False) -> None:
        """After the `last` data the pipe closes."""
        if not self._pipe.closed:
            self._unsent += data
            self._last = last
            self._send()

    def _send(self) -> None:
        descriptor = self._pipe.fileno()
        try:
            del self._unsent[: os.write(descriptor, self._unsent)]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            return self.close()
        if self._unsent:
            self._events.add_writer(descriptor, self._send)
        elif self._last:
            self.close()
        else:
            self._events.remove_writer(descriptor)

    def close(self) -> None:
        if not self._pipe.closed:
            self._events.remove_writer(self._pipe.fileno())
            self._pipe.close()


class Fifos:
    """The named pipes of one sandbox's commands."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = 0
        self._names: dict[Reader, str] = {}

    def name_of(self, reader: Reader) -> str:
        return self._names.get(reader, "gone")

    async def open_pair(self) -> tuple[Reader, Reader]:
        """Also removes those that have been closed. Must not be cancelled."""
        self._count += 1
        names = f"{self._count}.output", f"{self._count}.report"
        unused = [self._names.pop(reader) for reader in list(self._names) if reader.closed]

        def make() -> list[IO[bytes]]:
            for name in unused:
                (self._folder / name).unlink(missing_ok=True)
            with ExitStack() as undo:
                pipes = [undo.enter_context(_open_new_fifo(self._folder / name)) for name in names]
                undo.pop_all()
            return pipes

        output, report = map(Reader, await sandbox_threads.run(make))
        self._names.update(zip((output, report), names, strict=True))
        return output, report
