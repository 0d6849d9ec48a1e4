"""The shape of each event, for OpenAPI and for clients. The runtime writes plain JSON, for speed.

A reply:      run_started, message_start and message_end (user), message_start, message_delta...,
              message_end (assistant), run_completed
A tool call:  ..., message_end (assistant), tool_started, tool_updated..., tool_completed, message_start, ...
"""

from typing import Any, Literal

from pydantic import ConfigDict

from delphi_agent.data import Record
from delphi_agent.llm.messages import StopReason, Usage
from delphi_agent.protocol.runs import FailureType, PendingInput, SubagentState


class Envelope(Record):
    event_id: str | None  # null for what is said to the caller alone
    name: str
    run_id: str | None
    tenant_id: str
    namespace: str
    user_id: str
    session_id: str
    subagent_id: str | None
    timestamp: str
    data: dict[str, Any]


class RunStarted(Record):
    run_id: str
    session_id: str


class RunResumed(Record):
    reason: Literal["takeover", "input"]
    node_id: str


class QueueUpdated(Record):
    decision: Literal["QUEUED", "STEERED", "DROPPED"]
    queue_size: int
    active_run_id: str | None


class MessageStart(Record):
    role: Literal["user", "assistant"]


class Delta(Record):
    delta: str


class MessageEnd(MessageStart):
    entry_id: str
    text: str
    stop_reason: StopReason | None
    usage: Usage | None
    error: str | None = None


class ToolEvent(Record):
    tool_call_id: str
    tool_name: str


class ToolStarted(ToolEvent):
    args: dict[str, Any]


class ToolUpdated(ToolEvent):
    partial: str


class ToolCompleted(ToolEvent):
    entry_id: str
    result: str
    is_error: bool
    details: dict[str, Any] | None
    files: list[str]


class PlanUpdated(Record):
    task: str
    steps: list[dict[str, str]]


class Retrying(Record):
    attempt: int
    delay_ms: int
    model_id: str
    message: str


class Compacted(Record):
    entry_id: str
    summary: str
    kept: int
    tokens_before: int


class InputRequired(Record):
    requests: list[PendingInput]


class Resync(Record):
    message: str


class RunCompleted(Record):
    status: Literal["COMPLETED"]
    final_text: str
    output: Any
    usage: Usage


class RunFailed(Record):
    status: Literal["FAILED", "ABORTED"]
    failure_type: FailureType
    message: str
    usage: Usage


class QuotaRejected(Record):
    reason: Literal["SESSION_BUSY", "QUEUE_FULL", "CONCURRENT_SESSIONS", "DAILY_TOKENS"]
    message: str


class Ack(Record):
    """Also holds what the command returns, such as forkSessionId."""

    model_config = ConfigDict(extra="allow")

    command: str
    applied: bool


EVENT_TYPES: dict[str, type[Record]] = {
    "run_started": RunStarted,
    "run_resumed": RunResumed,
    "queue_updated": QueueUpdated,
    "message_start": MessageStart,
    "message_delta": Delta,
    "thinking_delta": Delta,
    "message_end": MessageEnd,
    "tool_started": ToolStarted,
    "tool_updated": ToolUpdated,
    "tool_completed": ToolCompleted,
    "plan_updated": PlanUpdated,
    "subagent_started": SubagentState,
    "subagent_completed": SubagentState,
    "subagent_failed": SubagentState,
    "retrying": Retrying,
    "compacted": Compacted,
    "input_required": InputRequired,
    "resync": Resync,
    "run_completed": RunCompleted,
    "run_failed": RunFailed,
    "quota_rejected": QuotaRejected,
    "ack": Ack,
}
