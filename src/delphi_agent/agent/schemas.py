"""JSON Schema validation that is safe on the event loop, whoever wrote the schema.

No reference is ever fetched, patterns run on an engine that takes linear time, and a check that
uses too much CPU is stopped. jsonschema is slow to import, so this module is imported on first use.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from itertools import islice
from typing import Any

import orjson
from jsonschema import Draft3Validator, Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from pydantic_core import SchemaError as PatternError
from pydantic_core import SchemaValidator, core_schema
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

Json = dict[str, Any]
Errors = Iterator[ValidationError]

MAX_CPU_SECONDS = 0.3
MAX_SUBSCHEMAS = 500

_deadline: ContextVar[float] = ContextVar("deadline")


class Schema:
    """Its methods are for use inside `guarded()`."""

    def __init__(self, source: bytes) -> None:
        self.root = orjson.loads(source)
        draft = _draft(self.root)
        self._specification = specification_with(draft.META_SCHEMA["$schema"])
        self._parts = list(self._walk(self.root))
        self._resolver = Registry[Any]().resolver_with_root(self._specification.create_resource(self.root))
        self._validator = _safe_class(draft)(self.root, registry=Registry())

    def resolve(self, reference: str) -> Any:
        tick()
        return self._resolver.lookup(reference).contents

    def accepts(self, part: Any, value: Any) -> bool:
        return bool(self._validator.evolve(schema=part).is_valid(value))

    def problems(self, value: Any) -> str | None:
        return "; ".join(_describe(error) for error in islice(self._validator.iter_errors(value), 5)) or None

    def check(self) -> None:
        if len(self._parts) > MAX_SUBSCHEMAS:
            raise ValueError(f"it has more than {MAX_SUBSCHEMAS} parts")
        keywords = {keyword for part in self._parts for keyword in part}
        if found := keywords & {"$dynamicRef", "$recursiveRef"}:
            raise ValueError(f"{found.pop()} is not supported; use $ref")
        if keywords >= {"patternProperties", "unevaluatedProperties"}:
            raise ValueError("patternProperties cannot be used together with unevaluatedProperties")
        known = {id(part) for part in self._parts}
        for part in self._parts:
            if part is not self.root and self._specification.id_of(part):
                raise ValueError("only the root may have an $id")
            if (reference := part.get("$ref")) is not None:
                if not reference.startswith("#"):
                    raise ValueError(f"the $ref {reference!r} must point inside the schema, starting with #")
                if not isinstance(target := self.resolve(reference), bool) and id(target) not in known:
                    raise ValueError(
                        f"the $ref {reference!r} points to no schema; put its target under $defs"
                    )
            for pattern in filter(None, [part.get("pattern"), *part.get("patternProperties", ())]):
                tick()
                if not _compile(pattern):
                    raise ValueError(
                        f"the pattern {pattern!r} is invalid or too large, or looks around or refers back"
                    )
        cleared: set[int] = set()
        for part in self._parts:
            self._check_ends(part, set(), cleared)

    def _walk(self, part: Any) -> Iterator[Json]:
        if isinstance(part, dict):
            yield part
            # `definitions` and `$defs` are both in common use, whatever the draft.
            children = [*self._specification.subresources_of(part)]
            children += [child for key in ("$defs", "definitions") for child in part.get(key, {}).values()]
            children += part.get("dependencies", {}).values()
            for child in {id(child): child for child in children}.values():
                yield from self._walk(child)

    def _check_ends(self, part: Any, above: set[int], cleared: set[int]) -> None:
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
            children.append(self.resolve(part["$ref"]))
        for child in children:
            self._check_ends(child, above | {id(part)}, cleared)
        cleared.add(id(part))


load = lru_cache(maxsize=256)(Schema)


@lru_cache(maxsize=256)
def check(source: bytes) -> None:
    """Callers send the same schemas with every request, so a pass is remembered."""
    root = orjson.loads(source)
    draft = _draft(root)
    if error := next(_safe_class(draft)(draft.META_SCHEMA).iter_errors(root), None):
        raise ValueError(_describe(error))
    load(source).check()


@contextmanager
def guarded() -> Iterator[None]:
    """Starts the CPU allowance, and turns whatever a faulty schema causes into a ValueError."""
    _deadline.set(time.thread_time() + MAX_CPU_SECONDS)
    try:
        yield
    except Unresolvable as error:
        raise ValueError(f"the $ref {error.ref!r} points to nothing inside the schema") from None
    except RecursionError:
        raise ValueError("the schema refers to itself without end, or is nested too deeply") from None
    except ValueError:
        raise
    except Exception as error:
        raise ValueError(f"a keyword of the schema has a value of the wrong kind ({error})") from error


def tick() -> None:
    if time.thread_time() > _deadline.get():
        raise ValueError("checking takes too long: the schema is too complex or the value too large")


def _describe(error: ValidationError) -> str:
    cause = best_match([error])
    message = cause.message if len(cause.message) <= 300 else f"{cause.message[:100]}…{cause.message[-200:]}"
    path = cause.json_path.removeprefix("$").removeprefix(".")[:200]
    return f"{path}: {message}" if path else message


def _draft(root: Json) -> Any:
    named = isinstance(root.get("$schema"), str)
    draft: Any = validators.validator_for(root if named else {}, default=Draft202012Validator)
    return Draft202012Validator if draft is Draft3Validator else draft


@cache
def _safe_class(draft: Any) -> Any:
    def timed(keyword: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            tick()
            return keyword(*arguments)

        return run

    keywords = draft.VALIDATORS | {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "uniqueItems": _unique_items,
    }
    extend: Any = validators.extend
    safe = extend(draft, {name: timed(keyword) for name, keyword in keywords.items()})
    evolve = safe.evolve

    def stay_safe(validator: Any, *, schema: Any, **changes: Any) -> Any:
        """A `$schema` on the way would switch jsonschema back to its own keywords."""
        if isinstance(schema, dict) and "$schema" in schema:
            schema = {name: value for name, value in schema.items() if name != "$schema"}
        return evolve(validator, schema=schema, **changes)

    safe.evolve = stay_safe
    return safe


@lru_cache(maxsize=128)
def _compile(pattern: str) -> SchemaValidator | None:
    """pydantic's engine never backtracks, unlike `re`."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except PatternError:
        return None


