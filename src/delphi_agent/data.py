"""The base of every record, and the forms that ids, times and JSON take."""

import hashlib
import random
import re
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.alias_generators import to_camel

MAX_DEPTH = 64  # of JSON from outside

_random = random.SystemRandom()
_CONTAINERS = (dict, list)

_SURROGATE = rb"\\u[dD][89a-fA-F][0-9a-fA-F]{2}"
_PAIR = rb"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
# A piece of JSON that ends between two escapes. It is bounded, so that no match takes long.
_PIECE = re.compile(rb"(?:[^\\]{1,256}|%s|%s|\\.?){1,256}+" % (_PAIR, _SURROGATE))
_KEPT_OR_LONE = re.compile(rb"((?:[^\\]+|%s|(?!%s)\\.?)++)|%s" % (_PAIR, _SURROGATE, _SURROGATE))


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
    text = raw if isinstance(raw, str) else raw.decode(errors="surrogatepass")
    return orjson.loads(b"".join(without_lone_surrogates(text.encode(errors="ignore"))))


def without_lone_surrogates(raw: bytes | bytearray) -> Iterator[bytes]:
    """JSON text in short pieces, without the escapes that stand for unpaired surrogates."""
    return (b"".join(_KEPT_OR_LONE.findall(piece[0])) for piece in _PIECE.finditer(raw))


def nested_deeper(value: Any, levels: int = MAX_DEPTH) -> bool:
    """Serialisers give up on deep JSON, so what comes from outside is checked before it is stored."""
    if not isinstance(value, _CONTAINERS):
        return False
    if levels == 0:
        return True
    for child in value.values() if isinstance(value, dict) else value:
        # A call costs several times what this test does, and a body may have very many values.
        if isinstance(child, _CONTAINERS) and (child or levels == 1) and nested_deeper(child, levels - 1):
            return True
    return False


def explain(error: ValidationError) -> str:
    """One line that names each bad field. It never repeats a value, which could be a secret."""
    return "; ".join(
        ": ".join(
            filter(None, [".".join(map(str, found["loc"])), found["msg"].removeprefix("Value error, ")])
        )
        for found in error.errors()[:5]
    )
