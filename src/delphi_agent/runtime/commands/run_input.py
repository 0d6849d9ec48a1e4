"""Turning a request into the input of a run, checked against the session's agent and model."""

from functools import partial
from typing import Any

from delphi_agent.capacity.budget import WAIT_SECONDS, Budget
from delphi_agent.capacity.file_work import in_thread
from delphi_agent.capacity.pacing import paced
from delphi_agent.errors import BadRequest, TooLarge
from delphi_agent.llm.messages import Image, Text, UserMessage
from delphi_agent.protocol.requests import Attachment, ChatRequest, NewSession
from delphi_agent.runtime.commands.context import CommandContext
from delphi_agent.runtime.run.registry import ToolRegistry
from delphi_agent.runtime.sessions.transitions import merge_options
from delphi_agent.schemas.checks import admit
from delphi_agent.store.records import Options, RunInput, Session
from delphi_agent.tools.images import MAX_IMAGE_BYTES, decode_base64, load_image
from delphi_agent.workspace.workspaces import Workspaces

LONG_COMMAND = 4096  # characters; a longer one is split into its arguments in a thread
MAX_ATTACHED_BYTES = 8 << 20  # all of one message's images as base64, after they have been shrunk


def options_of(request: NewSession) -> Options:
    return Options(
        name=request.name,
        agent=request.agent,
        system_prompt=request.system_prompt,
        provider=request.provider,
        model_id=request.model_id,
    )


async def check_schemas(request: ChatRequest) -> None:
    schemas: dict[str, Any] = {f"tools.{tool.name}.inputSchema": tool.input_schema for tool in request.tools}
    if request.output_schema is not None:
        schemas["outputSchema"] = request.output_schema
    async for name, schema in paced(schemas.items()):
        try:
            await admit(schema)
        except ValueError as error:
            raise BadRequest(f"{name}: {error}") from None


class RunInputs:
    """Prepares the input of prompts and steers."""

    def __init__(self, registry: ToolRegistry, workspaces: Workspaces, memory: Budget) -> None:
        self._registry, self._workspaces, self._memory = registry, workspaces, memory

    async def prepare(self, context: CommandContext, session: Session) -> RunInput:
        request, tenant = context.request, context.tenant
        input = RunInput(
            options=options_of(request), tools=request.tools, output_schema=request.output_schema
        )
        agent = tenant.agent_for(merge_options(session.options, input.options))
        agent.check_overrides(input)
        if request.tools:
            self._registry.check_names(tenant, agent, request.tools)
        if request.attachments and not agent.model.images:
            raise BadRequest(f"The model {agent.model.id} takes only text. Choose one that takes images.")
        images: list[Image] = []
        for number, attachment in enumerate(request.attachments):
            images.append(await self._image(session, number, attachment))
            if sum(len(image.data) for image in images) > MAX_ATTACHED_BYTES:
                raise TooLarge("The attachments are over 8 MiB together. Send fewer.")
        if prompt := request.prompt:
            expand = partial(tenant.expand, prompt)
            is_long_command = prompt.startswith("/") and len(prompt) > LONG_COMMAND
            text = await in_thread(expand) if is_long_command else expand()
            input.message = UserMessage(content=[Text(text=text), *images])
        return input

    async def _image(self, session: Session, number: int, attachment: Attachment) -> Image:
        try:
            if attachment.path is None:
                return await load_image(partial(decode_base64, attachment.data or ""), WAIT_SECONDS)
            size, chunks = await self._workspaces.read(session.key, session.snapshot, attachment.path)
            if size > MAX_IMAGE_BYTES:
                raise TooLarge(f"attachments.{number}: the image is over {MAX_IMAGE_BYTES >> 20} MiB.")
            with await self._memory.take(size):
                pieces = [chunk async for chunk in chunks]
                return await load_image(lambda: b"".join(pieces), WAIT_SECONDS)
        except ValueError as error:
            raise BadRequest(f"attachments.{number}: {error}") from None
