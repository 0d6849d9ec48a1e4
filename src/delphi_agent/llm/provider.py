"""What a provider is given, and what it must do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

from delphi_agent.llm.messages import Message
from delphi_agent.llm.models import Model

if TYPE_CHECKING:
    from delphi_agent.llm.reply import Reply

ErrorKind = Literal["retry", "overflow", "signature", "final"]


@dataclass(frozen=True, eq=False)
class ToolSpec:
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON Schema


@dataclass(slots=True)
class Request:
    model: Model
    system: str
    messages: Sequence[Message]  # already repaired for this model
    tools: Sequence[ToolSpec]
    max_tokens: int
    cache: bool = True  # false for a request whose prefix will not be sent again
    cache_scope: str | None = None  # an opaque tenant id, for providers that keep caches apart


class ModelError(Exception):
    """A failed model call. `kind` tells the loop what to do about it."""

    def __init__(self, message: str, kind: ErrorKind = "final", retry_after: float | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after


class Provider(Protocol):
    async def stream(self, request: Request, reply: "Reply") -> None:
        """Makes one model call, and feeds its answer into `reply` as it arrives.

        Raises ModelError on failure, and never retries. An abort cancels the awaiting task.
        """
