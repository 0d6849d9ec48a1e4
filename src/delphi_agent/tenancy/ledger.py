"""Audit rows and usage counts, on their way to the store.

They ride on the next commit, so what a run spent is stored together with the step that spent it. Whenever
a commit's outcome is in doubt they are sent again, which is safe: an audit row has an id, and usage is sent
as running totals.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import orjson

from delphi_agent.data import iso, new_id, now_ms
from delphi_agent.llm.messages import Usage
from delphi_agent.llm.models import Model
from delphi_agent.store.base import Store, Write
from delphi_agent.store.records import AuditRow, UsageRow
from delphi_agent.telemetry import metrics
from delphi_agent.tenancy.identity import Caller

HOUR_MS = 3600 * 1000
DAY_MS = 24 * HOUR_MS
FLUSH_SECONDS = 0.5
MOST_UNSENT = 100_000  # audit rows that are kept while the store is away
MOST_TALLIES = 20_000
MOST_TOKENS = 1 << 32  # of one model call; a provider that reports more would overflow the store's integers
TOTAL_FRESH_SECONDS = 1
AUDIT_ROW_BYTES = 512  # about what an audit row takes in a store, without its details
AUDIT_BATCH_BYTES = 64 << 10  # a tenant's audit bytes are added to its total once there are this many
NO_ROOM_REASONS = ("STORAGE_LIMIT", "DISK_FULL")
NO_ROOM_ROWS_AN_HOUR = 100


class Account(NamedTuple):
    """Who used which model."""

    caller: Caller
    model: Model


@dataclass
class _Tally:
    """This node's running totals for one day, tenant, user and model."""

    totals: UsageRow  # all but the requests
    # Requests are counted in these rows. A commit borrows one, and stores it with its count raised by one.
    # If the commit's outcome is unknown, so is the stored count, and the row is not given back.
    request_rows: list[UsageRow]


@dataclass
class _DailyTotal:
    """A tenant's tokens on all nodes, as last read from the store, plus this node's since."""

    date: str
    read_at: float
    tokens: int


