"""Skills: folders with a SKILL.md."""

from pathlib import Path
from typing import Any

from pydantic import Field

from delphi_agent.data import Record


class Skill(Record):
    name: str
    description: str
    content: str = ""
    entrypoint: str | None = None
    args_schema: dict[str, Any] | None = None
    timeout_ms: int = 30_000
    folder: Path = Field(exclude=True)
