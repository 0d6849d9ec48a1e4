"""The tool protocol."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Generic, TypeVar

from delphi_agent.data import digest
from delphi_agent.llm.messages import Image, Text, ToolCall, ToolResult
from delphi_agent.llm.provider import ToolSpec

C = TypeVar("C")
Arguments = dict[str, Any]


class Category(StrEnum):
    """What kind of thing a tool does. Roles and tenants allow or deny tools by it."""

    READONLY = "READONLY"
    MUTATING = "MUTATING"
    EXECUTABLE = "EXECUTABLE"
    INSTRUCTIONAL = "INSTRUCTIONAL"
    ORCHESTRATION = "ORCHESTRATION"


class ToolError(Exception):
    """A failure whose message is written for the model."""


@dataclass(slots=True)
class Output:
    """What a tool returns."""

    text: str
    is_error: bool = False
    images: list[Image] = field(default_factory=list)
    details: dict[str, Any] | None = None
    pin: str | None = None

    @classmethod
    def of_error(cls, error: BaseException) -> "Output":
        return cls(
            str(error) if isinstance(error, ToolError) else f"The tool failed with {error!r}", is_error=True
        )

    def answering(self, call: ToolCall) -> ToolResult:
        return ToolResult(
            tool_call_id=call.id,
            tool_name=call.name,
            content=[Text(text=self.text), *self.images],
            is_error=self.is_error,
            details=self.details,
            pin=self.pin,
        )


class Interrupted(Exception):
    """Attach as the cause of a CancelledError to keep what a tool had produced when it was aborted."""


@dataclass(frozen=True, eq=False)
class Tool(ToolSpec, Generic[C]):
    """Something the model can call.

    `run` gets valid arguments and a context of the host's choosing. Whatever it raises becomes an error
    result. An abort cancels it, and it must have stopped its effects when the cancellation leaves it.
    """

    run: Callable[[Arguments, C], Awaitable[Output]]
    category: Category = Category.MUTATING
    parallel: bool = False  # may run beside the calls next to it
    changes_files: bool = False  # its result is committed with a snapshot
    repeatable: bool = False  # has no effect outside the workspace, so it may run again after a crash
    prepare: Callable[[Arguments], Arguments] | None = None  # mends known misshapes before validation

    @property
    def runs_side_by_side(self) -> bool:
        """A call that changes files always runs alone, so that its snapshot holds its changes only."""
        return self.parallel and not self.changes_files


def legal_name(text: str) -> str:
    """A tool name that every provider accepts.

    One that must change ends in a hash. It depends on `text` alone, so that policies can rely on it.
    """
    legal = re.sub(r"[^A-Za-z0-9_-]", "_", text)
    if legal == text and 0 < len(text) <= 64:
        return text
    return f"{legal[:55]}_{digest(text)[:8]}"
