"""The way in: a chat request becomes a stream of events."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from delphi_agent.data import digest, new_id, now_ms
from delphi_agent.errors import BadRequest, Conflict, TooLarge, Unavailable
from delphi_agent.protocol.requests import ChatRequest, check_namespace
from delphi_agent.runtime.commands import control, history
from delphi_agent.runtime.commands import prompt as admission
from delphi_agent.runtime.commands.context import CommandContext
from delphi_agent.runtime.events.streams import Stream
from delphi_agent.runtime.node import Node
from delphi_agent.runtime.sessions import repository as sessions
from delphi_agent.store.records import Receipt
from delphi_agent.tenancy.identity import Caller

KEY_LIFE_MS = 24 * 3600 * 1000
_HANDLERS: dict[str | None, Callable[[CommandContext], Awaitable[Stream]]] = {
    None: admission.admit,
    "continue": admission.admit,
    "abort": control.abort,
    "steer": control.steer,
    "respond": control.respond,
    "compact": history.compact,
    "fork": history.fork,
    "navigate": history.navigate,
}


async def handle(
    node: Node, caller: Caller, request: ChatRequest, idempotency_key: str | None = None
) -> Stream:
    """Raises DelphiError for what is refused before a stream starts. The caller closes the stream."""
    check_namespace(caller, request.namespace)
    if request.tools or request.output_schema is not None:
        await asyncio.to_thread(request.check_schemas)
    call = CommandContext(node, caller, request, new_id("run"), request.session_id or new_id("session"))
    node.admitting += 1
    try:
        return await (
            _handle_once(call, idempotency_key) if idempotency_key else _HANDLERS[request.command](call)
        )
    finally:
        node.admitting -= 1


async def _handle_once(call: CommandContext, idempotency_key: str) -> Stream:
    key = await _adopt_key(call, idempotency_key)
    try:
        if call.repeat and call.request.command in ("compact", "fork", "navigate"):
            session = await sessions.find(call.node, call.caller, call.session_id)
            if again := call.answer_again(session):  # without its lock, since it may be busy by now
                return again
        return await _HANDLERS[call.request.command](call)
    except (BadRequest, TooLarge):
        # The caller may mend the body and use the key again. After any other refusal the key stays, since a
        # repeat of this request may have been admitted meanwhile.
        if not call.repeat:
            with suppress(Unavailable):
                await call.node.store.drop_receipt(key)
        raise


async def _adopt_key(call: CommandContext, key: str) -> str:
    """Gives the call the ids of the first request under this key. Handlers know a repeat by those."""
    if len(key) > 256:
        raise BadRequest("An Idempotency-Key may be up to 256 characters long.")
    receipt = Receipt(
        key=digest(f"{call.caller.tenant}\n{call.caller.user}\n{key}"),
        body_hash=digest(call.request.model_dump_json(exclude={"namespace"})),
        request_id=call.id,
        session_id=call.session_id,
        expires_at=now_ms() + KEY_LIFE_MS,
    )
    first = await call.node.store.keep_receipt(receipt)
    if first.body_hash != receipt.body_hash:
        raise Conflict(
            "This Idempotency-Key was used with another body. Use a new key.", "idempotency_conflict"
        )
    call.keyed, call.repeat = True, first.request_id != call.id
    call.id, call.session_id = first.request_id, first.session_id
    return receipt.key
