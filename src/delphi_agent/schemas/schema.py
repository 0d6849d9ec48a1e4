"""A schema compiled by jsonschema-rs. No reference is ever fetched, from the network or from a file."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any
from urllib.parse import quote, unquote

import jsonschema_rs as rs
import orjson

Json = dict[str, Any]

MOST_PROBLEMS = 5
MOST_OPTIONS_SHOWN = 30

_DRAFTS: dict[str, tuple[int, Any]] = {
    "http://json-schema.org/draft-04/schema": (rs.Draft4, rs.Draft4Validator),
    "http://json-schema.org/draft-06/schema": (rs.Draft6, rs.Draft6Validator),
    "http://json-schema.org/draft-07/schema": (rs.Draft7, rs.Draft7Validator),
    "https://json-schema.org/draft/2019-09/schema": (rs.Draft201909, rs.Draft201909Validator),
}
_NEWEST_DRAFT = rs.Draft202012, rs.Draft202012Validator
_OPTIONS: Json = {
    "offline": True,
    "validate_formats": False,
    "pattern_options": rs.RegexOptions(syntax="engine"),  # the engine that never backtracks
}
# The keywords whose value is a schema or a list of them, and those whose value maps names to schemas.
_HOLDING = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
_NAMING = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_ROOT_URI = "urn:delphi:schema"


class Schema:
    """Raises ValueError if the schema is not valid."""

    def __init__(self, source: bytes) -> None:
        self.root: Json = orjson.loads(source)
        self._draft, validator = _DRAFTS.get(str(self.root.get("$schema")).rstrip("#"), _NEWEST_DRAFT)
        self.unusable_patterns: list[str] = []
        self.parts: dict[str, Json] = dict(self._walk(self.root, ""))  # by JSON pointer
        self._part_validators: dict[int, Any] = {}
        if all(reference.startswith("#") for reference in self.references):
            self.root.pop("$id", None)  # nothing needs it, and it is often no valid URI
        try:
            self._validator: rs.Validator = validator(self.root, **_OPTIONS)
        except rs.ValidationError as error:
            if error.kind.name == "$ref":
                raise ValueError(
                    f"a $ref points to nothing inside the schema ({_clip(error.message)})"
                ) from None
            raise ValueError(self._describe(error, of_value=False)) from None

    @property
    def references(self) -> list[str]:
        return [part["$ref"] for part in self.parts.values() if isinstance(part.get("$ref"), str)]

    def is_valid(self, value: Any) -> bool:
        return self._validator.is_valid(value)

    def accepts(self, part: Any, value: Any) -> bool:
        """Whether the value fits one part of the schema."""
        if id(part) not in self._pointers:
            return part is not False
        if id(part) not in self._part_validators:
            self._part_validators[id(part)] = rs.validator_at(
                _ROOT_URI, self._pointers[id(part)], registry=self._registry, **_OPTIONS
            )
        return bool(self._part_validators[id(part)].is_valid(value))

    def problems(self, value: Any, only_first: bool) -> str | None:
        """The library builds all errors before it gives one, so ask only for the first of a large value."""
        if self.is_valid(value):
            return None
        try:
            if only_first:
                self._validator.validate(value)
        except rs.ValidationError as error:
            return self._describe(error)
        return "; ".join(map(self._describe, islice(self._validator.iter_errors(value), MOST_PROBLEMS)))

    def resolve(self, reference: str) -> Any:
        """What a `$ref` that starts with # points to, or None."""
        if not reference.startswith("#"):
            return None
        target: Any = self.root
        anchor, *steps = unquote(reference[1:]).split("/")
        if anchor:
            names = (("$anchor", anchor), ("$id", reference), ("id", reference))
            return next((p for p in self.parts.values() if any(p.get(k) == v for k, v in names)), None)
        try:
            for step in steps:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
        except (LookupError, TypeError, ValueError):
            return None
        return target

    @cached_property
    def _pointers(self) -> dict[int, str]:
        return {id(part): pointer for pointer, part in self.parts.items()}

    @cached_property
    def _registry(self) -> rs.Registry:
        return rs.Registry([(_ROOT_URI, self.root)], draft=self._draft, retriever=_refuse)

    def _walk(self, part: Any, pointer: str) -> Iterator[tuple[str, Json]]:
        if not isinstance(part, dict):
            return
        self._adapt(part)
        yield pointer, part
        for keyword, held in part.items():
            if keyword in _NAMING and isinstance(held, dict):
                for name, child in held.items():
                    step = name.replace("~", "~0").replace("/", "~1")
                    yield from self._walk(child, f"{pointer}/{keyword}/{step}")
            elif keyword in _HOLDING and isinstance(held, list):
                for index, child in enumerate(held):
                    yield from self._walk(child, f"{pointer}/{keyword}/{index}")
            elif keyword in _HOLDING:
                yield from self._walk(held, f"{pointer}/{keyword}")

    def _adapt(self, part: Json) -> None:
        """Changes what real schemas hold, but the library would refuse or enforce too strictly."""
        for keyword in ("$schema", "contentEncoding", "contentMediaType"):
            if isinstance(part.get(keyword), str):
                del part[keyword]
        if isinstance(part.get("$ref"), str):  # generators write names such as Page[User] as they are
            address, mark, fragment = part["$ref"].partition("#")
            part["$ref"] = address + mark + quote(unquote(fragment), "/$")
        # A pattern that the engine cannot run, as an MCP server may send, is left for the tool to enforce.
        if isinstance(part.get("pattern"), str) and not _compiles(part["pattern"]):
            self.unusable_patterns.append(part.pop("pattern"))
        if isinstance(patterns := part.get("patternProperties"), dict):
            for pattern in [pattern for pattern in patterns if not _compiles(pattern)]:
                self.unusable_patterns.append(pattern)
                del patterns[pattern]
                patterns.setdefault("", True)  # any name might have matched it

    def _describe(self, error: rs.ValidationError, of_value: bool = True) -> str:
        error = _cause(error)
        message, details = error.message, error.kind.as_dict()
        if error.kind.name == "enum" and len(details["options"]) <= MOST_OPTIONS_SHOWN:
            shown, options = orjson.dumps(error.instance).decode(), orjson.dumps(details["options"]).decode()
            message = f"{shown} is not one of {options}"
        elif error.kind.name == "additionalProperties" and of_value:
            steps = (str(step).replace("~", "~0").replace("/", "~1") for step in error.schema_path[:-1])
            if part := self.parts.get("".join(f"/{step}" for step in steps)):
                known = ", ".join(part.get("properties", ())) or "none"
                message = f"{details['unexpected'][0]!r} is not allowed (known properties: {known})"
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.instance_path)
        return f"{path.removeprefix('.')[:200]}: {_clip(message)}" if path else _clip(message)


def _cause(error: rs.ValidationError) -> rs.ValidationError:
    """Of the errors in the branches of an anyOf or oneOf, the one that got furthest, if one stands out."""

    def progress(found: rs.ValidationError) -> tuple[int, bool]:
        return len(found.instance_path), found.kind.name != "type"

    while error.kind.name in ("anyOf", "oneOf"):
        firsts = [branch[0] for branch in error.kind.as_dict().get("context", ()) if branch]
        best = sorted(firsts, key=progress, reverse=True)[:2]
        if not best or (len(best) == 2 and progress(best[0]) == progress(best[1])):
            break
        error = best[0]
    return error


def _clip(message: str) -> str:
    return message if len(message) <= 300 else f"{message[:100]}…{message[-200:]}"


def _refuse(uri: str) -> Any:
    raise ValueError(f"{uri} is outside the schema")


@lru_cache(maxsize=128)
def _compiles(pattern: str) -> bool:
    try:
        rs.Draft202012Validator({"pattern": pattern}, **_OPTIONS)
    except rs.ValidationError:
        return False
    return True
