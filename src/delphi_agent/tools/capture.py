"""Collects a command's output in bounded memory."""

import asyncio
import codecs
import secrets
from collections.abc import Callable
from pathlib import Path

from delphi_agent.tasks import uninterrupted
from delphi_agent.tools.environment import OUTPUTS
from delphi_agent.tools.output import MAX_BYTES, tail

UPDATE_SECONDS = 0.1
UPDATE_CHARACTERS = 4096
MAX_SAVED_BYTES = 8 << 20  # of one command
MAX_SAVED_FILES = 16  # of one run; the oldest go first


class Capture:
    """Keeps the end for the result and the start for a file, and shows what is new as it arrives."""

    def __init__(self, update: Callable[[str], None], folder: Path) -> None:
        self._update = update
        self._folder = folder
        self._start = bytearray()
        self._end = ""
        self._unshown = ""
        self._size = 0
        self._newlines = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._timer: asyncio.TimerHandle | None = None

    def add(self, chunk: bytes) -> None:
        self._size += len(chunk)
        self._newlines += chunk.count(b"\n")
        self._start += chunk[: MAX_SAVED_BYTES - len(self._start)]
        text = self._decoder.decode(chunk)
        self._end += text
        if len(self._end) > 4 * MAX_BYTES:
            self._end = self._end[-2 * MAX_BYTES :]
        self._unshown = (self._unshown + text)[-UPDATE_CHARACTERS:]
        if self._unshown and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(UPDATE_SECONDS, self._show)

    def stop_updates(self) -> None:
        if self._timer:
            self._timer.cancel()

    async def finish(self) -> str:
        """The text for the model. If it is cut, it names the file that holds more."""
        self.stop_updates()
        text, cut = tail(self._end + self._decoder.decode(b"", final=True))
        if not cut:
            return text
        try:
            name = await uninterrupted(asyncio.to_thread(self._save))
            part = "Full output" if self._size <= MAX_SAVED_BYTES else f"The first {MAX_SAVED_BYTES >> 20} MB"
            saved = f"{part}: {OUTPUTS}/{name}"
        except OSError as error:
            saved = f"It could not be saved: {error.strerror}"
        lines = self._newlines + (not text.endswith("\n"))
        return f"{text.rstrip()}\n\n[This is the end of {lines} lines, {self._size} bytes. {saved}]"

    def _show(self) -> None:
        text, self._unshown, self._timer = self._unshown, "", None
        self._update(text)

    def _save(self) -> str:
        saved = sorted(self._folder.iterdir(), key=lambda path: path.stat().st_mtime_ns)
        for old in saved[: 1 - MAX_SAVED_FILES]:
            old.unlink(missing_ok=True)
        file = self._folder / f"{secrets.token_hex(4)}.log"
        file.write_bytes(self._start)
        file.chmod(0o644)
        return file.name
