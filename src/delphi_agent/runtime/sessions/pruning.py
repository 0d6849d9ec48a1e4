"""Which files an entry has once its session was pruned. These functions do no I/O."""

from collections.abc import Mapping

from delphi_agent.errors import Gone
from delphi_agent.store.records import Entry, Pruned, Session, seq_of


def files_at(session: Session, entry: Entry) -> str | None:
    """The entry's snapshot, under the id that it has now. Raises Gone if it was given up."""
    if not has_files(session, entry):
        raise Gone(f"The files at entry {entry.id} were given up by a `prune`. Its messages are still there.")
    return _kept(session, entry)[entry.snapshot] if entry.snapshot else None


def has_files(session: Session, entry: Entry) -> bool:
    return not entry.snapshot or entry.snapshot in _kept(session, entry)


def _kept(session: Session, entry: Entry) -> Mapping[str, str]:
    if session.pruned and entry.seq <= session.pruned.through:
        return session.pruned.kept
    return {entry.snapshot: entry.snapshot} if entry.snapshot else {}


def snapshots_to_keep(session: Session) -> list[str]:
    """The head's files, and those that a new session in the project would inherit."""
    inherited = session.last_changed_snapshot if session.project_key else None
    return list(dict.fromkeys(filter(None, [session.snapshot, inherited])))


def give_up_versions(session: Session) -> None:
    """From now on the entries so far have files only if those are kept."""
    keep = snapshots_to_keep(session)
    earlier = session.pruned.kept if session.pruned else {}
    kept = {name: now for name, now in earlier.items() if now in keep} | {name: name for name in keep}
    session.pruned = Pruned(through=seq_of(session.newest) if session.newest else 0, kept=kept)
    if not session.project_key:
        session.last_changed_snapshot = session.snapshot


def rename_snapshots(session: Session, new_ids: Mapping[str, str]) -> None:
    """Points the session to the repacked form of each snapshot that it keeps."""
    assert session.pruned
    session.pruned.kept = {name: new_ids[now] for name, now in session.pruned.kept.items()}
    session.snapshot = session.snapshot and new_ids[session.snapshot]
    session.last_changed_snapshot = session.last_changed_snapshot and new_ids[session.last_changed_snapshot]


def pruned_in_fork(source: Session, target: Entry | None) -> Pruned | None:
    """A fork numbers its own entries on from `target`, and those must not count as pruned."""
    if not source.pruned or not target:
        return None
    return source.pruned.model_copy(update={"through": min(source.pruned.through, target.seq)})
