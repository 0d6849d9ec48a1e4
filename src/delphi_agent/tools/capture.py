"""Collects a command's output in bounded memory."""

import asyncio
import codecs
from collections.abc import Callable

from delphi_agent.sandbox.base import in_megabytes
from delphi_agent.tools.environment import OUTPUTS
from delphi_agent.tools.output import MAX_BYTES, tail
from delphi_agent.tools.saved_outputs import SavedOutputs

UPDATE_SECONDS = 0.1
FLOOD_BYTES, FLOOD_UPDATE_SECONDS = 1 << 20, 1.0  # past this much output, updates come less often
UPDATE_CHARACTERS = 4096
MAX_SAVED_BYTES = 8 << 20  # of one command


class Capture:
    """Keeps the end for the result and the start for a file, and shows what is new as it arrives."""

    def __init__(self, update: Callable[[str], None], outputs: SavedOutputs) -> None:
        self._update = update
        self._outputs = outputs
        self._start = bytearray()
        self._reserved = 0
        self._end = ""
        self._unshown = ""
        self._size = 0
        self._newlines = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._timer: asyncio.TimerHandle | None = None

    def add(self, chunk: bytes) -> None:
        if len(self._start) == self._size < MAX_SAVED_BYTES:  # nothing is missing so far
            kept = chunk[: MAX_SAVED_BYTES - self._size]
            if self._size + len(kept) <= MAX_BYTES or self._reserve(self._size + len(kept)):
                self._start += kept
        self._size += len(chunk)
        self._newlines += chunk.count(b"\n")
        text = self._decoder.decode(chunk)
        self._end += text
        if len(self._end) > 4 * MAX_BYTES:
            self._end = self._end[-2 * MAX_BYTES :]
        self._unshown = (self._unshown + text)[-UPDATE_CHARACTERS:]
        if self._unshown and not self._timer:
            seconds = UPDATE_SECONDS if self._size < FLOOD_BYTES else FLOOD_UPDATE_SECONDS
            self._timer = asyncio.get_running_loop().call_later(seconds, self._show)

    def stop_updates(self) -> None:
        if self._timer:
            self._timer.cancel()

    async def finish(self) -> str:
        """The text for the model. If it is cut, it names the file that holds more."""
        self.stop_updates()
        text, cut = tail(self._end + self._decoder.decode(b"", final=True))
        if not cut:
            self._outputs.release(self._reserved)
            return text
        saved = await self._save()
        lines = self._newlines + (not text.endswith("\n"))
        return f"{text.rstrip()}\n\n[This is the end of {lines} lines, {self._size} bytes. {saved}]"

    def _show(self) -> None:
        text, self._unshown, self._timer = self._unshown, "", None
        self._update(text)

    def _reserve(self, size: int) -> bool:
        """Only an output that will be saved takes room, since that may cost an older one."""
        if size > self._reserved and self._outputs.reserve(size - self._reserved):
            self._reserved = size
        return size <= self._reserved

    async def _save(self) -> str:
        if not (self._start and self._reserve(len(self._start))):
            return "It was not saved: this tenant has its full share of the room for outputs"
        try:
            name = await self._outputs.save(self._start)
        except OSError as error:
            return f"It could not be saved: {error.strerror}"
        whole = len(self._start) == self._size
        return (
            f"{'Full output' if whole else f'The first {in_megabytes(len(self._start))}'}: {OUTPUTS}/{name}"
        )
