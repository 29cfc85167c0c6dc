"""Commands that run where the store is."""

from pathlib import Path
from typing import Any

import typer

commands = typer.Typer()


@commands.command()
def serve(host: str | None = None, port: int | None = None, data_dir: Path | None = None) -> None:
    """Run the service."""
    from whyphi.api.server import serve
    from whyphi.service.settings import Settings

    given: dict[str, Any] = {"host": host, "port": port, "data_dir": data_dir}
    serve(Settings(**{name: value for name, value in given.items() if value is not None}))
