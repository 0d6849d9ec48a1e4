"""Pages of a list, and the cursors that lead from one to the next."""

import re
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from delphi_agent.errors import BadRequest

T = TypeVar("T")


class Page(NamedTuple, Generic[T]):
    """A part of a list. The last part has no cursor."""

    items: Iterable[T]
    next_cursor: str | None


def match_cursor(pattern: str, cursor: str) -> re.Match[str]:
    if found := re.fullmatch(pattern, cursor):
        return found
    raise BadRequest("The cursor must be the X-Next-Cursor of an earlier page.")


def id_cursor(prefix: str, cursor: str | None) -> str | None:
    """Checks a cursor that is the id of the previous page's last item."""
    return match_cursor(f"{prefix}_[0-9a-f]+", cursor)[0] if cursor else None
