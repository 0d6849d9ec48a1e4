"""The base of every record, and the forms that ids, times and JSON take."""

import hashlib
import json
import random
import time
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.alias_generators import to_camel

MAX_DEPTH = 64  # of JSON from outside

_random = random.SystemRandom()


class Record(BaseModel):
    """snake_case in Python, camelCase as JSON."""

    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True, defer_build=True
    )


class Stored(Record):
    """A record that the store keeps.

    It carries along the fields that it does not know. During a rolling upgrade an older node rewrites records
    that a newer node wrote, and must not drop what the newer one added.
    """

    model_config = ConfigDict(extra="allow")


class Given(Record):
    """A record that a caller writes, in which a null counts as absent."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: v for key, v in given.items() if v is not None} if isinstance(given, dict) else given


class Section(BaseModel):
    """A part of the settings file: its keys are kebab-case, and an unknown one is an error."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        extra="forbid",
        defer_build=True,
    )


def new_id(prefix: str) -> str:
    """An id that sorts by the time it was made, which keeps index writes together."""
    return f"{prefix}_{time.time_ns() // 1000:013x}{_random.getrandbits(60):015x}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def is_http_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def iso(ms: int) -> str:
    return f"{_iso_second(ms // 1000)}.{ms % 1000:03d}Z"


@lru_cache(16)
def _iso_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def parse_json(raw: bytes | str) -> Any:
    """Parses JSON, dropping unpaired surrogates, which no store or provider accepts. Raises ValueError."""
    try:
        return orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
    try:
        return orjson.loads(json.dumps(json.loads(raw), ensure_ascii=False).encode(errors="ignore"))
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def nested_deeper(value: Any, levels: int = MAX_DEPTH) -> bool:
    """Serialisers give up on deep JSON, so what comes from outside is checked before it is stored."""
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(nested_deeper(child, levels - 1) for child in children)


def explain(error: ValidationError) -> str:
    """One line that names each bad field. It never repeats a value, which could be a secret."""
    return "; ".join(
        ": ".join(
            filter(None, [".".join(map(str, found["loc"])), found["msg"].removeprefix("Value error, ")])
        )
        for found in error.errors()[:5]
    )
