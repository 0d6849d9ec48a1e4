"""`delphi serve`."""

from pathlib import Path
from typing import Annotated

from typer import Option

Config = Annotated[Path | None, Option(help="The settings file.", show_default="delphi.yaml")]
DataDir = Annotated[Path | None, Option(help="Where data is kept.", show_default=".delphi")]
Demo = Annotated[bool, Option("--demo", help="Answer with a scripted model, which needs no API key.")]


def serve(
    host: Annotated[str | None, Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, Option(help="The port to listen on.", show_default="8080")] = None,
    data_dir: DataDir = None,
    config: Config = None,
    workers: Annotated[int, Option(min=1, help="Processes on this host. More than one needs Redis.")] = 1,
    demo: Demo = False,
    worker: Annotated[int | None, Option(hidden=True)] = None,
) -> None:
    """Start the server."""
    from delphi_agent.settings.load import check_exposure, load_settings

    settings = load_settings(host=host, port=port, data_dir=data_dir, config=config)
    check_exposure(settings)
    if workers > 1 and worker is None:
        from delphi_agent.cli.workers import supervise

        return supervise(settings, workers)
    from delphi_agent.cli.process import run_server

    run_server(settings, demo, worker, workers)
