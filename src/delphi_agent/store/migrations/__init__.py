"""Brings a store of an older format up to date. A node does this when it starts.

    to_format_2.py           one migration: what changes in the documents, and in each database
    sqlite.py, mongodb.py    run the migrations that a store lacks
    tools.py                 what a migration is given to work with

A new field with a default needs no new format, since older nodes carry it along. For any other change:

1. Raise FORMAT in `store/formats.py`, and change the records and the adapters.
2. Write `to_format_<n>.py` on the pattern of the last one, and add it to the list below.
3. Record a store of the new format under `tests/formats`, for the migration after yours to be tested on.

A migration works on plain JSON and spells out its own tables and indexes. It never imports the records or the
adapters' schemas, because those go on changing after it is released.

`delphi keys` uses a store of any older format as it is, so the API keys must stay as they are.
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from delphi_agent.store.migrations import to_format_2
from delphi_agent.store.migrations.tools import MongoDatabase, SqliteDatabase


class Migration(NamedTuple):
    """Takes a store from the format before `to` to that one."""

    to: int
    # Runs inside a transaction.
    sqlite: Callable[[SqliteDatabase], Awaitable[None]]
    # Has no transaction. After a crash it starts again from the top, so each step must be safe to repeat.
    mongodb: Callable[[MongoDatabase], Awaitable[None]]


MIGRATIONS = [
    Migration(2, to_format_2.sqlite, to_format_2.mongodb),
]


def migrations_after(found: int) -> list[Migration]:
    return [migration for migration in MIGRATIONS if migration.to > found]
