"""What a schema from an API caller or a skill must keep to, beyond being valid."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from delphi_agent.schemas.schema import Schema

MAX_DEPTH = 32
MAX_PARTS = 500


def check_depth(root: Any) -> None:
    if depth(root) > MAX_DEPTH:
        raise ValueError(f"the schema is nested more than {MAX_DEPTH} deep")


def check_parts(schema: "Schema") -> None:
    """Raises ValueError, which names the fault."""
    parts = schema.parts.values()
    if len(parts) > MAX_PARTS:
        raise ValueError(f"it has more than {MAX_PARTS} parts")
    for pattern in schema.unusable_patterns:
        raise ValueError(
            f"the pattern {pattern[:200]!r} is invalid or too large, or looks around or refers back"
        )
    for part in parts:
        if found := part.keys() & {"$dynamicRef", "$recursiveRef"}:
            raise ValueError(f"{found.pop()} is not supported; use $ref")
        if part is not schema.root and not str(part.get("$id", "#")).startswith("#"):
            raise ValueError("only the root may have an $id")
    known = {id(part) for part in parts}
    for reference in schema.references:
        if not reference.startswith("#"):
            raise ValueError(f"the $ref {reference!r} must point inside the schema, starting with #")
        if not isinstance(target := schema.resolve(reference), bool) and id(target) not in known:
            raise ValueError(f"the $ref {reference!r} points to no schema; put its target under $defs")
    cleared: set[int] = set()
    for part in parts:
        _check_ends(schema, part, set(), cleared)


def depth(value: Any) -> int:
    """The levels of arrays and objects in a JSON value."""
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


def _check_ends(schema: "Schema", part: Any, above: set[int], cleared: set[int]) -> None:
    """Follows the keywords that apply to the same value. A circle of those would never end."""
    if not isinstance(part, dict) or id(part) in cleared:
        return
    if id(part) in above:
        raise ValueError("a $ref leads back to itself without end")
    children = [part.get(key) for key in ("not", "if", "then", "else")]
    children += [child for key in ("allOf", "anyOf", "oneOf") for child in part.get(key, ())]
    children += [
        child for key in ("dependentSchemas", "dependencies") for child in part.get(key, {}).values()
    ]
    if "$ref" in part:
        children.append(schema.resolve(part["$ref"]))
    for child in children:
        _check_ends(schema, child, above | {id(part)}, cleared)
    cleared.add(id(part))
