"""What the model sees of a conversation, and the steps that change it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import Field

from delphi_agent.agent.repair import Repairer
from delphi_agent.data import Stored
from delphi_agent.llm.messages import AssistantMessage, Message, Text, ToolCall, UserMessage
from delphi_agent.llm.models import Model

STOP_NOTE = "[This reply was stopped here and was not finished.]"


class Summary(Stored):
    """Stands in for the messages that a compaction removed."""

    text: str
    read_files: list[str] = Field(default_factory=list)
    modified_files: list[str] = Field(default_factory=list)
    pinned: dict[str, str] = Field(default_factory=dict)  # see ToolResult.pin

    def as_message(self) -> UserMessage:
        parts = ["The conversation before this point is summarised here.", self.text, *self.pinned.values()]
        for title, paths in (("Files read", self.read_files), ("Files changed", self.modified_files)):
            if paths:
                parts.append("\n".join([f"{title}:", *paths]))
        return UserMessage.of("\n\n".join(parts))


class Compaction(Stored):
    """Replaces all but the newest messages with a summary."""

    role: Literal["compaction"] = "compaction"
    summary: Summary
    kept: int  # how many of the newest messages stay
    tokens_before: int
    reply_due: bool = False  # whether the conversation awaited a reply, which no kept message may show


class Omission(Stored):
    """Leaves out what a provider will not take: one message, or all thinking so far."""

    role: Literal["omission"] = "omission"
    back: int = 0  # which message, counting back from the newest as 1
    thinking: bool = False


Step = Message | Compaction | Omission


class StoppedReply(AssistantMessage):
    """An aborted reply as the model sees it once a user message follows. It is never stored.

    It is an ordinary text reply, so requests, token estimates and summaries need no special case for it.
    """

    original: AssistantMessage = Field(exclude=True, repr=False)


@dataclass
class Context:
    """The conversation on one branch, built by applying its stored steps in order."""

    summary: Summary | None = None
    messages: list[Message] = field(default_factory=list)
    measured_from: int = 0  # the usage of a reply before this index describes a context that is gone
    reply_due: bool = False  # as of the summary
    _repairer: Repairer | None = field(default=None, compare=False, repr=False)

    def apply(self, step: Step) -> None:
        if step.role == "compaction":
            self.summary, self.reply_due = step.summary, step.reply_due
            del self.messages[: max(0, len(self.messages) - step.kept)]
            self.measured_from = len(self.messages)
        elif step.role == "omission":
            if 0 < step.back <= len(self.messages):
                del self.messages[-step.back]
                self.reply_due = False
                self._hide_stop()
            if step.thinking:
                self.messages = [_without_thinking(message) for message in self.messages]
            self.measured_from = len(self.messages)
        else:
            if step.role == "user":
                self._show_stop()
            self.messages.append(step)

    def _show_stop(self) -> None:
        """Tells the model of the aborted replies that the conversation ends with.

        This waits for a user message, because `continue` must ask for the reply again from its start.
        """
        aborted = aborted_at_end(self.messages)
        if not aborted:
            return
        texts = [f"{reply.text}\n\n{STOP_NOTE}" for reply in aborted.values() if reply.text.strip()]
        content = Text(text="\n\n".join(texts) or STOP_NOTE)
        # Several become one message, since some providers refuse two replies in a row. The others stay
        # in the list as failed replies, because stored compactions and omissions count messages.
        first = min(aborted)
        self.messages[first] = StoppedReply(content=[content], original=aborted[first])

    def _hide_stop(self) -> None:
        """Undoes `_show_stop` if no user message follows any more."""
        for index in range(len(self.messages) - 1, -1, -1):
            message = self.messages[index]
            if isinstance(message, StoppedReply):
                self.messages[index] = message.original
            elif message.role != "assistant" or not message.failed:
                break

    def repaired(self, model: Model) -> list[Message]:
        """What is sent to this model."""
        if not self._repairer or self._repairer.model is not model:
            self._repairer = Repairer(model)
        return self._repairer.repair(self.visible())

    def visible(self) -> list[Message]:
        return [self.summary.as_message(), *self.messages] if self.summary else self.messages

    def last(self) -> Message | None:
        """The newest message, failed replies aside."""
        return next((m for m in reversed(self.messages) if m.role != "assistant" or not m.failed), None)

    def awaits_reply(self) -> bool:
        last = self.last()
        return last.role != "assistant" if last else self.reply_due

    def call_ids(self) -> set[str]:
        """Some providers number the calls of each reply from 0, and an approval must not fit two calls."""
        return {message.tool_call_id for message in self.messages if message.role == "tool"}

    def open_calls(self) -> tuple[AssistantMessage | None, list[ToolCall]]:
        """The reply that the conversation stands at, and those of its calls that have no result yet."""
        answered = set()
        for message in reversed(self.messages):
            if message.role == "tool":
                answered.add(message.tool_call_id)
            elif message.role == "assistant" and not message.failed:
                return message, [call for call in message.calls if call.id not in answered]
            else:
                break
        return None, []


def aborted_at_end(messages: Sequence[Message]) -> dict[int, AssistantMessage]:
    """The aborted replies that only failed replies follow, by their index and oldest first."""
    found = {}
    for index in range(len(messages) - 1, -1, -1):
        message = messages[index]
        if message.role != "assistant" or not message.failed:
            break
        if message.stop_reason == "aborted":
            found[index] = message
    return dict(reversed(found.items()))


def _without_thinking(message: Message) -> Message:
    if message.role != "assistant":
        return message
    return message.model_copy(update={"content": [b for b in message.content if b.type != "thinking"]})
