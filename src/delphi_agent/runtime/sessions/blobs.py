"""Long system prompts and steers. They are stored beside the session, which every commit rewrites."""

from delphi_agent.data import digest
from delphi_agent.llm.messages import UserMessage
from delphi_agent.runtime.sessions.update import Update
from delphi_agent.store.base import Store
from delphi_agent.store.records import Options, Session

LONGEST_INLINE = 2048
STEER_PREVIEW = 1000  # the characters of a steer that its session shows


def move_long_texts(session: Session) -> dict[str, str]:
    """Takes them out of the document, and returns the blobs that must be stored with it."""
    blobs = {}
    options = session.options
    if (prompt := options.system_prompt) and len(prompt) > LONGEST_INLINE:
        # Many callers send their system prompt with every request, and it is stored only once.
        if (blob := digest(prompt)) != options.system_prompt_blob:
            blobs[blob] = prompt
        session.options = options.model_copy(update={"system_prompt": None, "system_prompt_blob": blob})
    elif prompt is not None and options.system_prompt_blob:
        session.options = options.model_copy(update={"system_prompt_blob": None})
    for steer in session.steers:
        if steer.size > LONGEST_INLINE and not steer.blob:
            blobs[steer.id] = steer.message.model_dump_json()
            steer.blob, steer.message = steer.id, UserMessage.of(steer.message.text[:STEER_PREVIEW])
    return blobs


async def whole_options(store: Store, session: Session) -> Options:
    """The session's options, with its system prompt in them whatever its length."""
    if not (blob := session.options.system_prompt_blob):
        return session.options
    prompt = await store.blob(session.key, blob)
    return session.options.model_copy(update={"system_prompt": prompt, "system_prompt_blob": None})


async def complete_steers(store: Store, update: Update) -> None:
    """Gives the entries that were made from long steers their whole messages."""
    for entry, blob in update.long_steers:
        if body := await store.blob(update.session.key, blob):  # if not, the session is deleted
            entry.message = UserMessage.model_validate_json(body)
