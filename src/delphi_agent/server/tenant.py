"""The caller's own identity, and the tenant's audit log and usage."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from delphi_agent.protocol.views import AuditView, Me, UsageView
from delphi_agent.server.identity import Admin, TheNode, Who
from delphi_agent.server.pages import Cursor, Limit, page_response
from delphi_agent.tenancy.reports import Group, Period

router = APIRouter(prefix="/api", tags=["tenant"])

From = Annotated[str | None, Query(alias="from", description="An ISO 8601 date or time; UTC unless it says")]
To = Annotated[str | None, Query(description="Likewise, and included")]
_GROUPS: dict[str, Group] = {"user": "user_id", "model": "model"}


@router.get("/me")
async def get_identity(caller: Who) -> Me:
    return Me(tenant=caller.tenant, user=caller.user, admin=caller.admin)


@router.get("/audit", response_model=list[AuditView])
async def list_audit(
    request: Request,
    node: TheNode,
    caller: Admin,
    start: From = None,
    to: To = None,
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Response:
    """Newest first."""
    return await page_response(
        request, lambda: node.reports.audit(caller.tenant, Period.parse(start, to), cursor, limit)
    )


@router.get("/usage", response_model=list[UsageView])
async def list_usage(
    request: Request,
    node: TheNode,
    caller: Admin,
    start: From = None,
    to: To = None,
    by: Annotated[Literal["user", "model", "user,model"] | None, Query(description="Splits each day")] = None,
    cursor: Cursor = None,
    limit: Limit = 10_000,
) -> Response:
    """A row for each UTC day with any use, oldest first."""
    groups = [_GROUPS[name] for name in by.split(",")] if by else []
    return await page_response(
        request, lambda: node.reports.usage(caller.tenant, Period.parse(start, to), groups, cursor, limit)
    )


@router.get("/usage/today")
async def get_usage_today(node: TheNode, caller: Admin) -> UsageView:
    return await node.reports.usage_today(caller.tenant)
