"""A run's subagents. Each is the same loop with a role, on a transcript of its own."""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING

from delphi_agent.agent import loop
from delphi_agent.agent.tools import ToolError
from delphi_agent.agent.turn import Stop
from delphi_agent.coordination.base import Lease
from delphi_agent.data import new_id
from delphi_agent.errors import Unavailable
from delphi_agent.llm.messages import UserMessage
from delphi_agent.protocol.runs import SubagentState
from delphi_agent.runtime.run.host import SubagentHost
from delphi_agent.runtime.run.recorder import announce
from delphi_agent.runtime.sessions.entries import add_entry, walk
from delphi_agent.runtime.sessions.lease import Fenced
from delphi_agent.store.records import Entry, Session
from delphi_agent.tasks import cancel_all, uninterrupted

if TYPE_CHECKING:
    from delphi_agent.runtime.run.runner import Runner

log = logging.getLogger(__name__)

MOST_AT_ONCE = 8
MAX_SUMMARY_CHARACTERS = 12_000
_BRIEF = (
    "You are a {role} subagent. Another agent gave you the task below, and reads only your final reply: "
    "make it a complete, short report."
)


class Subagents:
    def __init__(self, run: "Runner") -> None:
        self._run = run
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
        node, tenant, limit = self._run.node, self._run.caller.tenant, self._run.setup.quota.max_subagents
        state = SubagentState(subagent_id=new_id("sub"), role=role, status="RUNNING")
        name = f"{tenant}:subagent/{state.subagent_id}"
        slot = Lease(name, state.subagent_id, node.settings.lease_ttl_ms, pool=f"{tenant}/subagents")
        try:
            if await node.coordinator.acquire(slot, 0, limit) != "taken":
                raise ToolError(f"The tenant's limit of {limit} running subagents is reached.")
            node.subagent_slots[name] = slot
            await self._record(state)
        except BaseException:
            await self._free(slot)
            raise
        self._tasks[state.subagent_id] = asyncio.create_task(
            self._live(state, slot, task, ephemeral, seconds)
        )
        return state

    async def _live(
        self, state: SubagentState, slot: Lease, task: str, ephemeral: bool, seconds: float
    ) -> None:
        ending: dict[str, str] = {"status": "FAILED"}
        try:
            async with asyncio.timeout(min(seconds, self._run.node.settings.run_max_ttl_ms / 1000)):
                summary = await self._work(state, task, ephemeral)
            ending = {"status": "COMPLETED", "summary": summary}
        except asyncio.CancelledError:
            ending = {"status": "ABORTED", "error": "It was stopped."}
        except TimeoutError:
            ending["error"] = f"It ran out of its {seconds:g} seconds."
        except Exception as error:
            if not isinstance(error, Stop | Fenced | Unavailable):
                log.exception("A subagent broke")
            ending["error"] = str(error)
        await uninterrupted(self._end(state.model_copy(update=ending), slot))

    async def _work(self, state: SubagentState, task: str, ephemeral: bool) -> str:
        run, environment = self._run, self._run.environment
        async with AsyncExitStack() as cleanup:
            if ephemeral:
                async with environment.workspace.lock:  # a change that is under way belongs in the copy
                    copy = environment.workspace.scratch_copy()
                cleanup.push_async_callback(copy.close)
                environment = run.setup.environment_on(copy)
                cleanup.push_async_callback(environment.close)
            host = SubagentHost(
                run, state.subagent_id, state.role, run.channel.of_subagent(state.subagent_id), environment
            )
            await host.record(UserMessage.of(task))
            text = (await loop.run(run.setup.agent(host.offered, _BRIEF.format(role=state.role)), host)).text
        return text if len(text) <= MAX_SUMMARY_CHARACTERS else f"{text[:MAX_SUMMARY_CHARACTERS]}\n[cut]"

    async def _end(self, state: SubagentState, slot: Lease) -> None:
        await self._free(slot)
        with suppress(Fenced):
            await self._record(state)

    async def _free(self, slot: Lease) -> None:
        self._at_work -= 1
        if self._run.node.subagent_slots.pop(slot.name, None):
            with suppress(Unavailable):  # then it expires
                await self._run.node.coordinator.release(slot)

    async def _record(self, state: SubagentState) -> None:
        id = state.subagent_id

        def change(session: Session) -> list[Entry]:
            running = self._run.save_progress(session).subagents
            if state.status == "RUNNING":
                running[id] = state.role
            else:
                running.pop(id, None)
            return [
                add_entry(session, None, type="subagent", run_id=self._run.id, subagent_id=id, subagent=state)
            ]

        [entry] = await self._run.owner.commit(change)
        self._states[id] = state
        announce(self._run.channel.of_subagent(id), entry)

    async def status(self, subagent_id: str) -> SubagentState:
        if state := self._states.get(subagent_id):
            return state
        session = self._run.owner.session  # it may be from before a restart, or from an earlier run
        async for entry in walk(self._run.node.store, session.key, session.newest, all_branches=True):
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

    async def fail_orphans(self) -> None:
        """Ends those that were at work when the run's last owner died."""
        for id, role in list(self._run.state.subagents.items()):
            error = "The server stopped while it was at work."
            await uninterrupted(
                self._record(SubagentState(subagent_id=id, role=role, status="FAILED", error=error))
            )
