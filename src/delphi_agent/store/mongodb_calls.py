"""Calling MongoDB: time limits, errors, and the forms that its writes and queries take."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import pymongo
from pymongo import UpdateOne
from pymongo.asynchronous.database import AsyncDatabase
from pymongo.errors import DocumentTooLarge, PyMongoError

from delphi_agent.errors import ConfigError, TooLarge, Unavailable
from delphi_agent.store.rows import SLICE, STORE_TIMEOUT, int64

Document = dict[str, Any]

MAX_BODY = 16_000_000  # bytes; leaves room for the other fields within MongoDB's 16 MiB
DENIED = ("AuthenticationFailed", "Unauthorized")


@contextmanager
def reaching(seconds: float | None = None) -> Iterator[None]:
    """Bounds the calls' time, and translates their errors."""
    with translating(), pymongo.timeout(seconds or STORE_TIMEOUT):
        yield


@contextmanager
def translating() -> Iterator[None]:
    """Turns the driver's errors into ours, without their text, which may quote the URI."""
    try:
        yield
    except DocumentTooLarge:
        raise TooLarge("The request is too large for MongoDB.") from None
    except PyMongoError as error:
        details = getattr(error, "details", None)
        cause = (isinstance(details, dict) and details.get("codeName")) or type(error).__name__
        raise Unavailable(f"MongoDB is unavailable ({cause}).") from None


@contextmanager
def explaining_denial() -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        if any(cause in error.message for cause in DENIED):
            raise ConfigError("MongoDB refused access: check the user and password in MONGODB_URI.") from None
        raise


def fitting(body: str) -> str:
    if len(body) > MAX_BODY // 4 and len(body.encode()) > MAX_BODY:
        raise TooLarge(f"MongoDB cannot store a record of more than {MAX_BODY // 10**6} MB.")
    return body


def upsert(where: Document, operator: str, fields: Document) -> UpdateOne:
    return UpdateOne(where, {operator: fields}, upsert=True)


def below(field: str, value: int, tie_field: str, tie: str) -> Document:
    """Matches (field, tie_field) < (value, tie), as one range of an index."""
    return {field: {"$lte": int64(value)}, "$nor": [{field: int64(value), tie_field: {"$gte": tie}}]}


def date(ms: int) -> datetime:
    return datetime.fromtimestamp(ms / 1000, UTC)


def set_unless(keep: Document, fields: Document) -> list[Document]:
    """An update that sets the fields, unless the stored document meets the condition `keep`."""
    return [
        {"$set": {name: {"$cond": [keep, f"${name}", {"$literal": new}]} for name, new in fields.items()}}
    ]


async def write_side_by_side(db: AsyncDatabase[Document], parts: dict[str, list[UpdateOne]]) -> None:
    """Writes to several collections at once. It waits for all of them, even if one fails."""

    async def write(collection: str, updates: list[UpdateOne]) -> None:
        for start in range(0, len(updates), SLICE):
            with reaching():
                await db[collection].bulk_write(updates[start : start + SLICE])

    writes = (write(collection, updates) for collection, updates in parts.items() if updates)
    for outcome in await asyncio.gather(*writes, return_exceptions=True):
        if outcome:
            raise outcome
