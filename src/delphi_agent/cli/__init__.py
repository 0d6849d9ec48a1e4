"""The `delphi` command. Each command imports what it needs when it runs, so that the others start quickly."""

import gc
import sys
from typing import Annotated

import typer

from delphi_agent.cli import chat, doctor, keys, run, serve
from delphi_agent.cli.render import plain
from delphi_agent.errors import ConfigError, DelphiError

app = typer.Typer(
    help="A multi-tenant server for LLM agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.command()(run.run)
app.command()(chat.chat)
app.command()(doctor.doctor)
app.add_typer(keys.app, name="keys")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"delphi {version('delphi-agent')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(20_000)  # imports make many objects, and little garbage
    try:
        app()
    except (ConfigError, DelphiError) as error:
        sys.exit(f"delphi: {plain(str(error))}")
    finally:
        gc.freeze()  # spares the exit a search through all of them
