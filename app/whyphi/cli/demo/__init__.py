"""`whyphi demo`."""

from pathlib import Path
from typing import Annotated

import typer

from whyphi.cli.common import stop_on_signals
from whyphi.cli.terminal import say

commands = typer.Typer()


@commands.command()
def demo(
    port: Annotated[
        int, typer.Option(envvar="WHYPHI_PORT", min=0, max=65535, help="0 takes any free port.")
    ] = 8000,
    data_dir: Annotated[
        Path | None, typer.Option(help="[default: WHYPHI_DATA_DIR, or whyphi-data]")
    ] = None,
) -> None:
    """Start a server with example models, and show what it does."""
    stop_on_signals()
    try:
        from whyphi.cli.demo.tour import run

        run(port, data_dir)
    except KeyboardInterrupt:
        say()
        say("Stopped.")
