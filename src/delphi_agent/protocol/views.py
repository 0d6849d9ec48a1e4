"""The records that the API answers with."""

from typing import Any, Literal, Self

from delphi_agent.catalog.documents import Problem
from delphi_agent.data import Record, iso
from delphi_agent.llm.messages import Image, StopReason, Text, Thinking, ToolCall, Usage
from delphi_agent.protocol.runs import FailureType, PendingInput, Status, SubagentState
from delphi_agent.store.records import Entry, Run, Session, UsageRow


class SessionView(Record):
    id: str
    namespace: str
    user_id: str
    name: str | None
    project_key: str | None
    agent: str | None
    provider: str | None
    model_id: str | None
    forked_from: str | None
    head_entry_id: str | None
    active_run_id: str | None
    queued_run_ids: list[str]
    created_at: str
    updated_at: str

    @classmethod
    def of(cls, session: Session) -> Self:
        options = session.options
        return cls(
            id=session.id,
            namespace=session.tenant,
            user_id=session.user_id,
            name=options.name,
            project_key=session.project_key,
            agent=options.agent,
            provider=options.provider,
            model_id=options.model_id,
            forked_from=session.forked_from,
            head_entry_id=session.head,
            active_run_id=session.active_id,
            queued_run_ids=[run.id for run in session.queue],
            created_at=iso(session.created_at),
            updated_at=iso(session.updated_at),
        )


class RunView(Record):
    id: str
    session_id: str
    user_id: str
    status: Status
    final_text: str | None
    output: Any
    failure_type: FailureType | None
    message: str | None
    terminal_event_id: str | None
    pending_inputs: list[PendingInput]
    usage: Usage
    node_id: str | None
    resumes: int
    created_at: str
    started_at: str | None
    ended_at: str | None

    @classmethod
    def of(cls, run: Run) -> Self:
        fields = vars(run.state)
        times = {
            name: fields[name] and iso(fields[name]) for name in ("created_at", "started_at", "ended_at")
        }
        return cls.model_validate({**fields, **times, "session_id": run.session_id})


class EntryView(Record):
    """The fields from `role` on are set where they apply."""

    id: str
    parent_id: str | None
    type: Literal["message", "compaction", "omission", "files", "subagent"]
    run_id: str | None
    subagent_id: str | None
    created_at: str
    files: list[str]
    role: Literal["user", "assistant", "tool"] | None = None
    text: str | None = None  # of a message, or a compaction's summary
    content: list[Text | Image | Thinking | ToolCall] | None = None
    stop_reason: StopReason | None = None
    error: str | None = None
    model: str | None = None
    usage: Usage | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None
    is_error: bool | None = None
    details: dict[str, Any] | None = None
    subagent: SubagentState | None = None

    @classmethod
    def of(cls, entry: Entry) -> Self:
        fields = {**vars(entry), "created_at": iso(entry.created_at)}
        if entry.message:
            fields |= {**vars(entry.message), "text": entry.message.text}
        elif entry.compaction:
            fields["text"] = entry.compaction.summary.text
        return cls.model_validate(fields)


class ModelView(Record):
    id: str
    provider: str
    name: str
    api: str
    context_window: int
    max_tokens: int
    images: bool
    default: bool


class AgentView(Record):
    name: str
    description: str
    provider: str
    model_id: str
    overridable: list[str]
    default: bool


class Reloaded(Record):
    skills: int
    prompts: int
    resources: int
    problems: list[Problem]


class Me(Record):
    tenant: str
    user: str
    admin: bool


class AuditView(Record):
    id: str
    namespace: str
    user_id: str
    session_id: str | None
    action: str
    timestamp: str
    details: dict[str, Any]


class UsageView(Record):
    namespace: str
    date: str
    user_id: str | None
    model: str | None
    total_input_tokens: int  # the cached ones included
    total_output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    total_requests: int
    total_tool_calls: int
    cost: float  # of the models that have prices

    @classmethod
    def of(cls, row: UsageRow) -> Self:
        return cls(
            namespace=row.tenant,
            date=row.date,
            user_id=row.user_id or None,
            model=row.model or None,
            total_input_tokens=row.input_tokens,
            total_output_tokens=row.output_tokens,
            cache_read_tokens=row.cache_read_tokens,
            cache_write_tokens=row.cache_write_tokens,
            total_requests=row.requests,
            total_tool_calls=row.tool_calls,
            cost=round(row.cost, 9),
        )