def _matches(pattern: str, text: str) -> bool:
    """A pattern that the engine cannot run, as an MCP server may send, is left for the tool to enforce."""
    tick()
    compiled = _compile(pattern)
    return compiled is None or compiled.isinstance_python(text)


def _pattern(validator: Any, pattern: str, value: Any, schema: Json) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Json, value: Any, schema: Json) -> Errors:
    for name in value if isinstance(value, dict) else ():
        for pattern, part in patterns.items():
            if _compile(pattern) and _matches(pattern, name):
                yield from validator.descend(value[name], part, path=name)


def _additional_properties(validator: Any, part: Any, value: Any, schema: Json) -> Errors:
    named, patterns = schema.get("properties", {}), schema.get("patternProperties", ())
    for name in value if isinstance(value, dict) else ():
        if name in named or any(_matches(pattern, name) for pattern in patterns):
            continue
        if part is False:
            yield ValidationError(f"{name!r} is not allowed (known properties: {', '.join(named) or 'none'})")
        else:
            yield from validator.descend(value[name], part, path=name)


def _unique_items(validator: Any, unique: bool, value: Any, schema: Json) -> Errors:
    """jsonschema's own compares every pair of objects."""
    if unique and isinstance(value, list):
        numbers = (int(item) if isinstance(item, float) and item.is_integer() else item for item in value)
        keys = {
            item if type(item) is int else orjson.dumps(item, option=orjson.OPT_SORT_KEYS) for item in numbers
        }
        if len(keys) < len(value):
            yield ValidationError("the items must differ from each other")
