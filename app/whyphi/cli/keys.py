"""`whyphi keys`."""

from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from whyphi.cli.common import AsJson, connected, listing_group
from whyphi.cli.terminal import moment, say, say_json, say_table, warn

if TYPE_CHECKING:
    from whyphi.client import Client

commands = typer.Typer()
keys = listing_group(commands, "keys", "Create, list, limit and revoke API keys.")

KeyId = Annotated[str, typer.Argument(help="As `whyphi keys list` shows it.")]
PerMinute = Annotated[
    int | None, typer.Option(help="Its rate limit, in each server process.", min=1)
]


@keys.command()
@connected
def create(
    client: "Client",
    name: Annotated[str, typer.Argument(help="Who holds it. Records name their caller by it.")],
    role: Annotated[str, typer.Option(help="explainer, investigator, auditor or admin.")],
    model: Annotated[
        list[str] | None, typer.Option(help="Limit it to this model. May be repeated.")
    ] = None,
    requests_per_minute: PerMinute = None,
    as_json: AsJson = False,
) -> None:
    """Make a key, and print it. It is never shown again."""
    new = client.create_key(
        name, cast(Any, role), models=model or None, requests_per_minute=requests_per_minute
    )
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
            f"{key.requests_per_minute:,} a minute" if key.requests_per_minute else "none",
            f"revoked {moment(key.revoked_at)}" if key.revoked_at else "active",
        )
        for key in found
    ]
    say_table(("Id", "Name", "Role", "Models", "Rate limit", "State"), rows, whole=("Id",))


@keys.command()
@connected
def limit(
    client: "Client",
    id: KeyId,
    requests_per_minute: PerMinute = None,
    off: Annotated[bool, typer.Option("--off", help="Lift the limit.")] = False,
    as_json: AsJson = False,
) -> None:
    """Limit how many requests a key may send. Past that it gets 429."""
    if off == (requests_per_minute is not None):
        raise typer.BadParameter("Give either --requests-per-minute or --off.")
    key = client.set_rate_limit(id, requests_per_minute)
    if as_json:
        say_json(key)
    elif off:
        say(f"The key {key.name} has no rate limit.")
    else:
        say(f"The key {key.name} may send {requests_per_minute:,} requests a minute.")


@keys.command()
@connected
def revoke(client: "Client", id: KeyId) -> None:
    """Revoke a key, for good."""
    client.revoke_key(id)
    say(f"Revoked the key {id}.")
