"""Refuses the first unknown field of a request's body, and names the field that was probably meant.

Pydantic can refuse unknown fields too, but it builds an error for each one. A large body can hold a million
of them, which would stop the event loop for seconds.
"""

from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import BaseModel

from delphi_agent.errors import BadRequest
from delphi_agent.spelling import LONGEST_NAME, nearest


@dataclass(frozen=True)
class _Field:
    """What the check needs to know about one field of a record."""

    name: str  # as JSON spells it
    shape: Any  # its type, without `| None`
    max_items: int | None


def checked_fields(kind: type[BaseModel], given: Any, place: str = "") -> Any:
    """`given` without its null fields, which count as absent. Raises BadRequest for an unknown field.

    It looks into nested records, but not into free-form values such as a JSON Schema.
    """
    if not isinstance(given, dict):
        return given  # validation reports the wrong type
    fields, checked = _fields(kind), {}
    for name, value in given.items():
        if value is None:
            continue
        if not (field := fields.get(name)):
            raise BadRequest(place + _unknown(kind, name))
        if name != field.name and given.get(field.name) is not None:
            raise BadRequest(f"{place}{name}: repeats {field.name}. Send only one of them.")
        checked[name] = _checked_value(field.shape, value, f"{place}{name}.", field.max_items)
    return checked


def _checked_value(shape: Any, value: Any, place: str, max_items: int | None = None) -> Any:
    if isinstance(shape, type) and issubclass(shape, BaseModel):
        return checked_fields(shape, value, place)
    if get_origin(shape) is not list or not isinstance(value, list):
        return value
    # Validation refuses a list at its first item too many, and reads no further.
    end = len(value) if max_items is None else max_items + 1
    [item_shape] = get_args(shape)
    items = [_checked_value(item_shape, item, f"{place}{n}.") for n, item in enumerate(value[:end])]
    return items + value[end:]


def _unknown(kind: type[BaseModel], name: str) -> str:
    known = dict.fromkeys(field.name for field in _fields(kind).values())
    meant = nearest(name, known)
    advice = f"Did you mean {meant}?" if meant else f"The fields here are {', '.join(known)}."
    shown = name if len(name) <= LONGEST_NAME else f"{name[:LONGEST_NAME]}…"
    return f"{shown}: unknown field. {advice}"


@cache
def _fields(kind: type[BaseModel]) -> dict[str, _Field]:
    """Each field under both of its spellings, camelCase and snake_case."""
    kind.model_rebuild()  # records are built on first use, and have no aliases before that
    fields = {}
    for name, info in kind.model_fields.items():
        max_items = next((rule.max_length for rule in info.metadata if hasattr(rule, "max_length")), None)
        field = _Field(info.alias or name, _without_none(info.annotation), max_items)
        fields[field.name] = fields[name] = field
    return fields


def _without_none(annotation: Any) -> Any:
    if get_origin(annotation) not in (Union, UnionType):
        return annotation
    others = [each for each in get_args(annotation) if each is not type(None)]
    return others[0] if len(others) == 1 else annotation
