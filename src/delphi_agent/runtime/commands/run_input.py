"""Turns a request into the input of a run, checking it against the session's agent and model."""

import base64

from delphi_agent.errors import BadRequest, TooLarge
from delphi_agent.llm.messages import Image, Text, UserMessage
from delphi_agent.protocol.requests import Attachment
from delphi_agent.runtime.commands.context import CommandContext
from delphi_agent.runtime.run import agents as profiles
from delphi_agent.store.records import RunInput, Session
from delphi_agent.tools.images import MAX_IMAGE_BYTES, load_image

MAX_ATTACHED_BYTES = 8 << 20  # all of one message's images, once they are shrunk, as base64


async def prepare(call: CommandContext, session: Session) -> RunInput:
    node, request, tenant = call.node, call.request, call.caller.tenant
    options = profiles.options_of(request)
    profile = profiles.resolve(node.settings, node.models, tenant, profiles.merge(session.options, options))
    input = RunInput(options=options, tools=request.tools, output_schema=request.output_schema)
    profiles.check_overrides(profile, input)
    if request.tools:
        node.tool_registry.check_names(tenant, profile.agent, request.tools)
    if request.attachments and not profile.model.images:
        raise BadRequest(f"The model {profile.model.id} takes only text. Choose one that takes images.")
    images = [await _image(call, session, n, attachment) for n, attachment in enumerate(request.attachments)]
    if sum(len(image.data) for image in images) > MAX_ATTACHED_BYTES:
        raise TooLarge("The attachments are over 8 MiB together. Send fewer.")
    if request.prompt:
        input.message = UserMessage(content=[Text(text=node.catalog.expand(tenant, request.prompt)), *images])
    return input


async def _image(call: CommandContext, session: Session, number: int, attachment: Attachment) -> Image:
    try:
        if attachment.path is None:
            data = base64.b64decode("".join((attachment.data or "").split()), validate=True)
        else:
            size, chunks = await call.node.workspaces.read(session.key, session.snapshot, attachment.path)
            if size > MAX_IMAGE_BYTES:
                raise TooLarge(f"attachments.{number}: the image is over {MAX_IMAGE_BYTES >> 20} MiB.")
            data = b"".join([chunk async for chunk in chunks])
        return await load_image(lambda: data)
    except ValueError as error:
        raise BadRequest(f"attachments.{number}: {error}") from None
