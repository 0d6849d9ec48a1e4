"""Checks schemas, and values against them. Only a small value under a simple schema is checked in place."""

import hashlib
import re
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import orjson

from delphi_agent.capacity.threads import Threads
from delphi_agent.schemas import workers
from delphi_agent.schemas.coerce import WHOLE_FLOAT

if TYPE_CHECKING:
    from delphi_agent.schemas.schema import Schema

MAX_SCHEMA_BYTES = 64 << 10

# Without these keywords, each part of a schema meets each part of a value at most once, and briefly.
# So the product of their sizes bounds the time, and the limits below keep it to a few milliseconds.
_COSTLY_KEYWORD = re.compile(
    rb'"(\$ref|\$dynamicRef|\$recursiveRef|pattern)":"'
    rb'|"(patternProperties|unevaluatedProperties|unevaluatedItems|uniqueItems|multipleOf)":'
)
SIMPLE_SCHEMA_BYTES = 4 << 10
SIMPLE_VALUE_BYTES = 64 << 10
SIMPLE_PRODUCT = 8 << 20

REMEMBERED_ANSWERS = 2048
REMEMBERED_BYTES = 1024  # of one answer

# A thread only waits for its worker. With one for each tenant, a costly check holds up only its own tenant.
_threads = Threads("schema", workers.MOST_WORKERS, most_each=1)
# By the hash of the request. Callers send the same schemas every time, and models repeat their calls.
_answers: dict[bytes, bytes] = {}


class Checker:
    """Checks values against one schema."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._source = source = _encode(schema)
        simple = len(source) <= SIMPLE_SCHEMA_BYTES and not _COSTLY_KEYWORD.search(source)
        self._simple = _compile(source) if simple else None
        self._small_bytes = min(SIMPLE_VALUE_BYTES, SIMPLE_PRODUCT // len(source))

    async def check(self, value: Any, mend: bool = False) -> tuple[Any, str | None]:
        """The value, mended if that is asked for, and what is wrong with it or None.

        Raises ValueError if the schema is broken or the check costs too much.
        """
        encoded = _encode(value)
        cheap = len(encoded) <= self._small_bytes and not (mend and WHOLE_FLOAT.search(encoded))
        if cheap and self._simple and self._simple.is_valid(value):
            return value, None
        answer = await _ask(_request("mend" if mend else "check", self._source, encoded))
        return answer.get("mended", value), answer.get("problems")


async def admit(schema: Any) -> None:
    """Raises ValueError, naming the fault, unless a caller's schema is valid and within the limits."""
    await _ask(_admission(schema))


def admit_blocking(schema: Any) -> None:
    """`admit`, for a thread."""
    _parse(workers.ask(_admission(schema)))


def compile_blocking(schema: dict[str, Any]) -> None:
    """Raises ValueError unless the schema is valid. It sets none of a caller's limits."""
    _parse(workers.ask(_request("compile", _encode(schema))))


def _admission(schema: Any) -> bytes:
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    if len(source := _encode(schema)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema is over {MAX_SCHEMA_BYTES >> 10} KB")
    return _request("admit", source)


def _request(job: str, source: bytes, encoded: bytes = b"") -> bytes:
    return b"%s\n%s\n%s\n" % (job.encode(), source, encoded)


async def _ask(request: bytes) -> dict[str, Any]:
    key = hashlib.sha256(request).digest()
    if (answer := _answers.get(key)) is None:
        answer = await _threads.run(workers.ask, request)
        if len(_answers) >= REMEMBERED_ANSWERS:
            _answers.clear()
        if len(answer) <= REMEMBERED_BYTES:
            _answers[key] = answer
    return _parse(answer)


def _parse(answer: bytes) -> dict[str, Any]:
    parsed: dict[str, Any] = orjson.loads(answer)
    if "fault" in parsed:
        raise ValueError(parsed["fault"])
    return parsed


def _encode(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError as error:
        raise ValueError(f"it is nested too deeply, or is not JSON ({error})") from None


@lru_cache(maxsize=256)
def _compile(source: bytes) -> "Schema":
    from delphi_agent.schemas.schema import Schema  # 10 MB, which a server that calls no tool is spared

    return Schema(source)
