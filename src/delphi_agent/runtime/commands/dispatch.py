"""The way in: a chat request becomes a stream of events."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext

from delphi_agent.data import new_id
from delphi_agent.errors import RateLimited, Rejected, StorageFull
from delphi_agent.protocol.events import QuotaRejected
from delphi_agent.protocol.requests import ChatRequest, Command
from delphi_agent.runtime.commands.context import CommandContext
from delphi_agent.runtime.commands.idempotency import Receipts
from delphi_agent.runtime.commands.run_input import check_schemas
from delphi_agent.runtime.events.readers import Readers
from delphi_agent.runtime.events.streams import DirectStream, Stream
from delphi_agent.tenancy.identity import Caller
from delphi_agent.tenancy.ledger import Ledger
from delphi_agent.tenancy.names import check_namespace
from delphi_agent.tenancy.tenants import Tenants

Handler = Callable[[CommandContext], Awaitable[Stream]]


class Dispatcher:
    """Hands each chat request to the handler of its command. A prompt has the command None."""

    def __init__(
        self,
        handlers: Mapping[Command | None, Handler],
        tenants: Tenants,
        receipts: Receipts,
        readers: Readers,
        ledger: Ledger,
    ) -> None:
        self._handlers, self._tenants, self._receipts = handlers, tenants, receipts
        self._readers, self._ledger = readers, ledger
        self.under_way = 0  # requests that may yet start a run, which a drain waits for

    async def handle(
        self, caller: Caller, request: ChatRequest, idempotency_key: str | None = None
    ) -> Stream:
        """Raises DelphiError for what is refused before a stream starts. The caller closes the stream."""
        check_namespace(caller.tenant, request.namespace)
        if request.tools or request.output_schema is not None:
            await check_schemas(request)
        tenant, session_id = await self._tenants.get(caller.tenant), request.session_id or new_id("session")
        context = CommandContext(caller, tenant, request, self._readers, new_id("run"), session_id)
        self.under_way += 1
        try:
            async with (
                self._receipts.under_key(context, idempotency_key) if idempotency_key else nullcontext()
            ):
                return await self._handlers[request.command](context)
        except Rejected as rejection:
            self._ledger.note_refusal(caller, context.session_id, rejection.reason)
            event = QuotaRejected(reason=rejection.reason, message=str(rejection))
            return DirectStream([context.unlogged_event(event)])
        except RateLimited:
            self._ledger.note_refusal(caller, context.session_id, "RATE_LIMIT")
            raise
        except StorageFull as error:
            self._ledger.note_refusal(caller, context.session_id, error.code.upper())
            raise
        finally:
            self.under_way -= 1
