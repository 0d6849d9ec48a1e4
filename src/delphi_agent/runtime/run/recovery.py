"""What a run has to make good when it is taken over from a node that stopped."""

import orjson

from delphi_agent.coordination.base import Coordinator
from delphi_agent.protocol import events
from delphi_agent.protocol.runs import SubagentState
from delphi_agent.runtime.run.recorder import announce
from delphi_agent.runtime.run.subagents import record_subagent
from delphi_agent.runtime.sessions.entries import walk
from delphi_agent.runtime.sessions.lease import SessionLease
from delphi_agent.store.base import Store

_ABOUT_ENTRIES = {name for name, data in events.EVENT_TYPES.items() if "entry_id" in data.model_fields}


class Recovery:
    """Brings a run's log and its subagents into line with what the store holds."""

    def __init__(self, store: Store, coordinator: Coordinator) -> None:
        self._store, self._coordinator = store, coordinator

    async def complete_log(self, lease: SessionLease) -> None:
        """Announces the entries that the previous node committed but did not announce."""
        session, channel = lease.session, lease.channel
        announced = await self._announced_entries(session.key, lease.grant.holder)
        if announced is None:
            return channel.emit(events.Resync())
        missing = []
        async for entry in walk(self._store, session.key, session.newest, all_branches=True):
            if entry.run_id != session.active_id or entry.id in announced:
                break
            missing.append(entry)
        if any(entry.message for entry in missing):  # its last deltas or its tool_started may be lost too
            channel.emit(events.Resync())
        for entry in reversed(missing):
            announce(channel.of_subagent(entry.subagent_id) if entry.subagent_id else channel, entry)

    async def _announced_entries(self, log: str, run_id: str) -> set[str] | None:
        """None if the log no longer holds the run's start."""
        started, announced, cursor = False, set(), 0
        while page := [
            event for event in await self._coordinator.read(log, cursor, 1000) if event.id > cursor
        ]:
            cursor = page[-1].id
            for event in page:
                started |= event.run_id == run_id and event.name == "run_started"
                if started and event.name in _ABOUT_ENTRIES:
                    announced.add(orjson.loads(event.data)["entryId"])
        return announced if started else None

    async def fail_subagents(self, lease: SessionLease, running: dict[str, str]) -> None:
        error = "The server stopped while it was at work."
        for subagent_id, role in list(running.items()):
            await record_subagent(
                lease, SubagentState(subagent_id=subagent_id, role=role, status="FAILED", error=error)
            )
