"""One running command, as the server sees it."""

import asyncio
import signal
from collections.abc import Callable

from delphi_agent.sandbox.pipes import Reader

KILLED = 128 + signal.SIGKILL
CHUNK = 1 << 16
DRAIN_SECONDS = 3  # the longest that a talkative background process holds up its call


class Command:
    """`output` and `report` are the stdout and the stderr of `scripts.command`."""

    def __init__(self, output: Reader, report: Reader, on_output: Callable[[bytes], None]) -> None:
        self.group: int | None = None
        self._output = output
        self._report = report
        self._on_output: Callable[[bytes], None] | None = on_output
        self._status: int | None = None
        self._chunks = 0
        self._pump = asyncio.create_task(self._read())

    @property
    def running(self) -> bool:
        return bool(self.group) and self._status is None

    async def started(self) -> bool:
        self.group = await self._report.number()
        return bool(self.group)

    async def wait(self) -> int:
        if self._status is None:
            status = await self._report.number()
            self._status = KILLED if status is None else status
        return self._status

    async def drain(self, silence: float, longest: float = DRAIN_SECONDS) -> None:
        """Waits for the end of the output, or for silence if a background process holds it open."""
        for _ in range(round(longest / silence)):
            chunks = self._chunks
            await asyncio.wait([self._pump], timeout=silence)
            if self._pump.done() or self._chunks == chunks:
                break
        self._on_output = None

    async def close(self) -> None:
        self._on_output = None
        self._output.close()
        self._report.close()
        await self._pump

    async def _read(self) -> None:
        """Goes on after the call, so that a background process is not killed by a broken pipe."""
        while chunk := await self._output.read(CHUNK):
            self._chunks += 1
            if self._on_output:
                self._on_output(chunk)
            # The pauses keep endless output, in large pieces or small, from taking the server's core.
            if self._chunks > 1 or len(chunk) == CHUNK:
                await asyncio.sleep(0.001 if self._on_output else 0.01)
