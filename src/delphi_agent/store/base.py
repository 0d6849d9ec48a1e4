"""The store seam. An adapter holds only queries, and raises Unavailable when its database is away."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from delphi_agent.store.records import (
    ApiKey,
    AuditRow,
    Entry,
    Receipt,
    Run,
    RunState,
    Session,
    Tombstone,
    UsageRow,
)


@dataclass(slots=True)
class Write:
    """One durable step. Every part of it is safe to write twice.

    A store without transactions writes the session last.
    """

    session: Session | None = None
    entries: Sequence[Entry] = ()  # under session.key; an id that is there already is replaced
    new_runs: Sequence[Run] = ()  # an id that is there already is left alone
    ended_runs: Sequence[Run] = ()  # replace the stored run, if there is one, but for unknown fields
    # These two are stored even if the session has changed.
    audit: Sequence[AuditRow] = ()  # an id that is there already is left alone
    usage: Sequence[UsageRow] = ()  # running totals: of the stored count and the given one, the larger stays
    # These two report the change itself, so they are stored if and only if the session is. See `settle`.
    audit_if_stored: Sequence[AuditRow] = ()
    usage_if_stored: Sequence[UsageRow] = ()
    # Long texts by id, under session.key. An id that is there already is left alone.
    blobs: Mapping[str, str] = field(default_factory=dict)
    # The runs that enter the session's outbox. Each has a copy of its answer, which counts in `text_bytes`
    # from here on, so that the figure does not move after the run's last event.
    newly_ended: Sequence[RunState] = ()


class Due(NamedTuple):
    """A session whose `wake_at` has come."""

    wake_at: int  # 0 if its work needs no free slot of the tenant
    tenant: str
    session_id: str
    version: int


class Store(Protocol):
    """The database: SQLite or MongoDB."""

    name: str
    id: str  # random, made with the database; tells two stores apart

    async def stored_format(self) -> int | None:
        """Only looks, and needs no `open`. None for an empty database.

        Raises ConfigError for a format that this version can neither read nor migrate.
        """

    async def open(self, keys_only: bool = False) -> None:
        """Creates what is missing. Raises ConfigError for a format that this version cannot read.

        A caller that uses only the API keys may also open an older format, which is left as it is.
        """

    async def close(self) -> None: ...

    async def ping(self) -> None: ...

    async def commit(self, write: Write) -> bool:
        """Returns once the write is on disk; false if the stored session is not the one that was read.

        The stored key and version must equal the session's, and version 0 means that the tenant has no
        session of that id yet. The session is encoded before the first await. On success its `version` has
        risen by one and its `text_bytes` by what was written, in the store and in the object. Otherwise the
        object is as it was.
        """

    async def settle(self) -> None:
        """Makes `audit` and `usage` show the `..._if_stored` rows of every commit so far, by any node."""

    async def session(self, tenant: str, session_id: str) -> Session | None: ...

    async def sessions(
        self,
        tenant: str,
        user: str | None,
        project: str | None,
        before: tuple[int, str] | None,
        limit: int,
    ) -> list[Session]:
        """The ready ones, by (updated_at, id) descending, from below `before`. None matches all.

        Large ones make a short page.
        """

    async def stored_bytes(self, tenant: str) -> int:
        """The sum of `stored_bytes` over the tenant's sessions, and of its counted audit bytes."""

    async def count_audit_bytes(self, tenant: str, size: int) -> None:
        """Adds `size` to what the tenant's audit rows count for in `stored_bytes`."""

    async def blob(self, session_key: str, blob_id: str) -> str | None: ...

    async def latest_in_project(self, tenant: str, user: str, project: str) -> Session | None:
        """The user's ready session with the highest (files_changed_at, updated_at), of those with files."""

    async def due(self, now: int, after: Due | None, limit: int) -> list[Due]:
        """Those with wake_at <= now, by (wake_at, tenant, id), from above `after`. Every node polls this."""

    async def purge(self, session: Session) -> None:
        """Removes all that is under the session's key, and last the session if it has that key."""

    async def entries(self, session_key: str, up_to: int, limit: int) -> list[Entry]:
        """By seq descending, from `up_to` down. Rows may share a seq. Large ones make a short page."""

    async def run(self, run_id: str) -> Run | None: ...

    async def runs(self, session_key: str, before: str | None, limit: int) -> list[Run]:
        """By id descending, from below `before`. Large ones make a short page."""

    async def keep_receipt(self, receipt: Receipt) -> Receipt:
        """Stores it unless its key has one that has not expired, and returns the one that stands."""

    async def drop_receipt(self, key: str) -> None: ...

    async def put_tombstone(self, tombstone: Tombstone) -> None:
        """Replaces the one with the same key, unless that is of a later deletion. Expired ones go in time."""

    async def tombstone(self, key: str) -> Tombstone | None:
        """None if there is none, or if it has expired."""

    async def audit(
        self, tenant: str, start: int, end: int, before: str | None, limit: int
    ) -> list[AuditRow]:
        """Rows with start <= timestamp < end, by (timestamp, id) descending, from below the row `before`."""

    async def usage(
        self,
        tenant: str,
        first: str,
        last: str,
        by: Sequence[Literal["user_id", "model"]] = (),
        skip: int = 0,
        limit: int = sys.maxsize,
    ) -> list[UsageRow]:
        """Sums for each date from `first` to `last` and each value of `by`, in that order, past `skip`."""

    async def add_key(self, key: ApiKey) -> None: ...

    async def key(self, key_hash: str) -> ApiKey | None: ...

    async def keys(self, tenant: str | None) -> list[ApiKey]: ...

    async def remove_key(self, key_id: str) -> bool: ...
