"""Reading a run. Its row is written at its start and end; in between, its state is in its session."""

from delphi_agent.store.base import Store
from delphi_agent.store.records import Run, Session


async def find_run(store: Store, tenant: str, run_id: str) -> Run | None:
    run = await store.run(run_id)
    if not run or run.tenant != tenant:
        return None
    if run.state.ended:
        return run
    return await with_current_state(store, await store.session(tenant, run.session_id), run)


async def with_current_state(store: Store, session: Session | None, run: Run) -> Run | None:
    """None for a run whose row was written by a commit that then lost its compare-and-set."""
    if run.state.ended:
        return run
    if session and (state := session.open_run(run.id)):
        run.state = state
        return run
    again = await store.run(run.id)  # it may have ended since its row was read
    return again if again and again.state.ended else None
