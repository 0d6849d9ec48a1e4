"""The caller's own identity, and the tenant's audit log and usage."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from delphi_agent.data import iso
from delphi_agent.errors import BadRequest
from delphi_agent.protocol.views import AuditView, Me, UsageView
from delphi_agent.runtime.sessions.queries import BAD_CURSOR, Page, id_cursor
from delphi_agent.server.identity import Admin, TheNode, Who
from delphi_agent.server.wire import Cursor, Limit, page_response
from delphi_agent.store.records import UsageRow
from delphi_agent.tenancy.ledger import today

router = APIRouter(prefix="/api", tags=["tenant"])

From = Annotated[str | None, Query(alias="from", description="An ISO 8601 date or time; UTC unless it says")]
To = Annotated[str | None, Query(description="Likewise, and included")]
_GROUPS: dict[str, Literal["user_id", "model"]] = {"user": "user_id", "model": "model"}


@router.get("/me")
async def get_identity(caller: Who) -> Me:
    return Me(tenant=caller.tenant, user=caller.user, admin=caller.admin)


@router.get("/audit", response_model=list[AuditView])
async def list_audit(
    node: TheNode,
    caller: Admin,
    start: From = None,
    to: To = None,
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Response:
    """Newest first."""
    first, last = _period(start, to)
    await node.ledger.flush()
    rows = await node.store.audit(
        caller.tenant, _ms(first) if first else 0, _ms(last) + 1, id_cursor("audit", cursor), limit
    )
    views = (
        AuditView.model_validate({**vars(row), "namespace": row.tenant, "timestamp": iso(row.timestamp)})
        for row in rows
    )
    return await page_response(Page(views, rows[-1].id if len(rows) == limit else None))


@router.get("/usage", response_model=list[UsageView])
async def list_usage(
    node: TheNode,
    caller: Admin,
    start: From = None,
    to: To = None,
    by: Annotated[Literal["user", "model", "user,model"] | None, Query(description="Splits each day")] = None,
    cursor: Cursor = None,
    limit: Limit = 10_000,
) -> Response:
    """A row for each UTC day with any use, oldest first."""
    first, last = _period(start, to)
    groups = [_GROUPS[name] for name in by.split(",")] if by else []
    day, skip = first.date().isoformat() if first else "", 0
    if cursor:  # a day, and how many of its rows have been given
        if not (parts := re.fullmatch(r"([0-9-]{10})\.([0-9]{1,9})", cursor)):
            raise BadRequest(BAD_CURSOR)
        day, skip = parts[1], int(parts[2])
    await node.ledger.flush()
    rows = await node.store.usage(caller.tenant, day, last.date().isoformat(), groups, skip, limit + 1)
    following = None
    if len(rows) > limit:
        date = rows.pop().date
        following = f"{date}.{sum(row.date == date for row in rows) + (skip if date == day else 0)}"
    return await page_response(Page(map(UsageView.of, rows), following))


@router.get("/usage/today")
async def get_usage_today(node: TheNode, caller: Admin) -> UsageView:
    await node.ledger.flush()
    rows = await node.store.usage(caller.tenant, date := today(), date)
    return UsageView.of(rows[0] if rows else UsageRow(tenant=caller.tenant, date=date))


def _period(start: str | None, end: str | None) -> tuple[datetime | None, datetime]:
    first, last = start and _time("from", start), _time("to", end or "9999-12-30")
    if len(end or "") <= len("YYYY-MM-DD"):
        last += timedelta(days=1, milliseconds=-1)
    if first and first > last:
        raise BadRequest("from is after to.")
    return first or None, last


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
