"""The options that `run` and `chat` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

Model = Annotated[str | None, Option(help="A model's id.")]
Agent = Annotated[str | None, Option(help="A named agent.")]
SessionId = Annotated[str | None, Option("--session", help="Keep the conversation and files under this id.")]
Files = Annotated[
    list[Path] | None,
    Option("--file", "-f", exists=True, dir_okay=False, help="Copy a file into the workspace. Repeatable."),
]
Folder = Annotated[
    Path | None,
    Option("--dir", exists=True, file_okay=False, help="Replace the workspace with a copy of this folder."),
]
Out = Annotated[Path | None, Option(file_okay=False, help="Copy the workspace's files here at the end.")]
_SERVER = "With a server"
Url = Annotated[str | None, Option(help="Use this server.", rich_help_panel=_SERVER)]
ApiKey = Annotated[str | None, Option(envvar="DELPHI_API_KEY", help="A key or JWT.", rich_help_panel=_SERVER)]
Tenant = Annotated[str | None, Option(help="By default the key's, or `default`.", rich_help_panel=_SERVER)]
User = Annotated[str | None, Option(help="By default the key's, or `default`.", rich_help_panel=_SERVER)]


@dataclass(frozen=True)
class Options:
    demo: bool
    model: str | None
    agent: str | None
    session: str | None
    files: list[Path] | None
    folder: Path | None
    out: Path | None
    data_dir: Path | None
    config: Path | None
    url: str | None
    api_key: str | None
    tenant: str | None
    user: str | None
