"""The body of a chat request, and the checks on it that need no session."""

import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, StrictInt, ValidationError, field_validator, model_validator
from pydantic.alias_generators import to_camel

from delphi_agent.data import Given, Record, explain, nested_deeper
from delphi_agent.errors import BadRequest, TooLarge
from delphi_agent.protocol.fields import checked_fields
from delphi_agent.protocol.runs import Answer, ClientTool

R = TypeVar("R", bound=BaseModel)

MAX_BODY_BYTES = 12 << 20
MAX_PROMPT_BYTES = 4 << 20
MAX_SYSTEM_PROMPT_BYTES = 512 << 10
QueueMode = Literal["REJECT", "FOLLOWUP", "INTERRUPT", "STEER", "DROP"]
Command = Literal["abort", "steer", "continue", "compact", "fork", "navigate", "respond", "prune"]
Label = Annotated[str, Field(max_length=256)]
_BLANK_IS_ABSENT = {
    "namespace",
    "sessionId",
    "projectKey",
    "agent",
    "provider",
    "modelId",
    "queueMode",
    "command",
}


def check_session_id(session_id: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", session_id):
        raise BadRequest("A session id must be 1 to 128 letters, digits, _ or -.")
    return session_id


def parse(kind: type[R], body: Any) -> R:
    """Raises BadRequest. Our own records refuse unknown fields, and AG-UI's types ignore them."""
    if not isinstance(body, dict):
        raise BadRequest("The body must be a JSON object.")
    try:
        if not issubclass(kind, Record):
            return kind.model_validate(body)
        # `extra` also overrides the nested records that are stored, which keep unknown fields when loaded.
        return kind.model_validate(checked_fields(kind, body), extra="forbid")
    except ValidationError as error:
        raise BadRequest(explain(error)) from None


class Attachment(Record):
    """An image: a file of the workspace, or base64 data."""

    path: str | None = None
    media_type: str | None = None  # the content itself decides
    data: str | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.path is None) == (self.data is None):
            raise ValueError("give either path, or mediaType and data")
        return self


class CommandArgs(Given):
    """The arguments of a command. Each description names the commands that take it."""

    run_id: Label | None = Field(None, description="abort: the run to stop; by default the current one")
    # Left out of the JSON while unset, so that a request's hash still matches the receipts stored without it.
    steer_id: Label | None = Field(
        None,
        min_length=1,  # or a caller that has lost the id would stop the run
        description="abort: the pending steer to withdraw, in place of a run",
        exclude_if=lambda id: id is None,
    )
    keep: StrictInt = Field(20, ge=0, description="compact: how many of the newest messages stay")
    entry_id: Label | None = Field(None, description="fork (by default the head) and navigate")
    responses: list[Answer] = Field(default_factory=list, max_length=1000, description="respond")


class Renaming(Record):
    """A session's new name."""

    name: Label


class NewSession(Record):
    """Names a session, and makes the choices that stick to it."""

    namespace: str | None = None
    session_id: str | None = Field(
        None, description="Absent: a new id. With a prompt, an unknown id is created."
    )
    project_key: Label | None = None
    name: Label | None = None
    agent: Label | None = None
    system_prompt: str | None = None
    provider: Label | None = None
    model_id: Label | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        blank = {name for name, value in body.items() if value == "" and to_camel(name) in _BLANK_IS_ABSENT}
        return {name: value for name, value in body.items() if value is not None and name not in blank}

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        _check_size("systemPrompt", self.system_prompt, MAX_SYSTEM_PROMPT_BYTES)
        if self.session_id is not None:
            check_session_id(self.session_id)
        return self


class ChatRequest(NewSession):
    """A prompt or a command."""

    prompt: str | None = None
    queue_mode: QueueMode = "REJECT"
    command: Command | None = None
    command_args: CommandArgs = Field(default_factory=CommandArgs)
    tools: list[ClientTool] = Field(default_factory=list, max_length=128)
    output_schema: dict[str, Any] | None = None
    attachments: list[Attachment] = Field(default_factory=list, max_length=20)

    @field_validator("queue_mode", "command", mode="before")
    @classmethod
    def _any_case(cls, value: Any, info: Any) -> Any:
        if not isinstance(value, str):
            return value
        return value.lower() if info.field_name == "command" else value.upper()

    @model_validator(mode="after")
    def _complete(self) -> Self:
        _check_size("prompt", self.prompt, MAX_PROMPT_BYTES)
        if self.prompt is not None and not self.prompt.strip():
            self.prompt = None
        if self.command and not self.session_id:
            raise ValueError(f"sessionId: the command {self.command} needs one")
        if self.prompt is None and (self.command in (None, "steer") or self.attachments):
            raise ValueError("prompt: it is missing or blank")
        if self.command == "navigate" and not self.command_args.entry_id:
            raise ValueError("commandArgs.entryId: navigate needs the entry to move to")
        if self.command_args.run_id and self.command_args.steer_id:
            raise ValueError("commandArgs: give either runId or steerId")
        if self.command == "respond" and not self.command_args.responses:
            raise ValueError("commandArgs.responses: respond needs at least one")
        if any(nested_deeper(answer.result) for answer in self.command_args.responses):
            raise ValueError("commandArgs.responses: a result is nested too deeply")
        for tool in self.tools:
            if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", tool.name):
                raise ValueError("tools: a name must be 1 to 64 letters, digits, _ or -")
            if tool.input_schema.setdefault("type", "object") != "object":
                raise ValueError(f"tools.{tool.name}.inputSchema: its type must be object")
        return self


def _check_size(name: str, text: str | None, limit: int) -> None:
    if text and (len(text) > limit or len(text.encode()) > limit):
        raise TooLarge(f"{name} is over {limit >> 10} KiB. Upload long material as a file.")
