"""The form that the adapters share: a record is JSON text, beside copies of the fields that are queried.

As text, a record may hold what a database's own types refuse, such as NUL in a key or a huge integer.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from delphi_agent.capacity.pacing import paced
from delphi_agent.data import Record
from delphi_agent.store.base import Write
from delphi_agent.store.records import Run, Session

T = TypeVar("T")
R = TypeVar("R", bound=Record)

STORE_TIMEOUT = 5.0  # seconds that a call waits for its database
SLICE = 200  # rows handled at a stretch
PAGE_SIZE = 4 << 20  # characters of records after which a page of them ends
COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "requests",
    "tool_calls",
    "cost",
)


class SessionRow(NamedTuple):
    """A session as a database holds it. The names are those of the columns."""

    namespace: str
    id: str
    key: str
    version: int
    user_id: str
    project_key: str | None
    updated_at: int
    state: str
    wake_at: int | None
    files_changed_at: int | None
    stored_bytes: int
    body: str


class Encoded:
    """A write's session as its commit leaves it, one version on, and the bodies of its entries."""

    def __init__(self, session: Session, write: Write) -> None:
        self._session = session
        self.entries = [(entry, entry.model_dump_json()) for entry in write.entries]
        endings = [run.model_dump_json() for run in write.newly_ended]
        self.size = sum(map(_bytes, [*(body for _, body in self.entries), *write.blobs.values(), *endings]))
        before = session.version, session.text_bytes
        self._after = session.version + 1, session.text_bytes + self.size
        self.note_stored()
        try:
            self.row = SessionRow(
                session.tenant,
                session.id,
                session.key,
                session.version,
                session.user_id,
                session.project_key,
                session.updated_at,
                session.state,
                session.wake_at,
                session.files_changed_at,
                session.stored_bytes,
                session.model_dump_json(),
            )
        finally:
            session.version, session.text_bytes = before

    def note_stored(self) -> None:
        self._session.version, self._session.text_bytes = self._after


def _bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def ended_run_body(stored: str, run: Run) -> str:
    """An ended run is made from its session, so it lacks what a newer version added to the run's own row."""
    unknown = Run.model_validate_json(stored).model_extra
    return (run.model_copy(update=unknown | (run.model_extra or {})) if unknown else run).model_dump_json()


def int64(bound: int) -> int:
    """A query's bound may come from a caller, and be larger than a database's integers."""
    return max(-(2**63), min(bound, 2**63 - 1))


async def decode(kind: type[R], bodies: Sequence[str]) -> list[R]:
    return [kind.model_validate_json(body) async for body in paced(bodies)]
