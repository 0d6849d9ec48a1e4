"""Copying a path of one session's tree, with its files, into a new session."""

from delphi_agent.runtime.sessions import pruning, transitions
from delphi_agent.runtime.sessions.blobs import whole_options
from delphi_agent.runtime.sessions.entries import size_of, walk
from delphi_agent.runtime.sessions.lease import SessionLease
from delphi_agent.runtime.sessions.repository import Sessions
from delphi_agent.runtime.sessions.update import Update
from delphi_agent.store.base import Store
from delphi_agent.store.records import Entry, Session

COPIED_AT_ONCE = 1 << 20  # bytes of entries
LONG_AGO = 1  # stands in for the time of an edit that an entry of format 1 does not record


async def copy_path(
    store: Store,
    sessions: Sessions,
    source: Session,
    target: Entry | None,
    fork: SessionLease,
    name: str | None,
) -> None:
    """Copies the entries from the root to `target`. The last commit makes the fork ready."""
    snapshot = pruning.files_at(source, target) if target else source.snapshot
    snapshots = {snapshot}
    page: list[Entry] = []
    size = 0
    async for entry in walk(store, source.key, target.id if target else None):
        entry.previous_id = entry.parent_id
        if pruning.has_files(source, entry):
            snapshots.add(pruning.files_at(source, entry))
        page.append(entry)
        size += size_of(entry.message)
        if size > COPIED_AT_ONCE:
            await fork.commit(lambda update: update.entries.extend(page))
            page.clear()
            size = 0
    copied = await sessions.copy_snapshots(source, fork.session, filter(None, snapshots))
    options = await whole_options(store, source)

    def finish(update: Update) -> None:
        session = update.session
        update.entries.extend(page)
        transitions.copy_files(session, snapshot, _age_of_files(source, target, snapshot), copied)
        session.pruned = pruning.pruned_in_fork(source, target)
        session.head = session.newest = target.id if target else None
        session.options = options.model_copy(update={"name": name or options.name})
        session.project_key, session.forked_from, session.state = source.project_key, source.id, "ready"

    await fork.commit(finish)


def _age_of_files(source: Session, target: Entry | None, snapshot: str | None) -> int | None:
    """When the fork's files were last edited. A later time would roll the project back to old files."""
    if not target or snapshot == source.last_changed_snapshot:
        return source.files_changed_at
    return target.snapshot_changed_at or (LONG_AGO if target.snapshot else None)
