"""`whyphi register` and `whyphi models`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from whyphi.cli.common import AsJson, Version, connected, listing_group, read_json
from whyphi.cli.terminal import moment, say, say_json, say_table

if TYPE_CHECKING:
    from whyphi.client import Client
    from whyphi.schemas.registry import ModelVersion, RegisteredBackground, Registration

commands = typer.Typer()
models = listing_group(commands, "models", "List models, and manage aliases and backgrounds.")

Model = Annotated[str, typer.Argument(help="A registered model's name.")]
Description = Annotated[
    str, typer.Option(help="Who the background's rows are. Every explanation repeats it.")
]
Summary = Annotated[
    str | None, typer.Option(help="Shrink the background: mean, median, kmeans:50 or sample:50.")
]
WeightColumn = Annotated[str | None, typer.Option(help="The background's column of weights.")]

_ROWS_HELP = "The rows to compare with: CSV, JSON, JSON Lines or Parquet."


@commands.command()
@connected
def register(
    client: "Client",
    background: Annotated[Path, typer.Option(help=_ROWS_HELP)],
    description: Description,
    model: Annotated[
        Path | None,
        typer.Argument(
            help="A joblib, pickle, skops, XGBoost, LightGBM, CatBoost, ONNX or PyTorch file, or "
            "an MLflow folder."
        ),
    ] = None,
    name: Annotated[str | None, typer.Option(help="By default, the file's name.")] = None,
    note: Annotated[str | None, typer.Option(help="What sets this version apart.")] = None,
    background_name: Annotated[str | None, typer.Option(help="[default: default]")] = None,
    summary: Summary = None,
    weight_column: WeightColumn = None,
    offset: Annotated[
        str | None,
        typer.Option(help="A booster's offset column: log:exposure or identity:prior_score."),
    ] = None,
    explain_after: Annotated[
        str | None,
        typer.Option(help="A pipeline's step, whose output columns are then the players."),
    ] = None,
    spec: Annotated[
        str | None,
        typer.Option(
            help="JSON, or a file of it: groups, reasons, decision, features, categories, classes, "
            "dtypes, missing, offset, remote."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Register a new version of a model.

    A joblib, pickle, PyTorch or MLflow model is opened here and may run code: name only those that
    you trust.
    """
    if name is None:
        if model is None:
            raise typer.BadParameter("Name a model file; or, for a remote model, give --name.")
        name = re.sub(r"[^A-Za-z0-9._-]+", "-", model.stem).strip("._-")
    flags: dict[str, Any] = {"explain_after": explain_after, "note": note}
    registration = client.register(
        name,
        model,
        background,
        description=description,
        background_name=background_name,
        summary=_summary(summary),
        weight_column=weight_column,
        **_read_spec(spec) | _offset(offset) | {key: each for key, each in flags.items() if each},
    )
    if as_json:
        say_json(registration)
        return
    _say_registration(registration)


def _say_registration(registration: "Registration") -> None:
    import json

    say(f"Registered {registration.name}, version {registration.version}.")
    _say_version(registration)
    for warning in registration.warnings:
        if warning.code == "default_not_moved":
            command = f"whyphi models alias {registration.name} default {registration.version}"
            say(f"The alias `default` has not moved. To serve this version, run `{command}`.")
        else:
            say(f"Warning: {warning.message}")
    if registration.suggested_groups:
        say(f"Suggested for --spec: {json.dumps({'groups': registration.suggested_groups})}")


