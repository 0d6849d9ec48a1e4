"""The `delphi` command. Each command imports what it needs when it runs, so that the others start quickly."""

import sys

import typer

from delphi_agent.cli import keys, serve
from delphi_agent.errors import ConfigError, DelphiError

app = typer.Typer(
    help="A multi-tenant server for LLM agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.add_typer(keys.app, name="keys")


def main() -> None:
    try:
        app()
    except (ConfigError, DelphiError) as error:
        sys.exit(f"delphi: {error}")
