"""The life of a run on the node that has claimed its session: work, wind down, and store how it ended."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from delphi_agent.agent import loop
from delphi_agent.agent.turn import Stop
from delphi_agent.data import now_ms
from delphi_agent.errors import BadRequest, Unavailable
from delphi_agent.runtime.events import frames as events
from delphi_agent.runtime.events.publisher import Channel
from delphi_agent.runtime.run import approvals as inputs
from delphi_agent.runtime.run import recovery
from delphi_agent.runtime.run import typed_output as structured
from delphi_agent.runtime.run.host import MainHost
from delphi_agent.runtime.run.recorder import announce
from delphi_agent.runtime.run.setup import RunSetup
from delphi_agent.runtime.run.subagents import Subagents
from delphi_agent.runtime.scheduling import outbox
from delphi_agent.runtime.sessions import transitions as runs
from delphi_agent.runtime.sessions.entries import add_at_head
from delphi_agent.runtime.sessions.lease import Fenced, SessionLease
from delphi_agent.store.records import Entry, RunInput, RunState, Session
from delphi_agent.telemetry import logs, tracing
from delphi_agent.tenancy.identity import Caller
from delphi_agent.tools.environment import Environment
from delphi_agent.tools.policy import OUTCOME_UNKNOWN
from delphi_agent.workspace.tree import Snapshot
from delphi_agent.workspace.working_copy import SnapshotError

log = logging.getLogger(__name__)

HOLD_QUEUE_MS = 3600 * 1000  # after a failed snapshot


class Runner:
    setup: RunSetup
    environment: Environment

    def __init__(
        self, owner: SessionLease, input: RunInput, opening: Sequence[Entry] | None, crashed: bool
    ) -> None:
        """`opening` is what the claim added for a run that starts now, and None for one that goes on."""
        self.owner, self.node, self.input = owner, owner.node, input
        self.id, self.usage = self.state.id, self.state.usage
        self.caller = Caller(owner.session.tenant, self.state.user_id)
        self.channel = Channel(owner.writer, owner.envelope)
        self.subagents = Subagents(self)
        self._opening, self._crashed = opening, crashed
        self._began = time.monotonic() - self.state.worked_ms / 1000
        self._host: MainHost | None = None
        self._failure: Stop | None = None
        self._working: asyncio.Task[Any] | None = None  # set while a stop may interrupt the task
        self._done = False
        owner.on_change, owner.stop = self._on_change, self.stop

    @property
    def state(self) -> RunState:
        assert self.owner.session.active
        return self.owner.session.active

    async def run(self) -> bool:
        """Returns once the run has ended or waits for input; false if it is left for another to resume."""
        logs.current_run.set(self.id)
        session = self.owner.session
        left = self.node.settings.run_max_ttl_ms / 1000 - (time.monotonic() - self._began)
        deadline = asyncio.get_running_loop().call_later(max(0, left), self._time_out)
        try:
            with tracing.run_span(session.options.agent, session.id, self.id, self.caller.tenant) as span:
                self._open()
                while not self._done:  # again if a steer came in at the last moment
                    outcome = await self._work()
                    await self._close(outcome, await self._wind_down())
                if self._failure:
                    span.fail(self._failure.failure_type)
            return True
        except (Fenced, Unavailable) as error:
            log.warning("The run is left for another owner: %s", error)
            return False
        finally:
            deadline.cancel()
            await self._clean_up()

    def stop(self, failure: Stop) -> None:
        if not self._failure:
            self._failure = failure
            if self._working:
                self._working.cancel()

    def _time_out(self) -> None:
        self.stop(Stop("TIMEOUT", f"The run worked for its limit of {self.node.settings.run_max_ttl_ms} ms."))

    def _on_change(self) -> None:
        active = self.owner.session.active
        if self.owner.fenced or (active and active.abort_requested):
            self.stop(runs.aborted())

    def _open(self) -> None:
        if self._opening is not None:
            self.channel.emit("run_started", {"runId": self.id, "sessionId": self.owner.session.id})
            for entry in self._opening:
                announce(self.channel, entry)
        self._on_change()
        if self.state.resumes > recovery.MOST_RESUMES:
            message = f"The run was resumed {recovery.MOST_RESUMES} times, and its node stopped each time."
            self.stop(Stop("RECOVERY_EXHAUSTED", message))

    async def _work(self) -> inputs.InputNeeded | None:
        task = asyncio.current_task()
        assert task
        try:
            # A run that goes on from earlier is prepared even if it is stopped, to close its open calls.
            self._working = task if self._opening is not None and not self._failure else None
            host = self._host = self._host or await self._prepare()
            if not self._failure:
                self._working = task
                await self.setup.read_instructions(self.owner.session)
                schema = self.input.output_schema
                last_word = "" if schema is None else structured.instruction(schema)
                await loop.run(self.setup.agent(host.offered, last_word), host)
        except asyncio.CancelledError:
            if not self._failure or not self._working or task.uncancel():
                raise  # the process is exiting
        except inputs.InputNeeded as needed:
            return needed
        except Fenced:
            raise
        except Exception as error:
            if isinstance(error, Unavailable) and not self._host:
                raise
            if not isinstance(error, Stop | BadRequest | Unavailable):
                log.exception("The run broke")
            if not self._failure:
                self._failure = error if isinstance(error, Stop) else Stop("UNKNOWN", str(error))
        finally:
            self._working = None
        return None

    async def _prepare(self) -> MainHost:
        node, session = self.node, self.owner.session
        if self._crashed:
            await recovery.complete_log(self.owner, self.channel)
        if self._opening is None:
            if not self._failure:
                reason = "takeover" if self._crashed else "input"
                self.channel.emit("run_resumed", {"reason": reason, "nodeId": node.id})
            await self.subagents.fail_orphans()
        self.setup = setup = await RunSetup.gather(node, session, self.input)
        before = self._opening[0].parent_id if self._opening else session.head  # where a cached branch ends
        branch = await node.branches.take(session.key, before)
        for entry in self._opening or ():
            branch.add(entry)
        workspace = node.workspaces.checkout(session.key, session.snapshot, setup.quota.workspace_limit)
        self.environment = setup.environment_on(workspace)
        host = MainHost(self, branch)
        if self._crashed:
            open_calls = branch.context.open_calls()[1]
            if not inputs.needed(open_calls, setup.tools, host.policy, self.state.answers):
                host.in_doubt = recovery.calls_in_doubt(open_calls, setup.tools)
        return host

    def save_progress(self, session: Session) -> RunState:
        state = session.active
        assert state
        state.usage, state.worked_ms = self.usage, int((time.monotonic() - self._began) * 1000)
        if self._host:
            state.turns = self._host.turns
        return state

    async def _wind_down(self) -> Snapshot | None:
        """Stops everything that the run started, and stores what background processes wrote."""
        await self.subagents.abort_all()
        if not self._host or self.owner.fenced:
            return None
        if self._failure:
            reason = OUTCOME_UNKNOWN if self._host.in_doubt else f"Not run: {self._failure}"
            await loop.close_calls(self._host, reason)
        if not self.environment.started and not self._failure:
            return None
        await self.environment.stop()
        try:
            return await self.environment.workspace.snapshot()
        except SnapshotError as error:
            shutting_down = self._failure and self._failure.failure_type == "SHUTDOWN_TIMEOUT"
            when = "_DURING_SHUTDOWN" if shutting_down else ""
            self._failure = Stop(f"WORKSPACE_SNAPSHOT_FAILED{when}", str(error))
            return None

    async def _close(self, needed: inputs.InputNeeded | None, snapshot: Snapshot | None) -> None:
        """Stores the ending, or that the run waits, unless a late steer or abort gives it more to do."""
        owner, host, failure = self.owner, self._host, self._failure
        await owner.writer.flush()
        if owner.writer.cut_off:
            with suppress(Unavailable):
                await owner.regain()
                await owner.writer.flush()
        closed: RunState | None = None

        def change(session: Session) -> list[Entry]:
            nonlocal closed
            state, entries, closed = self.save_progress(session), [], None
            if snapshot:
                session.snapshot = snapshot.id
            if host and session.snapshot != host.branch.snapshot and session.head:
                files = snapshot.changed if snapshot else []
                entries.append(add_at_head(session, type="files", run_id=self.id, files=files))
            if not failure and (state.abort_requested or (session.steers and not needed)):
                return entries
            closed = state
            if needed and not failure:
                state.status = "WAITING"
                state.pending_inputs, state.waits_until = needed.requests, needed.until
                return entries
            if not failure and host:
                reply = host.context.last()
                state.final_text, state.output = reply.text if reply else "", host.output
            state.resumes = min(state.resumes, recovery.MOST_RESUMES)
            state.events_lost = owner.writer.cut_off
            runs.end(session, state, failure)
            if session.queue and (state.failure_type or "").startswith("WORKSPACE_SNAPSHOT_FAILED"):
                session.held_until = now_ms() + HOLD_QUEUE_MS
            return entries

        entries = await owner.commit(change)
        if host:
            host.on_committed(entries)
        if closed is None:
            return
        self._done = True
        owner.stop_renewing()
        if closed.ended:
            outbox.note_ending(self.node, owner.session, closed)
            log.info("The run ended", extra={"tenant": self.caller.tenant, "status": closed.status})
        else:
            self.channel.emit("input_required", events.input_required(closed))
            await owner.writer.flush()

    async def _clean_up(self) -> None:
        if not self._done:
            self.owner.fence()
            await self.subagents.abort_all()
        if self._host:
            await self.environment.close()
            await self.environment.workspace.close()
            if self._done:
                self.node.branches.give_back(self.owner.session.key, self._host.branch)
