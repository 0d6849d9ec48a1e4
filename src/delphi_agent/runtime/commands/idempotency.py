"""Idempotency keys. A repeat gets the first request's ids, by which a command finds its earlier effect."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from delphi_agent.data import digest, now_ms
from delphi_agent.errors import BadRequest, Conflict, NotFound, TooLarge, Unavailable
from delphi_agent.runtime.commands.context import CommandContext
from delphi_agent.runtime.scheduling.deletion import Deletions
from delphi_agent.store.base import Store
from delphi_agent.store.records import RECEIPT_LIFE_MS, Receipt

MAX_KEY_CHARACTERS = 256


class Receipts:
    """Keeps a receipt for the first request under each key."""

    def __init__(self, store: Store, deletions: Deletions) -> None:
        self._store, self._deletions = store, deletions

    @asynccontextmanager
    async def under_key(self, context: CommandContext, key: str) -> AsyncIterator[None]:
        receipt = await self._adopt(context, key)
        await self.refuse_if_session_deleted(context)
        try:
            yield
        except (BadRequest, TooLarge):
            # The caller may mend the body and use the key again. After any other refusal the receipt stays,
            # since a repeat of this request may have been admitted meanwhile.
            if not context.first_sent_at:
                with suppress(Unavailable):
                    await self._store.drop_receipt(receipt.key)
            raise

    async def refuse_if_session_deleted(self, context: CommandContext) -> None:
        """A deleted session takes the record of its requests with it, so a repeat would run a second time."""
        sent_at = context.first_sent_at
        deleted = sent_at and await self._deletions.deleted_since(
            context.caller.tenant, context.session_id, sent_at
        )
        # If its run still exists, the request came after the deletion, whatever the nodes' clocks say.
        if deleted and not await self._store.run(context.id):
            raise NotFound(
                f"The session {context.session_id} was deleted after this Idempotency-Key was first used. "
                "To start afresh, use a new key."
            )

    async def _adopt(self, context: CommandContext, key: str) -> Receipt:
        if len(key) > MAX_KEY_CHARACTERS:
            raise BadRequest(f"An Idempotency-Key may be up to {MAX_KEY_CHARACTERS} characters long.")
        own = Receipt(
            key=digest(f"{context.caller.tenant}\n{context.caller.user}\n{key}"),
            body_hash=digest(context.request.model_dump_json(exclude={"namespace"})),
            request_id=context.id,
            session_id=context.session_id,
            expires_at=now_ms() + RECEIPT_LIFE_MS,
        )
        first = await self._store.keep_receipt(own)
        if first.body_hash != own.body_hash:
            raise Conflict(
                "This Idempotency-Key was used with another body. Use a new key.", "idempotency_conflict"
            )
        context.keyed = True
        if first.request_id != context.id:
            context.id, context.session_id = first.request_id, first.session_id
            context.first_sent_at = first.expires_at - RECEIPT_LIFE_MS
        return first
