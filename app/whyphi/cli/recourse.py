"""`whyphi recourse`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from whyphi.cli.common import AsJson, connected, read_json
from whyphi.cli.explain import read_row

if TYPE_CHECKING:
    from whyphi.client import Client

commands = typer.Typer()


@commands.command()
@connected
def recourse(
    client: "Client",
    model: Annotated[str, typer.Argument(help="A model's name; or, alone, an explanation's id.")],
    row: Annotated[
        str | None, typer.Argument(help="A row as JSON; or a file of one row; or - for stdin.")
    ] = None,
    change: Annotated[
        list[str] | None, typer.Option(help="A feature that may change in any way. Repeatable.")
    ] = None,
    changeable: Annotated[
        str | None, typer.Option(help="Directions, ranges and steps by feature: JSON, or a file.")
    ] = None,
    max_changes: Annotated[int | None, typer.Option(help="The most features in a plan.")] = None,
    plans: Annotated[int | None, typer.Option(help="The most plans to give.")] = None,
    max_evaluations: Annotated[int | None, typer.Option(help="The search's budget.")] = None,
    version: Annotated[str | None, typer.Option(help="A version's number, or an alias.")] = None,
    background: Annotated[str | None, typer.Option(help="One of the version's, by name.")] = None,
    decision_id: Annotated[str | None, typer.Option(help="Your id for this decision.")] = None,
    subject_id: Annotated[str | None, typer.Option(help="Your id for its subject.")] = None,
    idempotency_key: Annotated[
        str | None, typer.Option(help="A repeat with the same key gets the first answer again.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find what would have to change for a favourable outcome."""
    from whyphi.cli.display import present_plans

    rules = read_json(changeable, "changeable") if changeable else {}
    if not isinstance(rules, dict):
        raise typer.BadParameter('--changeable is an object, such as {"amount": {"step": 50}}.')
    options: dict[str, Any] = {
        "changeable": {name: {} for name in change or ()} | rules,
        "max_changes": max_changes,
        "plans": plans,
        "max_evaluations": max_evaluations,
        "version": version,
        "background": background,
        "decision_id": decision_id,
        "subject_id": subject_id,
        "idempotency_key": idempotency_key,
    }
    if row is None:
        found = client.recourse(explanation=model, **options)
    else:
        found = client.recourse(model, read_row(client, model, version, row), **options)
    present_plans(found, as_json=as_json)
