"""A tenant's audit log and usage, as its admins read them."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple, Self

import orjson

from delphi_agent.data import iso
from delphi_agent.errors import BadRequest
from delphi_agent.protocol.pages import Page, id_cursor, match_cursor
from delphi_agent.protocol.views import AuditView, UsageView
from delphi_agent.store.base import Store
from delphi_agent.store.records import AuditRow, UsageRow
from delphi_agent.store.rows import PAGE_SIZE, SLICE
from delphi_agent.tenancy.ledger import Ledger, today

Group = Literal["user_id", "model"]


class Period(NamedTuple):
    """A span of time that includes both its ends."""

    first: datetime | None
    last: datetime

    @classmethod
    def parse(cls, start: str | None, end: str | None) -> Self:
        first, last = _time("from", start) if start else None, _time("to", end or "9999-12-30")
        if len(end or "") <= len("YYYY-MM-DD"):  # a date stands for the whole day
            last += timedelta(days=1, milliseconds=-1)
        if first and first > last:
            raise BadRequest("from is after to.")
        return cls(first, last)


class Reports:
    """Reads audit rows and usage. This node's unsent rows are stored first, so that they show."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store, self._ledger = store, ledger

    async def audit(self, tenant: str, period: Period, cursor: str | None, limit: int) -> Page[AuditView]:
        start, end = _ms(period.first) if period.first else 0, _ms(period.last) + 1
        await self._ledger.flush()
        rows: list[AuditRow] = []
        before, size = id_cursor("audit", cursor), 0
        while len(rows) < limit and size < PAGE_SIZE:  # large rows make a short page
            wanted = min(SLICE, limit - len(rows))
            found = await self._store.audit(tenant, start, end, before, wanted)
            rows += found
            if len(found) < wanted:
                return Page(map(_audit_view, rows), None)
            before, size = found[-1].id, size + sum(len(orjson.dumps(row.details)) for row in found)
        return Page(map(_audit_view, rows), before)

    async def usage(
        self, tenant: str, period: Period, by: Sequence[Group], cursor: str | None, limit: int
    ) -> Page[UsageView]:
        day, skip = period.first.date().isoformat() if period.first else "", 0
        if cursor:  # it holds a day, and how many of that day's rows have been given
            parts = match_cursor(r"([0-9-]{10})\.([0-9]{1,9})", cursor)
            day, skip = parts[1], int(parts[2])
        await self._ledger.flush()
        rows = await self._store.usage(tenant, day, period.last.date().isoformat(), by, skip, limit + 1)
        following = None
        if len(rows) > limit:
            date = rows.pop().date
            given = sum(row.date == date for row in rows) + (skip if date == day else 0)
            following = f"{date}.{given}"
        return Page(map(_usage_view, rows), following)

    async def usage_today(self, tenant: str) -> UsageView:
        await self._ledger.flush()
        date = today()
        rows = await self._store.usage(tenant, date, date)
        return _usage_view(rows[0] if rows else UsageRow(tenant=tenant, date=date))


def _audit_view(row: AuditRow) -> AuditView:
    return AuditView.model_validate({**vars(row), "namespace": row.tenant, "timestamp": iso(row.timestamp)})


def _usage_view(row: UsageRow) -> UsageView:
    return UsageView(
        namespace=row.tenant,
        date=row.date,
        user_id=row.user_id or None,
        model=row.model or None,
        total_input_tokens=row.input_tokens,
        total_output_tokens=row.output_tokens,
        cache_read_tokens=row.cache_read_tokens,
        cache_write_tokens=row.cache_write_tokens,
        total_requests=row.requests,
        total_tool_calls=row.tool_calls,
        cost=round(row.cost, 9),
    )


def _time(name: str, text: str) -> datetime:
    try:
        given = datetime.fromisoformat(text)
        return given.astimezone(UTC) if given.tzinfo else given.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise BadRequest(
            f"{name} must be a date or time such as 2027-01-31 or 2027-01-31T12:00:00Z."
        ) from None


def _ms(time: datetime) -> int:
    return round(time.timestamp() * 1000)
