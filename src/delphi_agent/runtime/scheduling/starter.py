"""Starting a run on this node: the claim on its session, and the task that sees the run through."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from delphi_agent.coordination.base import Coordinator
from delphi_agent.data import now_ms
from delphi_agent.errors import BadRequest, Unavailable
from delphi_agent.runtime.events.readers import Readers
from delphi_agent.runtime.run.runner import Claim
from delphi_agent.runtime.scheduling.outbox import Outbox
from delphi_agent.runtime.sessions import transitions
from delphi_agent.runtime.sessions.lease import NO_LIMIT, Leases, Refusal, SessionLease
from delphi_agent.runtime.sessions.update import Update
from delphi_agent.store.records import Run, RunInput, RunState, Session
from delphi_agent.telemetry import metrics
from delphi_agent.tenancy.identity import Caller
from delphi_agent.tenancy.ledger import Account
from delphi_agent.tenancy.tenants import TenantConfig, Tenants

# An ending stays in the outbox this long, so that a prompt which follows at once clears it in its own commit.
SETTLE_SECONDS = 0.05
# The log remembers for a while that it has a run's last event. A node that was frozen for longer than this
# since its commit might send the event a second time, so it leaves that to the scheduler, which reads anew.
SEND_ENDING_TIMEOUT_MS = 1000


@dataclass(frozen=True)
class Starter:
    """Claims a session for a run, and holds it while the run works."""

    node_id: str
    tenants: Tenants
    coordinator: Coordinator
    leases: Leases
    outbox: Outbox
    readers: Readers
    run: Callable[[Claim], Awaitable[bool]]  # see Runner.run

    async def claim(self, session: Session, run: Run) -> Claim | Refusal:
        """For a run that is new, queued, answered, or left by a node that stopped."""
        tenant, input = await self.tenants.get(session.tenant), run.input or RunInput()
        update = await self.outbox.send_and_clear(session)
        state = session.open_run(run.id)
        if not state:
            state, update.new_runs = run.state.model_copy(), [run]
        slots = tenant.quota.max_concurrent_sessions if transitions.needs_slot(state) else NO_LIMIT
        is_new, was_running = state is not session.active, state.status == "RUNNING"
        if is_new:
            self._activate(update, state, input, tenant)
        else:
            self._resume(update, state)
        lease = await self.leases.claim_for_run(update, slots)
        if not isinstance(lease, SessionLease):
            return lease
        metrics.TAKEOVERS.inc(was_running)
        self.readers.local_runs.add(run.id)
        return Claim(
            lease, input, "new" if is_new else "takeover" if was_running else "input", update.entries
        )

    def _activate(self, update: Update, run: RunState, input: RunInput, tenant: TenantConfig) -> None:
        session = update.session
        for steer in transitions.activate(session, run, input, self.node_id, now_ms()):
            update.append_steer(steer)
        if input.message:
            update.append(type="message", run_id=run.id, message=input.message)
        update.audit_run(run, "run_started", nodeId=self.node_id)
        # If its agent or model is gone from the settings, the run will fail and say so.
        with suppress(BadRequest):
            model = tenant.agent_for(session.options).model
            update.request_by = Account(Caller(session.tenant, run.user_id), model)

    def _resume(self, update: Update, run: RunState) -> None:
        expired = transitions.resume(run, self.node_id)
        if not run.abort_requested:  # otherwise it is resumed only to be ended
            update.audit_run(run, "run_resumed", nodeId=self.node_id)
        for request in expired:
            update.audit_run(run, "input_expired", toolName=request.tool_name)

    async def run_to_end(self, claim: Claim) -> bool:
        """Runs it, and frees the lease. False if the run is left for another node to resume."""
        lease = claim.lease
        try:
            async with lease:
                closed = await self.run(claim)
                if closed and not lease.session.active:
                    await self._send_ending(lease)
        finally:
            self.readers.local_runs.discard(lease.grant.holder)
            if lease.session.active:
                self.readers.look_again(lease.session.key)
        if lease.freed and not lease.session.queue:
            await asyncio.sleep(SETTLE_SECONDS)
        return closed

    async def _send_ending(self, lease: SessionLease) -> None:
        session = lease.session
        if now_ms() - session.updated_at > SEND_ENDING_TIMEOUT_MS:
            return
        with suppress(Unavailable):  # the sweep sends it when the coordinator is back
            if session.queue and not session.held_until:
                # The next run joins the line before the slot is freed, or a newer prompt could take the slot.
                await self.coordinator.join_line(
                    session.tenant, {session.lease_name: session.queue[0].ready_at}
                )
            await self.outbox.send(session)
            lease.freed = True
