"""Audit rows and usage counts, on their way to the store.

They ride on the next commit, so what a run spent is durable together with the step that spent it.
"""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from delphi_agent.data import iso, new_id, now_ms
from delphi_agent.errors import DelphiError
from delphi_agent.llm.messages import Usage
from delphi_agent.llm.models import Model
from delphi_agent.store.base import Store, Write
from delphi_agent.store.records import AuditRow, UsageRow
from delphi_agent.tenancy.identity import Caller

MOST_UNSENT = 100_000  # audit rows kept while the store is away
TOTAL_FRESH_SECONDS = 1


def today() -> str:
    return iso(now_ms())[:10]


@dataclass
class _Total:
    date: str
    read_at: float
    tokens: int


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._audit: deque[AuditRow] = deque(maxlen=MOST_UNSENT)
        self._usage: list[UsageRow] = []
        self._totals: dict[str, _Total] = {}

    def audit(
        self, caller: Caller, session_id: str | None, action: str, once: str = "", **details: Any
    ) -> None:
        """Of several rows with the same `once`, an id of something else, the store keeps the first."""
        self._audit.append(
            AuditRow(
                id=f"audit_{once.partition('_')[2]}" if once else new_id("audit"),
                tenant=caller.tenant,
                user_id=caller.user,
                session_id=session_id,
                action=action,
                timestamp=now_ms(),
                details=details,
            )
        )

    def count(self, caller: Caller, model: Model, **counts: Any) -> None:
        name = f"{model.provider}/{model.id}"
        self._usage.append(
            UsageRow(tenant=caller.tenant, date=today(), user_id=caller.user, model=name, **counts)
        )

    def spend(self, caller: Caller, model: Model, usage: Usage) -> None:
        self.count(caller, model, cost=model.prices.cost(usage) if model.prices else 0, **vars(usage))
        if total := self._totals.get(caller.tenant):
            total.tokens += usage.total

    async def tokens_today(self, tenant: str) -> int:
        """Counts this node's spending at once, and that of other nodes within a second."""
        date, total = today(), self._totals.get(tenant)
        if not total or total.date != date or time.monotonic() - total.read_at > TOTAL_FRESH_SECONDS:
            known = total.tokens if total and total.date == date else 0
            if total:
                total.read_at = time.monotonic()  # the others go on with the old total meanwhile
            stored = sum(
                r.input_tokens + r.output_tokens for r in await self._store.usage(tenant, date, date)
            )
            total = self._totals[tenant] = _Total(date, time.monotonic(), max(stored, known))
        return total.tokens

    async def commit(self, write: Write) -> bool:
        """Store.commit, with all that is unsent."""
        write.audit, write.usage, self._usage = list(self._audit), self._usage, []
        self._audit.clear()
        try:
            return await self._store.commit(write)
        except DelphiError:
            self._audit.extend(write.audit)
            self._usage.extend(write.usage)
            raise

    async def flush(self) -> None:
        if self._audit or self._usage:
            await self.commit(Write())

    async def tick(self) -> None:
        """Sends what no commit has taken along, such as refusals."""
        await asyncio.sleep(0.5)
        await self.flush()
        stale = time.monotonic() - 60
        self._totals = {tenant: total for tenant, total in self._totals.items() if total.read_at > stale}
