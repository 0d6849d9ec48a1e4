"""Parses JSON that a model wrote, within limits.

Each value becomes an object that is copied, stored and sent on the event loop. So their number is limited,
far above what fits into a real model's longest reply.
"""

from typing import Any

from delphi_agent.data import MAX_DEPTH, nested_deeper, parse_json

MAX_VALUES = 100_000
TOO_MANY_VALUES = f"over the limit of {MAX_VALUES:,} JSON values in one reply"


class PastLimit(ValueError):
    """The message continues "it is ..."."""


def parse_model_json(text: str, most_values: int = MAX_VALUES) -> Any:
    """Raises PastLimit, or another ValueError if the text is not JSON."""
    if len(text) > most_values and count_values(text) > most_values:
        raise PastLimit(TOO_MANY_VALUES)
    value = parse_json(text)
    if nested_deeper(value):
        raise PastLimit(f"nested more than {MAX_DEPTH} deep")
    return value


def count_values(text: str) -> int:
    """Roughly, and without parsing. It stops counting soon after MAX_VALUES."""
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    if (strings := unescaped.count('"') // 2) > 2 * MAX_VALUES:  # each value may have a name
        return strings
    outside = "".join(unescaped.split('"')[::2])
    return outside.count(",") + outside.count("[") + outside.count("{")
