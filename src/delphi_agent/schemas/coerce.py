"""Mends the slips that models often make in a tool's arguments, such as a number in quotes."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import orjson

from delphi_agent.schemas.rules import depth

if TYPE_CHECKING:
    from delphi_agent.schemas.schema import Schema

# In encoded JSON, a number such as 3.0. It is all that a valid value can need mended.
WHOLE_FLOAT = re.compile(rb"(\.0|e\+?\d\d)[,\]}\n]")
# Limits on JSON that came as a string.
MAX_PARSED_DEPTH = 32
MAX_PARSED_VALUES = 100_000

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def coerce(schema: "Schema", part: Any, value: Any) -> Any:
    """The value in the types that `part` asks for, where that needs no guess. `value` is not changed."""
    if not isinstance(part, dict):
        return value
    if "$ref" in part:
        value = coerce(schema, schema.resolve(part["$ref"]), value)
    for branch in part.get("allOf", ()):
        value = coerce(schema, branch, value)
    if branches := part.get("anyOf") or part.get("oneOf"):
        fitting = next(([branch] for branch in branches if schema.accepts(branch, value)), branches)
        tries = (coerce(schema, branch, value) for branch in fitting)
        value = next((tried for tried in tries if schema.accepts(part, tried)), value)
    if types := part.get("type"):
        value = _convert(value, [types] if isinstance(types, str) else types)
    if isinstance(value, list) and "items" in part and "prefixItems" not in part:
        return [coerce(schema, part["items"], item) for item in value]
    if isinstance(value, dict):
        named, required = part.get("properties", {}), part.get("required", ())
        other = None if "patternProperties" in part else part.get("additionalProperties")
        return {
            name: coerce(schema, named.get(name, other), item)
            for name, item in value.items()
            if item is not None or name in required or name not in named or schema.accepts(named[name], None)
        }
    return value


def _convert(value: Any, types: list[str]) -> Any:
    if value is None or _fits(value, types):
        return value
    if isinstance(value, str) and sum(map(value.count, ",[{")) <= MAX_PARSED_VALUES:
        with suppress(ValueError):
            parsed = _whole(orjson.loads(value.lower() if value in ("True", "False") else value))
            if _fits(parsed, types) and depth(parsed) <= MAX_PARSED_DEPTH:
                return parsed
    if _fits(_whole(value), types):
        return _whole(value)
    if "string" in types and isinstance(value, int | float):
        return orjson.dumps(value).decode()
    return [value] if "array" in types else value


def _fits(value: Any, types: list[str]) -> bool:
    name = _TYPE_NAMES.get(type(value))
    return name in types or (name == "integer" and "number" in types)


def _whole(value: Any) -> Any:
    """3.0 passes for an integer in JSON Schema, but not in the Python that uses it."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value
