"""What the store keeps.

A session is one small document that holds everything that two nodes could race on: the head, the active
run, the queue, steers and unsent endings. Each change to it is one compare-and-set of its version, so a
store needs no transactions, and the rules for changing it are written once, in the runtime.
"""

from typing import Annotated, Any, Literal

from pydantic import Field

from delphi_agent.agent.context import Compaction, Omission
from delphi_agent.data import Given, Record
from delphi_agent.llm.messages import Message, Usage, UserMessage

StoredTenant = Annotated[str, Field(alias="namespace")]
Status = Literal["ACCEPTED", "QUEUED", "RUNNING", "WAITING", "COMPLETED", "FAILED", "ABORTED"]
FailureType = Literal[
    "ABORTED",
    "MODEL_ERROR",
    "CONTEXT_OVERFLOW",
    "QUOTA_REJECTED",
    "TIMEOUT",
    "TURN_LIMIT",
    "WORKSPACE_SNAPSHOT_FAILED",
    "SHUTDOWN_TIMEOUT",
    "WORKSPACE_SNAPSHOT_FAILED_DURING_SHUTDOWN",
    "RECOVERY_EXHAUSTED",
    "OUTPUT_INVALID",
    "UNKNOWN",
]


class Options(Record):
    """The choices that stick to a session."""

    name: str | None = None
    agent: str | None = None
    system_prompt: str | None = None
    provider: str | None = None
    model_id: str | None = None


class ClientTool(Given):
    """A tool that the caller runs."""

    name: str
    description: str = Field("", max_length=16_384)
    input_schema: dict[str, Any] = Field(default_factory=lambda: {"type": "object"})


class RunInput(Record):
    message: UserMessage | None = None
    options: Options = Field(default_factory=Options)
    tools: list[ClientTool] = Field(default_factory=list)
    output_schema: dict[str, Any] | None = None


class PendingInput(Record):
    tool_call_id: str
    kind: Literal["approval", "tool"]
    tool_name: str
    args: dict[str, Any]
    expires_at: str = ""


class Answer(Given):
    tool_call_id: str
    decision: Literal["allow", "deny"] | None = None
    message: str | None = None
    result: Any = None
    is_error: bool = False


class RunState(Record):
    """The part of a run that changes. It lives in the session until the run's last event is sent."""

    id: str
    user_id: str
    status: Status
    created_at: int
    started_at: int | None = None
    ended_at: int | None = None
    node_id: str | None = None
    usage: Usage = Field(default_factory=Usage)
    turns: int = 0
    resumes: int = 0
    worked_ms: int = 0
    abort_requested: bool = False
    subagents: dict[str, str] = Field(default_factory=dict)  # the role of each that is still running
    pending_inputs: list[PendingInput] = Field(default_factory=list)
    answers: dict[str, Answer] = Field(default_factory=dict)
    waits_until: int | None = None
    final_text: str | None = None
    output: Any = None
    failure_type: FailureType | None = None
    message: str | None = None
    events_lost: bool = False  # its last event must be preceded by `resync`
    terminal_event_id: str | None = None

    @property
    def ended(self) -> bool:
        return self.ended_at is not None


class Run(Record):
    """Written when a run is admitted, and once more when it has ended."""

    id: str
    tenant: StoredTenant
    session_id: str
    session_key: str
    state: RunState
    input: RunInput | None = None  # dropped at the end


class Session(Record):
    tenant: StoredTenant
    id: str
    key: str  # never reused, unlike `id`; entries, events and files are kept under it
    user_id: str
    project_key: str | None = None
    forked_from: str | None = None
    options: Options = Field(default_factory=Options)
    created_at: int
    updated_at: int
    version: int = 0  # 0 until it is stored
    token: int = 0  # the fencing token of the newest claim
    head: str | None = None
    newest: str | None = None  # the last entry committed, on any branch
    snapshot: str | None = None
    active: RunState | None = None
    queue: list[RunState] = Field(default_factory=list)
    held_until: int | None = None  # a snapshot failed: the queue waits for a caller until then
    steers: list[UserMessage] = Field(default_factory=list)
    outbox: list[RunState] = Field(default_factory=list, alias="endings")
    # What recent commands answered, by request id, so that a retry gets the same answer and does nothing.
    idempotent_replies: dict[str, dict[str, Any]] = Field(default_factory=dict, alias="applied")
    deleted: bool = False  # also while it is being made, so that one left half made is swept away

    @property
    def lease_name(self) -> str:
        return lease_name(self.tenant, self.id)

    @property
    def active_id(self) -> str | None:
        return self.active.id if self.active else None

    @property
    def busy(self) -> bool:
        return bool(self.active or (self.queue and not self.held_until))

    @property
    def wake_at(self) -> int | None:
        """The time from which the session has work for a node, if it has any."""
        if self.deleted or self.outbox:
            return 0
        if self.active:
            waiting = self.active.status == "WAITING" and not self.active.abort_requested
            return self.active.waits_until if waiting else 0
        return (self.held_until or 0) if self.queue else None

    def open_run(self, run_id: str) -> RunState | None:
        runs = (self.active, *self.queue, *self.outbox)
        return next((run for run in runs if run and run.id == run_id), None)


def lease_name(tenant: str, session_id: str) -> str:
    """Unique among all tenants' sessions."""
    return f"{tenant}:{session_id}"


class SubagentState(Record):
    subagent_id: str
    role: str
    status: Literal["RUNNING", "COMPLETED", "FAILED", "ABORTED"]
    summary: str | None = None
    error: str | None = None


class Entry(Record):
    """A node of the session tree.

    `parent_id` gives the tree. `previous_id` chains the entries in the order of their commits, which tells
    them from rows left by a writer that lost its compare-and-set.
    """

    id: str  # "<seq>-<random>"
    parent_id: str | None = None
    previous_id: str | None = None
    type: Literal["message", "compaction", "omission", "files", "subagent"]
    run_id: str | None = None
    subagent_id: str | None = None
    created_at: int
    snapshot: str | None = None  # the files as they were here
    files: list[str] = Field(default_factory=list)  # the first 100 that changed
    message: Message | None = None
    compaction: Compaction | None = None
    first_kept_id: str | None = None
    omission: Omission | None = None
    subagent: SubagentState | None = None

    @property
    def seq(self) -> int:
        return seq_of(self.id)


def seq_of(entry_id: str) -> int:
    return int(entry_id.partition("-")[0])


class Receipt(Record):
    """What an Idempotency-Key was first used for."""

    key: str  # a hash of tenant, user and the caller's key
    body_hash: str
    request_id: str
    session_id: str
    expires_at: int


class AuditRow(Record):
    id: str  # sorts by time
    tenant: StoredTenant
    user_id: str
    session_id: str | None = None
    action: str
    timestamp: int
    details: dict[str, Any] = Field(default_factory=dict)


class UsageRow(Record):
    """Counts for one tenant, UTC day, user and model."""

    tenant: StoredTenant
    date: str  # YYYY-MM-DD
    user_id: str = ""
    model: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    requests: int = 0
    tool_calls: int = 0
    cost: float = 0


class ApiKey(Record):
    id: str
    hash: str
    tenant: str
    user: str | None = None
    admin: bool = False
    created_at: int
