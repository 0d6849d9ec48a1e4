"""Starting, watching and stopping a run's subagents."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from delphi_agent.agent.tools import ToolError
from delphi_agent.agent.turn import Stop
from delphi_agent.data import new_id
from delphi_agent.errors import Unavailable
from delphi_agent.protocol.runs import SubagentState
from delphi_agent.runtime.run.recorder import announce
from delphi_agent.runtime.run.slots import SubagentSlots
from delphi_agent.runtime.sessions import transitions
from delphi_agent.runtime.sessions.entries import walk
from delphi_agent.runtime.sessions.lease import Fenced, SessionLease
from delphi_agent.runtime.sessions.update import Update
from delphi_agent.store.base import Store
from delphi_agent.store.records import Entry
from delphi_agent.tasks import cancel_all, uninterrupted
from delphi_agent.tenancy.tenants import TenantConfig

log = logging.getLogger(__name__)

MOST_AT_ONCE = 8
MAX_SUMMARY_CHARACTERS = 12_000
LONGEST_SECONDS = 10**9  # a model may ask for any number, and the run's own time limit ends a subagent anyway

# Runs a subagent's loop on a task, on a throwaway copy of the files if the flag is set. Gives its reply.
Work = Callable[[SubagentState, str, bool], Awaitable[str]]


async def record_subagent(lease: SessionLease, state: SubagentState) -> None:
    """Stores a subagent's new state, and announces it."""

    def add(update: Update) -> Entry:
        run = update.session.active
        assert run
        transitions.note_subagent(run, state)
        return update.add_aside(
            None, type="subagent", run_id=run.id, subagent_id=state.subagent_id, subagent=state
        )

    announce(lease.channel.of_subagent(state.subagent_id), await lease.commit(add))


class RunSubagents:
    """The subagents of one run. The `subagent_*` tools call its public methods."""

    def __init__(
        self, lease: SessionLease, tenant: TenantConfig, slots: SubagentSlots, store: Store, work: Work
    ) -> None:
        self._lease, self._tenant, self._slots, self._store, self._work = lease, tenant, slots, store, work
        self._states: dict[str, SubagentState] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._at_work = 0

    async def spawn(self, role: str, task: str, ephemeral: bool, seconds: float) -> SubagentState:
        if self._at_work >= MOST_AT_ONCE:
            raise ToolError(
                f"{MOST_AT_ONCE} subagents are running already. Wait for one with subagent_result."
            )
        self._at_work += 1
        return await uninterrupted(self._spawn(role, task, ephemeral, seconds))

    async def _spawn(self, role: str, task: str, ephemeral: bool, seconds: float) -> SubagentState:
        state = SubagentState(subagent_id=new_id("sub"), role=role, status="RUNNING")
        limit = self._tenant.quota.max_subagents
        try:
            if not await self._slots.take(self._tenant.name, state.subagent_id, limit):
                raise ToolError(f"The tenant's limit of {limit} running subagents is reached.")
            await self._record(state)
        except BaseException:
            await self._free_slot(state)
            raise
        self._tasks[state.subagent_id] = asyncio.create_task(self._run(state, task, ephemeral, seconds))
        return state

    async def _run(self, state: SubagentState, task: str, ephemeral: bool, seconds: float) -> None:
        ending: dict[str, str] = {"status": "FAILED"}
        try:
            async with asyncio.timeout(min(seconds, LONGEST_SECONDS)):
                summary = await self._work(state, task, ephemeral)
            if len(summary) > MAX_SUMMARY_CHARACTERS:
                summary = f"{summary[:MAX_SUMMARY_CHARACTERS]}\n[cut]"
            ending = {"status": "COMPLETED", "summary": summary}
        except asyncio.CancelledError:
            ending = {"status": "ABORTED", "error": "It was stopped."}
        except TimeoutError:
            ending["error"] = f"It ran out of its {seconds:g} seconds."
        except Exception as error:
            if not isinstance(error, Stop | Fenced | Unavailable):
                log.exception("A subagent broke")
            ending["error"] = str(error)
        await uninterrupted(self._end(state.model_copy(update=ending)))

    async def _end(self, state: SubagentState) -> None:
        await self._free_slot(state)
        with suppress(Fenced):  # the node that takes the run over ends it
            await self._record(state)

    async def _free_slot(self, state: SubagentState) -> None:
        self._at_work -= 1
        await self._slots.free(state.subagent_id)

    async def _record(self, state: SubagentState) -> None:
        await record_subagent(self._lease, state)
        self._states[state.subagent_id] = state

    async def status(self, subagent_id: str) -> SubagentState:
        if state := self._states.get(subagent_id):
            return state
        session = self._lease.session  # the subagent may be from an earlier run, or from before a takeover
        async for entry in walk(self._store, session.key, session.newest, all_branches=True):
            if entry.subagent and entry.subagent_id == subagent_id:
                return entry.subagent
        raise ToolError("This session has no subagent with that id.")

    async def result(self, subagent_id: str) -> SubagentState:
        if task := self._tasks.get(subagent_id):
            await asyncio.wait([task])
        return await self.status(subagent_id)

    async def abort(self, subagent_id: str) -> SubagentState:
        if (task := self._tasks.get(subagent_id)) and not task.cancelling():
            task.cancel()
        return await self.result(subagent_id)

    async def wait_for_all(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks.values())

    async def abort_all(self) -> None:
        if self._tasks:
            await cancel_all(self._tasks.values())
