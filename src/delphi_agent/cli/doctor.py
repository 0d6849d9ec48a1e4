"""`delphi doctor`."""

import typer

from delphi_agent.cli.serve import Config, DataDir


def doctor(data_dir: DataDir = None, config: Config = None) -> None:
    """Check the set-up, and say how to mend what does not work. Calls no model, and stores nothing."""
    import asyncio

    from delphi_agent.cli.checks import examine
    from delphi_agent.cli.render import plain

    findings = asyncio.run(examine(data_dir, config))
    colours = {"ok": "green", "warn": "yellow", "FAIL": "red"}
    for part, verdict, detail in findings:
        typer.echo(f"{typer.style(verdict.ljust(4), colours[verdict])}  {part:<12} {plain(detail)}")
    if any(verdict == "FAIL" for _, verdict, _ in findings):
        typer.echo("\nThe server cannot start or answer until each FAIL is mended.")
        raise typer.Exit(1)
    typer.echo("\nThe server can start and answer.")
