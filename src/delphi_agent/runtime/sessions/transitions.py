"""A run's state: where to find it, and how it ends."""

from typing import cast

from delphi_agent.agent.turn import Stop
from delphi_agent.data import now_ms
from delphi_agent.protocol.runs import FailureType
from delphi_agent.store.base import Store
from delphi_agent.store.records import Run, RunState, Session


def aborted() -> Stop:
    return Stop("ABORTED", "The run was aborted.")


async def find_run(store: Store, tenant: str, run_id: str) -> Run | None:
    run = await store.run(run_id)
    if not run or run.tenant != tenant:
        return None
    return run if run.state.ended else await current(store, await store.session(tenant, run.session_id), run)


async def current(store: Store, session: Session | None, run: Run) -> Run | None:
    """The run with its present state, which is in its session until it has ended.

    None for a run that was stored but never admitted, because its session changed in between.
    """
    if run.state.ended:
        return run
    if session and (state := session.open_run(run.id)):
        run.state = state
        return run
    again = await store.run(run.id)  # it may have ended since it was read
    return again if again and again.state.ended else None


def end(session: Session, run: RunState, failure: Stop | None) -> None:
    """Moves the active run, or a queued one, to the outbox."""
    run.status = "COMPLETED"
    run.ended_at = session.updated_at = now_ms()
    if failure:
        run.failure_type, run.message = cast(FailureType, failure.failure_type), str(failure)[:2000]
        run.status = "ABORTED" if run.failure_type == "ABORTED" else "FAILED"
    run.pending_inputs, run.answers, run.waits_until = [], {}, None
    if run is session.active:
        session.active = None
    session.queue = [queued for queued in session.queue if queued is not run]
    if not session.queue:
        session.held_until = None
    session.outbox.append(run)
