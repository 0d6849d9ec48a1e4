"""The session tree: adding entries, walking them, and the model's view of a path."""

import re
from collections import OrderedDict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from random import getrandbits
from typing import Any

from delphi_agent.agent.context import Context, Step
from delphi_agent.agent.tokens import estimate
from delphi_agent.data import now_ms
from delphi_agent.errors import NotFound
from delphi_agent.store.base import Store
from delphi_agent.store.records import Entry, Session, seq_of

CACHED_PATHS = 500
CACHED_BYTES = 32 << 20


def add_entry(session: Session, parent_id: str | None, **fields: Any) -> Entry:
    seq = seq_of(session.newest) + 1 if session.newest else 1
    session.updated_at = now_ms()
    entry = Entry(
        id=f"{seq}-{getrandbits(40):010x}",
        parent_id=parent_id,
        previous_id=session.newest,
        created_at=session.updated_at,
        snapshot=session.snapshot,
        **fields,
    )
    session.newest = entry.id
    return entry


def add_at_head(session: Session, **fields: Any) -> Entry:
    entry = add_entry(session, session.head, **fields)
    session.head = entry.id
    return entry


def step_of(entry: Entry) -> Step | None:
    return entry.message or entry.compaction or entry.omission


async def find_entry(store: Store, session: Session, entry_id: str) -> Entry:
    if re.fullmatch(r"[0-9]{1,15}-\w+", entry_id):
        async for entry in walk(store, session.key, entry_id):
            return entry
    raise NotFound(f"Session {session.id} has no entry with that id. List its entries to find one.")


async def walk(store: Store, key: str, start: str | None, all_branches: bool = False) -> AsyncIterator[Entry]:
    """From `start` back to the root, or back through everything that was committed before it."""
    wanted, size = start, 32
    while wanted:
        page = {entry.id: entry for entry in await store.entries(key, seq_of(wanted), size)}
        if wanted not in page:
            return
        while wanted and (entry := page.get(wanted)):
            yield entry
            wanted = entry.previous_id if all_branches else entry.parent_id
        size = min(2 * size, 256)


@dataclass
class Path:
    """The context at one entry, with the id of each message in it."""

    head: str | None = None
    snapshot: str | None = None  # as of the head
    context: Context = field(default_factory=Context)
    ids: list[str] = field(default_factory=list)
    size: int = 0  # roughly, in bytes

    def add(self, entry: Entry) -> None:
        self.head, self.snapshot = entry.id, entry.snapshot
        if entry.omission and 0 < entry.omission.back <= len(self.ids):
            del self.ids[-entry.omission.back]
        if step := step_of(entry):
            self.context.apply(step)
        if entry.message:
            self.ids.append(entry.id)
            self.size += _size(entry.message)
        elif entry.compaction:
            del self.ids[: len(self.ids) - len(self.context.messages)]
            self.size = sum(map(_size, self.context.visible()))

    def fields_for(self, step: Step) -> dict[str, Any]:
        if step.role == "compaction":
            first_kept = self.ids[-step.kept] if step.kept else None
            return {"type": "compaction", "compaction": step, "first_kept_id": first_kept}
        if step.role == "omission":
            return {"type": "omission", "omission": step}
        return {"type": "message", "message": step}


def _size(message: Any) -> int:
    images = sum(len(block.data) for block in message.content if block.type == "image")
    return 1500 + 4 * estimate(message) + images


class Paths:
    """Loads paths, and keeps those of recent sessions, so that a turn costs only what it adds."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cached: OrderedDict[str, Path] = OrderedDict()
        self._size = 0

    async def take(self, key: str, head: str | None) -> Path:
        """The caller has the path to itself, until it gives it back."""
        path = self.forget(key) or Path()
        newer: list[Entry] = []
        oldest_needed = None
        if path.head == head:
            return path
        async for entry in walk(self._store, key, head):
            newer.append(entry)
            if path.head and entry.parent_id == path.head:
                break
            if entry.compaction and not oldest_needed:
                oldest_needed = entry.first_kept_id or entry.id
            if entry.id == oldest_needed:
                break
        if not newer or newer[-1].parent_id != path.head:
            path = Path()
        for entry in reversed(newer):
            path.add(entry)
        return path

    def give_back(self, key: str, path: Path) -> None:
        self.forget(key)
        self._cached[key] = path
        self._size += path.size
        while len(self._cached) > CACHED_PATHS or self._size > CACHED_BYTES:
            self.forget(next(iter(self._cached)))

    def forget(self, key: str) -> Path | None:
        if path := self._cached.pop(key, None):
            self._size -= path.size
        return path
