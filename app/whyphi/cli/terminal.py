"""All output goes through here, so that users' text is never read as markup or as escapes."""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

_WIDTH_OF_A_PIPE = 10_000


def printable(value: object) -> str:
    """The value as text, with control characters, and those that reorder text, spelt out."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(line: object = "") -> None:
    print(printable(line), flush=True)


def warn(line: object) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def say_json(content: object) -> None:
    """Print JSON in ASCII, which leaves no character that a terminal acts on."""
    from pydantic_core import to_jsonable_python

    print(json.dumps(to_jsonable_python(content), indent=2), flush=True)


def moment(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def console() -> "Console":
    from rich.console import Console

    width = None if sys.stdout.isatty() else _WIDTH_OF_A_PIPE
    return Console(markup=False, emoji=False, highlight=False, width=width)


def say_table(
    header: Sequence[str], rows: Iterable[Sequence["object | Text"]], *, whole: Sequence[str] = ()
) -> None:
    """The columns named in `whole` are never folded. One named phi is aligned on the right."""
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(
            printable(name),
            justify="right" if name == "phi" else "left",
            overflow="fold",
            no_wrap=name in whole,
        )
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else printable(cell) for cell in row))
    console().print(table)