def _summary(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    method, _, size = text.partition(":")
    return {"method": method, "size": size or None}


def _offset(text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    transform, colon, feature = text.partition(":")
    if not colon:
        raise typer.BadParameter(f"Write log:{text} or identity:{text}.", param_hint="--offset")
    return {"offset": {"feature": feature, "transform": transform}}


def _read_spec(given: str | None) -> dict[str, Any]:
    from whyphi.schemas.errors import did_you_mean, invalid_field
    from whyphi.schemas.specs import ModelSpec

    if given is None:
        return {}
    spec = read_json(given, "--spec")
    if not isinstance(spec, dict):
        raise invalid_field("--spec", "It must be one JSON object.")
    known = [key for key in ModelSpec.model_fields if key not in ("name", "background")]
    for key in spec.keys() - known:
        hint = did_you_mean(key, known)
        raise invalid_field("--spec", f"It takes {', '.join(known)}, and not {key!r}.{hint}")
    return spec


@models.command("list")
@connected
def list_models(client: "Client", as_json: AsJson = False) -> None:
    """Every version of every model, with its aliases and backgrounds."""
    found = [client.model(listing.name) for listing in client.models()]
    if as_json:
        say_json(found)
        return
    if not found:
        say("No models yet. See `whyphi register --help`.")
        return
    rows = [
        (
            version.name,
            version.version,
            "(retired)" if version.retired_at else ", ".join(version.aliases),
            version.explainers[version.default_scale].explainer,
            ", ".join(background.name for background in version.backgrounds),
            version.sha256[:8],
            version.note or "",
        )
        for model in found
        for version in model.versions
    ]
    say_table(
        ("Model", "Version", "Aliases", "Explainer", "Backgrounds", "SHA-256", "Note"),
        rows,
        whole=("SHA-256",),
    )


@models.command("show")
@connected
def show_model(
    client: "Client", model: Model, version: Version = "default", as_json: AsJson = False
) -> None:
    """One version: its features, its backgrounds, and which explainer it gets and why."""
    found = client.version(model, version)
    if as_json:
        say_json(found)
        return
    say(f"{found.name}, version {found.version}, registered {moment(found.created_at)}.")
    _say_version(found)
    say()
    group_of = {member: group for group, members in found.groups.items() for member in members}
    rows = [
        (each.name, each.type, group_of.get(each.name, ""), _some(each.categories))
        for each in found.features
    ]
    say_table(("Feature", "Type", "Group", "Categories"), rows)


def _say_version(version: "ModelVersion") -> None:
    from whyphi.plots import wording

    say(f"Model: {version.source}, with the features {_some([f.name for f in version.features])}")
    say(f"SHA-256: {version.sha256}")
    if version.note:
        say(f"Note: {version.note}")
    if version.classes:
        say(f"Classes: {_some(version.classes)}")
    if version.explain_after:
        columns = _some([column.name for column in version.engineered])
        say(f"Explained after the step {version.explain_after}, which makes {columns}")
    if version.offset:
        say(f"Offset: {version.offset.feature} ({version.offset.transform})")
    if version.rule:
        say(f"Decision: {wording.rule(version.rule)}")
    if version.aliases:
        say(f"Aliases: {', '.join(version.aliases)}")
    for background in version.backgrounds:
        _say_background(background)
    if len(version.backgrounds) > 1:
        say(f"A request that names no background gets {version.backgrounds[0].name}.")
    for scale, choice in version.explainers.items():
        say(f"Scale {scale} ({choice.unit}): {choice.explainer}. {choice.why}")


def _say_background(background: "RegisteredBackground") -> None:
    from whyphi.plots.wording import background_size

    say(f"Background {background.name} ({background_size(background)}): {background.description}")


def _some(labels: "list[Any] | tuple[Any, ...]", most: int = 12) -> str:
    rest = f" and {len(labels) - most:,} more" if len(labels) > most else ""
    return ", ".join(map(str, labels[:most])) + rest


@models.command("alias")
@connected
def set_alias(
    client: "Client",
    model: Model,
    alias: str,
    version: int,
    drop_reasons: Annotated[
        bool, typer.Option("--drop-reasons", help="Move even if the reason catalogue is lost.")
    ] = False,
    drop_decision: Annotated[
        bool, typer.Option("--drop-decision", help="Move even if the decision rule is lost.")
    ] = False,
) -> None:
    """Point an alias at a version. Requests that name no version use `default`."""
    client.set_alias(model, alias, version, drop_reasons=drop_reasons, drop_decision=drop_decision)
    say(f"The alias {alias} of {model} is now version {version}.")


@models.command("decision")
@connected
def set_decision(
    client: "Client",
    model: Model,
    rule: Annotated[str, typer.Argument(help="The rule as JSON, or a file of it.")],
    version: Version = "default",
) -> None:
    """Revise a version's decision rule."""
    from whyphi.plots import wording

    stated = read_json(rule, "rule")
    revised = client.set_decision(model, stated, version=version)
    say(f"Revision {revised.revision}: {wording.rule(revised.rule)}")


@models.command("remove-alias")
@connected
def remove_alias(client: "Client", model: Model, alias: str) -> None:
    """Remove an alias."""
    client.remove_alias(model, alias)
    say(f"Removed the alias {alias} of {model}.")


@models.command("add-background")
@connected
def add_background(
    client: "Client",
    model: Model,
    name: Annotated[str, typer.Argument(help="The name by which requests choose it.")],
    rows: Annotated[Path, typer.Argument(help=_ROWS_HELP)],
    description: Description,
    version: Version = "default",
    summary: Summary = None,
    weight_column: WeightColumn = None,
) -> None:
    """Give a version another background."""
    added = client.add_background(
        model,
        name,
        rows,
        description=description,
        version=version,
        summary=_summary(summary),
        weight_column=weight_column,
    )
    _say_background(added)
    if added.left_out_columns:
        say(f"Warning: The model doesn't take these columns: {_some(added.left_out_columns)}.")
    if added.skipped_lines:
        say(f"Warning: These lines were skipped: {added.skipped_lines.describe()}.")


@models.command("describe")
@connected
def describe(
    client: "Client",
    model: Model,
    owner: Annotated[str, typer.Option(help="A team or a role.")],
    purpose: Annotated[str, typer.Option(help="What the model is used for.")],
) -> None:
    """State a model's owner and purpose, for its document."""
    client.describe(model, owner=owner, purpose=purpose)
    say(f"Described {model}.")


@models.command("document")
@connected
def document(
    client: "Client",
    model: Model,
    output: Annotated[Path, typer.Option(help="The HTML file to write.")],
    version: Version = "default",
) -> None:
    """Write a printable page about a model, for an auditor."""
    output.write_text(client.document(model, version), encoding="utf-8")
    say(f"Wrote {output}.")


@models.command("retire")
@connected
def retire(client: "Client", model: Model, version: int) -> None:
    """Retire a version that has no alias. Its records still replay."""
    client.retire(model, version)
    say(f"Retired {model}, version {version}.")
