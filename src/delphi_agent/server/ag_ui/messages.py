"""Reading the history that an AG-UI client sends."""

from collections.abc import Sequence

from ag_ui.core import AssistantMessage, ContentPart, Message, RunAgentInput, UserMessage

from delphi_agent.errors import BadRequest


def conversation(input: RunAgentInput) -> tuple[list[Message], AssistantMessage | None, list[Message]]:
    """The main agent's messages up to and including its last reply, that reply, and those after it."""
    own: list[Message] = [
        m for m in input.messages if not m.subagent_run_id and m.role not in ("activity", "reasoning")
    ]
    for at in reversed(range(len(own))):
        if (reply := own[at]).role == "assistant":
            return own[: at + 1], reply, own[at + 1 :]
    return [], None, own


def text_of(message: Message) -> str:
    content = message.content
    if isinstance(content, list):
        return "\n".join(part.text if part.type == "text" else f"[{part.type}]" for part in content)
    return content if isinstance(content, str) else ""


def attachments_of(message: UserMessage) -> list[dict[str, str]]:
    parts = message.content if isinstance(message.content, list) else []
    return [{"data": _image_data(part)} for part in parts if part.type != "text"]


def _image_data(part: ContentPart) -> str:
    if part.type != "image":
        raise BadRequest(f"messages: a part may be text or an image, not {part.type}. Upload it as a file.")
    if part.source.type == "data":
        return part.source.value
    head, _, data = part.source.value.partition(",")
    if head.startswith("data:") and head.endswith(";base64"):
        return data
    raise BadRequest("messages: send an image as data, or as a data: URL. The server fetches nothing.")


def transcript(messages: Sequence[Message]) -> str:
    return "\n".join(f"{message.role}: {text}" for message in messages if (text := text_of(message)))
