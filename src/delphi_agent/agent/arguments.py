"""Checks a call's arguments against its tool's schema, after mending the slips that models often make."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import orjson

from delphi_agent.agent.tools import Arguments, Tool, ToolError
from delphi_agent.data import MAX_DEPTH, nested_deeper, parse_json
from delphi_agent.llm.messages import ToolCall

if TYPE_CHECKING:
    from delphi_agent.agent.schemas import Schema

MAX_SCHEMA_BYTES = 65_536
MAX_SCHEMA_DEPTH = 32

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}

_schemas: "WeakKeyDictionary[Tool[Any], Schema]" = WeakKeyDictionary()


def validate(tool: Tool[Any], call: ToolCall) -> Arguments:
    """The arguments to run the tool with, as a copy. Raises ToolError."""
    from delphi_agent.agent import schemas

    if call.malformed is not None:
        raise ToolError(_explain_malformed(call.malformed))
    arguments = orjson.loads(orjson.dumps(call.arguments))
    if tool.prepare:
        try:
            arguments = tool.prepare(arguments)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ToolError(f"Invalid arguments for {tool.name}: {error}") from error
    try:
        with schemas.guarded():
            if (schema := _schemas.get(tool)) is None:
                schema = _schemas[tool] = schemas.load(orjson.dumps(tool.parameters))
            mended: Arguments = _coerce(schema, schema.root, arguments)
            found = schema.problems(mended)
    except ValueError as error:
        raise ToolError(f"The arguments for {tool.name} could not be checked: {error}.") from error
    if found:
        raise ToolError(f"Invalid arguments for {tool.name}: {found}")
    return mended


def check_schema(schema: Any) -> None:
    """Raises ValueError, naming the fault, unless a schema from an API caller is valid and safe to use."""
    from delphi_agent.agent import schemas

    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    with schemas.guarded():
        if nested_deeper(schema, MAX_SCHEMA_DEPTH):
            raise ValueError(f"the schema is nested more than {MAX_SCHEMA_DEPTH} deep")
        if len(source := orjson.dumps(schema)) > MAX_SCHEMA_BYTES:
            raise ValueError(f"the schema is over {MAX_SCHEMA_BYTES >> 10} KB")
        schemas.check(source)


def problems(schema: dict[str, Any], value: Any) -> str | None:
    """What is wrong with the value as it is, or None if it fits the schema."""
    from delphi_agent.agent import schemas

    try:
        with schemas.guarded():
            return schemas.load(orjson.dumps(schema)).problems(value)
    except ValueError as error:
        return str(error)


def _explain_malformed(raw: str) -> str:
    try:
        cause = (
            f"nested more than {MAX_DEPTH} deep" if isinstance(parse_json(raw), dict) else "not a JSON object"
        )
    except ValueError as error:
        cause = f"not valid JSON ({error})"
    shown = raw if len(raw) <= 1000 else f"{raw[:500]} … {raw[-500:]}"
    return f"The call did not run: its arguments are {cause}. Send it again. Received: {shown}"


def _coerce(schema: "Schema", part: Any, value: Any) -> Any:
    """The value in the types that `part` asks for, where that needs no guess. `value` is not changed."""
    if not isinstance(part, dict):
        return value
    if "$ref" in part:
        value = _coerce(schema, schema.resolve(part["$ref"]), value)
    for branch in part.get("allOf", ()):
        value = _coerce(schema, branch, value)
    if branches := part.get("anyOf") or part.get("oneOf"):
        fitting = next(([branch] for branch in branches if schema.accepts(branch, value)), branches)
        tries = (_coerce(schema, branch, value) for branch in fitting)
        value = next((tried for tried in tries if schema.accepts(part, tried)), value)
    if types := part.get("type"):
        value = _convert(value, [types] if isinstance(types, str) else types)
    if isinstance(value, list) and "items" in part and "prefixItems" not in part:
        return [_coerce(schema, part["items"], item) for item in value]
    if isinstance(value, dict):
        named, required = part.get("properties", {}), part.get("required", ())
        other = None if "patternProperties" in part else part.get("additionalProperties")
        return {
            name: _coerce(schema, named.get(name, other), item)
            for name, item in value.items()
            if item is not None or name in required or name not in named or schema.accepts(named[name], None)
        }
    return value


def _convert(value: Any, types: list[str]) -> Any:
    if value is None or _fits(value, types):
        return value
    if isinstance(value, str):
        with suppress(ValueError):
            parsed = _whole(parse_json(value.lower() if value in ("True", "False") else value))
            if _fits(parsed, types) and not nested_deeper(parsed, MAX_DEPTH // 2):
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
