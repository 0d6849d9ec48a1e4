"""Structured logging to stderr: a record's `extra=` fields, and the run that it was written in."""

import logging
from contextvars import ContextVar
from functools import cache
from json import dumps
from typing import Any

from delphi_agent.data import iso
from delphi_agent.telemetry.log_writer import QueuedHandler

current_run: ContextVar[str | None] = ContextVar("current_run", default=None)

# `color_message` is uvicorn's copy of the message, with terminal codes.
_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)]}


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    run_id = current_run.get()
    extra = {key: value for key, value in vars(record).items() if key not in _NOT_EXTRA}
    return {"run_id": run_id, **extra} if run_id else extra


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": iso(int(record.created * 1000)),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return dumps(line | _fields(record) | line, default=str)  # these come first, and win over a field


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        time = iso(int(record.created * 1000))
        fields = "".join(
            f" {key}={dumps(value, default=str, ensure_ascii=False)}"
            for key, value in _fields(record).items()
        )
        # Escaped, so that a caller's text cannot pass for a line of its own.
        return f"{time} {record.levelname} {record.name}: {record.message}{fields}".translate(_CONTROLS)


@cache
def _handler() -> QueuedHandler:
    return QueuedHandler(2)


def flush() -> None:
    """Waits a short while for the lines that are not written yet."""
    _handler().flush()


def configure(level: str, json: bool) -> None:
    """Sets up the root logger. For entry points only: a host application has its own set-up."""
    number = logging.getLevelNamesMapping()[level]
    logging.captureWarnings(True)  # or they would go to stderr directly
    _handler().setFormatter(_JsonFormatter() if json else _TextFormatter())
    root = logging.getLogger()
    root.addHandler(_handler())
    # Below WARNING, libraries log URLs, queries and bodies, which may hold prompts and secrets.
    root.setLevel(max(number, logging.WARNING))
    logging.getLogger("delphi_agent").setLevel(number)
    logging.getLogger("uvicorn.error").setLevel(max(number, logging.INFO))
