"""Writes log lines from a thread, so that a full pipe or a frozen disk never stops whoever logs."""

import logging
import os
import select
import threading

from delphi_agent.telemetry import metrics

MOST_QUEUED_BYTES = 4 << 20
FLUSH_SECONDS = 2


class QueuedHandler(logging.Handler):
    """Drops and counts the lines that do not fit in its queue. Python flushes it at exit."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        # Not sys.stderr: a thread that is stuck in it holds a lock that Python needs in order to exit.
        self._descriptor = descriptor
        self._changed = threading.Condition()
        self._lines: list[bytes] = []
        self._unwritten = 0  # bytes, including those that the thread is writing
        threading.Thread(target=self._write_all, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = f"{self.format(record)}\n".encode(errors="backslashreplace")
        except Exception as error:
            line = f"A log line at {record.pathname}:{record.lineno} is broken: {error!r}\n".encode()
        with self._changed:
            if self._unwritten + len(line) > MOST_QUEUED_BYTES:
                return metrics.LOG_LINES_DROPPED.inc()
            self._lines.append(line)
            self._unwritten += len(line)
            self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten, FLUSH_SECONDS)

    def _write_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                lines, self._lines = self._lines, []
            for batch in _batches(lines):
                self._write(batch)
                with self._changed:
                    self._unwritten -= len(batch)
                    self._changed.notify_all()

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                poll = select.poll()
                poll.register(self._descriptor, select.POLLOUT)
                poll.poll()
            except OSError:  # a full disk, or a pipe that nobody reads any more
                return metrics.LOG_LINES_DROPPED.inc(data.count(b"\n"))


def _batches(lines: list[bytes]) -> list[bytes]:
    """Joins lines up to the size that a pipe takes in one piece, so that workers' lines do not mix."""
    batches = [b""]
    for line in lines:
        if len(batches[-1]) + len(line) > select.PIPE_BUF:
            batches.append(b"")
        batches[-1] += line
    return batches
