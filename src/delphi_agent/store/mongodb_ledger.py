"""Audit rows and usage in MongoDB.

The rows that report a change must be stored if and only if the change is, and there is no transaction for
that. So they go into the session's own document, as a "report", in the same update as the change. Any node
later moves them to their collections.
"""

from collections.abc import Sequence

from pymongo import UpdateOne
from pymongo.asynchronous.database import AsyncDatabase

from delphi_agent.store.base import Write
from delphi_agent.store.mongodb_calls import Document, fitting, reaching, upsert, write_side_by_side
from delphi_agent.store.records import AuditRow, UsageRow
from delphi_agent.store.rows import COUNTS, SLICE, decode

HAS_REPORTS = {"reports.version": {"$gt": 0}}


def ledger_updates(audit: Sequence[AuditRow], usage: Sequence[UsageRow]) -> dict[str, list[UpdateOne]]:
    audit_updates = [
        upsert(
            {"_id": a.id},
            "$setOnInsert",
            {"namespace": a.tenant, "timestamp": a.timestamp, "body": fitting(a.model_dump_json())},
        )
        for a in audit
    ]
    usage_updates = [
        upsert(
            {"namespace": u.tenant, "date": u.date, "user_id": u.user_id, "model": u.model, "tally": u.tally},
            "$max",
            {count: getattr(u, count) for count in COUNTS},
        )
        for u in usage
    ]
    return {"audit_logs": audit_updates, "usage_metrics": usage_updates}


def reports_of(write: Write, version: int) -> list[Document]:
    """What the commit of this version adds to its session's `reports`."""
    audit = [row.model_dump_json() for row in write.audit_if_stored]
    usage = [row.model_dump_json() for row in write.usage_if_stored]
    return [{"version": version, "audit": audit, "usage": usage}] if audit or usage else []


async def move_reports(db: AsyncDatabase[Document], where: Document) -> None:
    """Moves the reports of the sessions that match. Several nodes may do so at once, or be cut short."""
    while True:
        with reaching():
            sessions = await db.sessions.find(where | HAS_REPORTS, {"reports": 1}, limit=SLICE).to_list()
        if not sessions:
            return
        reports = [report for session in sessions for report in session["reports"]]
        audit = await decode(AuditRow, [row for report in reports for row in report["audit"]])
        usage = await decode(UsageRow, [row for report in reports for row in report["usage"]])
        await write_side_by_side(db, ledger_updates(audit, usage))
        await write_side_by_side(db, {"sessions": [_without_read_reports(session) for session in sessions]})
        if len(sessions) < SLICE:
            return


def _without_read_reports(session: Document) -> UpdateOne:
    """A report that was added after the read has a higher version, and stays."""
    read = {"version": {"$lte": session["reports"][-1]["version"]}}
    return UpdateOne({"_id": session["_id"]}, {"$pull": {"reports": read}})
