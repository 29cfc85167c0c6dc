"""What the commands share: reaching the server, and reading JSON."""

import inspect
import os
import signal
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

Url = Annotated[
    str | None, typer.Option(help="The server.  [default: WHYPHI_URL, or http://127.0.0.1:8000]")
]
Key = Annotated[
    str | None, typer.Option(help="An API key.  [default: WHYPHI_KEY, or the local admin key]")
]
KeyDir = Annotated[Path | None, typer.Option(help="Where the local server keeps its admin key.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the server's answer as JSON.")]
Version = Annotated[str, typer.Option(help="A version's number, or an alias.")]


def connected(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command a client as its first argument, and the options that say how to connect."""

    @wraps(command)
    def run(url: Url = None, key: Key = None, data_dir: KeyDir = None, **own: Any) -> None:
        from whyphi.client import Client

        stop_on_signals()
        with Client(url, key, data_dir=data_dir) as client:
            command(client, **own)

    _, *own = inspect.signature(command).parameters.values()
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in (("url", Url), ("key", Key), ("data_dir", KeyDir))
    ]
    run.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (*own, *shared)}
    return run


def stop_on_signals() -> None:
    """Treat SIGTERM and SIGHUP as Ctrl-C, so that drafts are removed and children are stopped."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)


class _ListingGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args or (args[0].startswith("-") and args[0] != "--help"):
            args = ["list", *args]
        return super().parse_args(ctx, args)


def listing_group(parent: typer.Typer, name: str, help: str) -> typer.Typer:
    """A group of commands that, given none, runs its `list`."""
    group = typer.Typer(cls=_ListingGroup, help=help)
    parent.add_typer(group, name=name)
    return group


def is_json(argument: str) -> bool:
    """Whether a command's argument is JSON text rather than a file's name."""
    # Unlike pathlib, this takes a long text for a name that doesn't exist.
    return argument.lstrip().startswith(("{", "[")) and not os.path.exists(argument)  # noqa: PTH110


def read_json(argument: str, field: str) -> Any:
    """Parse an argument that is JSON text, or the name of a file of it."""
    import json

    from whyphi.schemas.errors import invalid_field
    from whyphi.tables.json_files import unique_keys

    content = argument if is_json(argument) else Path(argument).read_bytes()
    try:
        return json.loads(content, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise invalid_field(field, f"This is not valid JSON: {error}.") from None
