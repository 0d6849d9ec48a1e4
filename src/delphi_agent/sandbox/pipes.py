"""Pipes to and from a sandbox."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import IO


class Reader(asyncio.StreamReader):
    transport: asyncio.ReadTransport

    @classmethod
    async def of(cls, pipe: IO[bytes] | None) -> "Reader":
        reader = cls()
        reader.transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), pipe
        )
        return reader

    @classmethod
    async def of_new_fifo(cls, path: Path) -> "Reader":
        """A named pipe that the sandbox's user can write to. It ends once a writer has come and gone."""
        os.mkfifo(path)
        path.chmod(0o622)
        return await cls.of(os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0))

    async def number(self) -> int | None:
        """The next line that holds a number, past any warnings of the shell. None if there is none."""
        with suppress(ValueError):  # an endless line, from a command that has found the pipe
            for _ in range(20):
                if (line := await self.readline()).strip().isdigit():
                    return int(line)
        return None

    def close(self) -> None:
        self.transport.close()


async def writer_of(pipe: IO[bytes] | None) -> asyncio.WriteTransport:
    transport, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, pipe)
    return transport
