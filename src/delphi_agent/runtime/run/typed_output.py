"""Structured output. It is asked for in words and checked here, so it works with tools on every provider."""

import re
from typing import Any

import orjson

from delphi_agent.agent.arguments import problems
from delphi_agent.data import nested_deeper, parse_json

MOST_CORRECTIONS = 2


def instruction(schema: dict[str, Any]) -> str:
    return (
        "When the work is done, your final reply must be one JSON value and nothing else. "
        f"It must match this JSON Schema:\n{orjson.dumps(schema).decode()}"
    )


def correction(problem: str) -> str:
    return f"That reply cannot be used: {problem}\nReply with only the JSON value that the schema describes."


def parse(schema: dict[str, Any], text: str) -> Any:
    """Raises ValueError. Models like to put a code fence around JSON, so the last fenced block will do."""
    parts = re.split(r"^```\w*\s*$", text, flags=re.MULTILINE)
    try:
        value = parse_json(parts[-2] if len(parts) > 2 else text)
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if problem := ("it is nested too deeply" if nested_deeper(value) else problems(schema, value)):
        raise ValueError(problem)
    return value
