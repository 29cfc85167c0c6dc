"""The `whyphi` command."""

import typer

from whyphi.cli import operations

app = typer.Typer(no_args_is_help=True, add_completion=False)
app.add_typer(operations.commands)


@app.callback()
def _root() -> None:
    """Say why a model made one prediction."""


def main() -> None:
    app()