def today() -> str:
    return _date(now_ms() // DAY_MS)


@lru_cache(1)
def _date(day: int) -> str:
    return iso(day * DAY_MS)[:10]


def audit_row(caller: Caller, session_id: str | None, action: str, **details: Any) -> AuditRow:
    try:
        orjson.dumps(details)
    except TypeError:  # the store would refuse this row, and with it every commit that it rides on
        details = {"text": ascii(details)[:2000]}
    return AuditRow(
        id=new_id("audit"),
        tenant=caller.tenant,
        user_id=caller.user,
        session_id=session_id,
        action=action,
        timestamp=now_ms(),
        details=details,
    )


class Ledger:
    """Collects this node's audit rows and usage, and adds them to each commit."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsent_audit: list[AuditRow] = []
        self._unsent_usage: dict[str, UsageRow] = {}  # by tally
        self._tallies: dict[tuple[str, str, str, str], _Tally] = {}  # by date, tenant, user and model
        self._totals: dict[str, _DailyTotal] = {}
        self._uncounted_bytes: Counter[str] = Counter()  # of stored audit rows, by tenant
        self._no_room_rows: Counter[str] = Counter()  # in this hour, by tenant
        self._hour = 0

    def audit(self, caller: Caller, session_id: str | None, action: str, **details: Any) -> None:
        if len(self._unsent_audit) < MOST_UNSENT:
            self._unsent_audit.append(audit_row(caller, session_id, action, **details))
        else:
            metrics.AUDIT_ROWS_DROPPED.inc()

    def note_refusal(self, caller: Caller, session_id: str, reason: str, **details: Any) -> None:
        metrics.REFUSALS.labels(reason).inc()
        if reason not in NO_ROOM_REASONS or self._may_note_no_room(caller.tenant):
            self.audit(caller, session_id, "refused", reason=reason, **details)

    def _may_note_no_room(self, tenant: str) -> bool:
        """A client that keeps retrying must not fill the disk with the rows of its refusals."""
        if (hour := now_ms() // HOUR_MS) != self._hour:
            self._hour, self._no_room_rows = hour, Counter()
        self._no_room_rows[tenant] += 1
        return self._no_room_rows[tenant] <= NO_ROOM_ROWS_AN_HOUR

    def count_tool_call(self, account: Account) -> None:
        self._add(account, {"tool_calls": 1})

    def spend(self, account: Account, usage: Usage) -> None:
        counts = {name: min(count, MOST_TOKENS) for name, count in vars(usage).items() if count > 0}
        usage, prices = Usage(**counts), account.model.prices
        self._add(account, {**counts, "cost": prices.cost(usage)} if prices else counts)
        if total := self._totals.get(account.caller.tenant):
            total.tokens += usage.total

    async def tokens_today(self, tenant: str) -> int:
        """Counts this node's spending at once, and that of other nodes within a second."""
        date, total = today(), self._totals.get(tenant)
        if not total or total.date != date or time.monotonic() - total.read_at > TOTAL_FRESH_SECONDS:
            known = total.tokens if total and total.date == date else 0
            if total:
                total.read_at = time.monotonic()  # other callers use the old total while this one reads
            rows = await self._store.usage(tenant, date, date)
            stored = sum(row.input_tokens + row.output_tokens for row in rows)
            total = self._totals[tenant] = _DailyTotal(date, time.monotonic(), max(stored, known))
        return total.tokens

    async def commit(self, write: Write, request_by: Account | None = None) -> bool:
        """`Store.commit`, with all unsent rows added. If the session is stored, it counts one request."""
        audit, self._unsent_audit = self._unsent_audit, []
        usage, self._unsent_usage = self._unsent_usage, {}
        write.audit, write.usage = audit, list(usage.values())
        tally = self._tally(request_by) if request_by else None
        if tally:
            counted = tally.request_rows.pop() if tally.request_rows else _new_request_row(tally.totals)
            write.usage_if_stored = [counted.model_copy(update={"requests": counted.requests + 1})]
        try:
            stored = await self._store.commit(write)
        except BaseException:
            self._unsent_audit = audit + self._unsent_audit
            self._unsent_usage = usage | self._unsent_usage
            raise
        if tally:
            tally.request_rows.append(write.usage_if_stored[0] if stored else counted)
        for row in (*audit, *write.audit_if_stored) if stored else audit:
            self._uncounted_bytes[row.tenant] += AUDIT_ROW_BYTES + len(orjson.dumps(row.details))
        return stored

    async def flush(self) -> None:
        """Stores the unsent rows, so that reads of the audit log and of usage show everything so far."""
        if self._unsent_audit or self._unsent_usage:
            await self.commit(Write())
        await self._store.settle()

    async def tick(self) -> None:
        """Sends the rows that no commit has taken along, and forgets what is no longer needed."""
        await asyncio.sleep(FLUSH_SECONDS)
        await self.flush()
        await self._count_audit_bytes()
        stale = time.monotonic() - 60
        self._totals = {tenant: total for tenant, total in self._totals.items() if total.read_at > stale}
        # Forgetting a tally loses nothing: if it is needed again, a new one starts from zero beside it.
        for key in list(islice(self._tallies, max(0, len(self._tallies) - MOST_TALLIES))):
            del self._tallies[key]

    async def _count_audit_bytes(self) -> None:
        """Adds new audit rows to their tenants' stored bytes. A node that stops loses unfinished batches."""
        for tenant, size in list(self._uncounted_bytes.items()):
            if size >= AUDIT_BATCH_BYTES:
                await self._store.count_audit_bytes(tenant, size)
                self._uncounted_bytes[tenant] -= size
        if len(self._uncounted_bytes) > MOST_TALLIES:
            self._uncounted_bytes.clear()

    def _tally(self, account: Account) -> _Tally:
        caller, model = account
        key = date, tenant, user, name = today(), caller.tenant, caller.user, f"{model.provider}/{model.id}"
        if key not in self._tallies:
            row = UsageRow(tenant=tenant, date=date, user_id=user, model=name, tally=new_id("tally"))
            self._tallies[key] = _Tally(row, [row.model_copy()])
        return self._tallies[key]

    def _add(self, account: Account, counts: Mapping[str, float]) -> None:
        row = self._tally(account).totals
        for name, count in counts.items():
            setattr(row, name, getattr(row, name) + count)
        self._unsent_usage[row.tally] = row


def _new_request_row(like: UsageRow) -> UsageRow:
    return UsageRow(
        tenant=like.tenant, date=like.date, user_id=like.user_id, model=like.model, tally=new_id("tally")
    )
