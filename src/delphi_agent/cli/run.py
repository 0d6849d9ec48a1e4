"""`delphi run`."""

import signal
import sys
from typing import Annotated

import typer

from delphi_agent.cli import options
from delphi_agent.cli.render import Renderer, plain
from delphi_agent.cli.serve import Config, DataDir, Demo

INTERRUPTED = 130


def run(
    prompt: Annotated[
        str, typer.Argument(help="What to do. Without it, or as -, it is read from stdin.")
    ] = "-",
    demo: Demo = False,
    model: options.Model = None,
    agent: options.Agent = None,
    session: options.SessionId = None,
    files: options.Files = None,
    folder: options.Folder = None,
    out: options.Out = None,
    data_dir: DataDir = None,
    config: Config = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    tenant: options.Tenant = None,
    user: options.User = None,
) -> None:
    """Do one job, with no server. The answer goes to stdout and the progress to stderr."""
    if prompt == "-":
        prompt = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    if not prompt.strip():
        raise typer.BadParameter("Give a prompt, or pipe one in.", param_hint="PROMPT")
    from delphi_agent.cli.terminal import open_terminal
    from delphi_agent.sdk.results import RunAborted

    chosen = options.Options(
        demo, model, agent, session, files, folder, out, data_dir, config, url, api_key, tenant, user
    )
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    live = sys.stdout.isatty()
    with open_terminal(chosen) as terminal:
        try:
            result = terminal.turn(prompt, Renderer(live))
        except RunAborted:
            typer.echo("Stopped.", err=True)
            raise typer.Exit(INTERRUPTED) from None
        if not live:
            print(plain(result.text))
