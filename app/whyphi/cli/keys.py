"""`whyphi keys`."""

from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from whyphi.cli.common import AsJson, connected, listing_group
from whyphi.cli.terminal import moment, say, say_json, say_table, warn

if TYPE_CHECKING:
    from whyphi.client import Client

commands = typer.Typer()
keys = listing_group(commands, "keys", "Create, list and revoke API keys.")


@keys.command()
@connected
def create(
    client: "Client",
    name: Annotated[str, typer.Argument(help="Who holds it. Records name their caller by it.")],
    role: Annotated[str, typer.Option(help="explainer, investigator, auditor or admin.")],
    model: Annotated[
        list[str] | None, typer.Option(help="Limit it to this model. May be repeated.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a key, and print it. It is never shown again."""
    new = client.create_key(name, cast(Any, role), models=model or None)
    if as_json:
        say_json(new)
        return
    warn(f"Created the {new.role} key {new.name}, with the id {new.id}. It is shown only now.")
    say(new.key)


@keys.command("list")
@connected
def list_keys(client: "Client", as_json: AsJson = False) -> None:
    """Every key but the first admin key."""
    found = client.list_keys()
    if as_json:
        say_json(found)
        return
    rows = [
        (
            key.id,
            key.name,
            key.role,
            ", ".join(key.models or ["all"]),
            f"revoked {moment(key.revoked_at)}" if key.revoked_at else "active",
        )
        for key in found
    ]
    say_table(("Id", "Name", "Role", "Models", "State"), rows, whole=("Id",))


@keys.command()
@connected
def revoke(
    client: "Client", id: Annotated[str, typer.Argument(help="As `whyphi keys list` shows it.")]
) -> None:
    """Revoke a key, for good."""
    client.revoke_key(id)
    say(f"Revoked the key {id}.")
