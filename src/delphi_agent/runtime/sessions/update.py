"""One change to a session, with everything that is stored in the same commit."""

from collections.abc import Callable
from typing import Any, TypeVar

from delphi_agent.runtime.sessions.entries import add_at_head, add_entry
from delphi_agent.store.records import AuditRow, Entry, Run, RunState, Session, Steer
from delphi_agent.tenancy.identity import Caller
from delphi_agent.tenancy.ledger import Account, audit_row

T = TypeVar("T")


class Update:
    """Collects a change to `session`. If the commit loses to another writer, nothing in here counts."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.entries: list[Entry] = []
        self.long_steers: list[tuple[Entry, str]] = []  # entries whose messages are still in these blobs
        self.new_runs: list[Run] = []
        self.ended_runs: list[Run] = []  # the runs that leave the outbox
        self.audit_rows: list[AuditRow] = []
        self.request_by: Account | None = None  # set if the change starts a run, which counts as a request
        self._ended_before = {run.id for run in session.outbox}

    def append(self, **fields: Any) -> Entry:
        """Adds an entry below the head, and moves the head to it."""
        self.entries.append(add_at_head(self.session, **fields))
        return self.entries[-1]

    def append_steer(self, steer: Steer) -> Entry:
        entry = self.append(type="message", run_id=self.session.active_id, message=steer.message)
        if steer.blob:
            self.long_steers.append((entry, steer.blob))
        return entry

    def add_aside(self, parent_id: str | None, **fields: Any) -> Entry:
        """Adds an entry that does not move the head, such as a subagent's."""
        self.entries.append(add_entry(self.session, parent_id, **fields))
        return self.entries[-1]

    def audit(self, caller: Caller, action: str, **details: Any) -> None:
        self.audit_rows.append(audit_row(caller, self.session.id, action, **details))

    def audit_run(self, run: RunState, action: str, **details: Any) -> None:
        self.audit(Caller(self.session.tenant, run.user_id), action, runId=run.id, **details)

    def newly_ended(self) -> list[RunState]:
        return [run for run in self.session.outbox if run.id not in self._ended_before]


# A change may be called again, on a newer session, so it must have no effect outside the Update.
Change = Callable[[Update], T]
