"""Sending the last event of each run that has ended.

An ending is first committed to the session's outbox. Then its event is appended to the log. A later commit
moves the run, with the event's id, to its own row. Each step can be repeated, so any node can finish them.
"""

from delphi_agent.coordination.base import Coordinator, format_id
from delphi_agent.protocol.events import Resync
from delphi_agent.runtime.events import frames
from delphi_agent.runtime.sessions.update import Update
from delphi_agent.store.records import Run, Session


class Outbox:
    """Takes ended runs from their session to the log, and then to their own rows."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    async def send(self, session: Session) -> None:
        """Appends each last event once. The same step frees the lease and the slot, if the run holds them."""
        for run in session.outbox:
            if not run.terminal_event_id:
                envelope = frames.envelope_of(session.tenant, run.user_id, session.id, run.id)
                events = [Resync(), frames.last_event(run)] if run.events_lost else [frames.last_event(run)]
                drafts = [frames.draft(envelope, event) for event in events]
                event_id = await self._coordinator.finish(session.lease_name, session.key, run.id, drafts)
                run.terminal_event_id = format_id(event_id)

    async def send_and_clear(self, session: Session) -> Update:
        """Sends the last events, and returns the update that empties the outbox. A claim builds on that."""
        await self.send(session)
        update = Update(session)
        update.ended_runs = [Run.of(session, state) for state in session.outbox]
        session.outbox = []
        return update
