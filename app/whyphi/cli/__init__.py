"""The `whyphi` command. Each command imports what it needs when it runs, so `--help` is quick."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

from whyphi import __version__
from whyphi.cli import audit, cohorts, demo, explain, jobs, keys, models, operations, recourse
from whyphi.cli.failures import report

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for module in (demo, models, explain, recourse, cohorts, jobs, keys, audit, operations):
    app.add_typer(module.commands)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the release.")] = False,
) -> None:
    """Say why a model made one prediction."""
    if version or context.invoked_subcommand is None:
        typer.echo(f"whyphi {__version__}" if version else context.get_help())
        raise typer.Exit


def main() -> None:
    # Or Python would search all that was imported for garbage, several times, as it exits.
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(prog_name="whyphi", standalone_mode=False)
    except Exception as error:
        status = report(error)
    sys.exit(status)
