"""`whyphi explain` and `whyphi show`."""

import re
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from whyphi.cli.common import AsJson, Version, connected, is_json, read_json
from whyphi.cli.failures import ExitCode
from whyphi.cli.terminal import moment, say, say_json, say_table, warn

if TYPE_CHECKING:
    from whyphi.client import Client
    from whyphi.client.auditing import Record
    from whyphi.schemas.recourse import RecourseRecord

commands = typer.Typer()

_MOST_LISTED = 50

Plot = Annotated[Path | None, typer.Option(help="Draw the waterfall in a .png, .svg or .pdf.")]
Column = Annotated[str | None, typer.Option(help="With --output.")]
Columns = Annotated[str | None, typer.Option(help="With --output: names, separated by commas.")]
Pairs = Annotated[list[str] | None, typer.Option(help="name:value. May be repeated.")]


@commands.command()
@connected
def explain(
    client: "Client",
    model: Annotated[str, typer.Argument(help="A registered model's name.")],
    rows: Annotated[
        str, typer.Argument(help="A row as JSON; or a CSV, JSON or Parquet file; or - for stdin.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="For a file of rows: a .csv, .parquet or .jsonl."),
    ] = None,
    as_json: AsJson = False,
    plot: Plot = None,
    version: Version = "default",
    background: Annotated[str | None, typer.Option(help="One of the version's, by name.")] = None,
    scale: Annotated[str | None, typer.Option(help="raw, probability or response.")] = None,
    target: Annotated[str | None, typer.Option(help="The class or output to explain.")] = None,
    explainer: Annotated[str | None, typer.Option(help="A method, in place of auto.")] = None,
    max_evaluations: Annotated[int | None, typer.Option(help="An estimate's budget.")] = None,
    tolerance: Annotated[float | None, typer.Option(help="The largest error wanted.")] = None,
    seed: Annotated[int | None, typer.Option(help="For an estimate.")] = None,
    reasons: Annotated[int | None, typer.Option(help="How many reasons to give.")] = None,
    interactions: Annotated[int | None, typer.Option(help="How many pairs to give.")] = None,
    decision_id: Annotated[str | None, typer.Option(help="Your id for this decision.")] = None,
    subject_id: Annotated[str | None, typer.Option(help="Your id for its subject.")] = None,
    derived_from: Annotated[str | None, typer.Option(help="The record this re-examines.")] = None,
    decision_id_column: Column = None,
    subject_id_column: Column = None,
    outcome: Annotated[str | None, typer.Option(help="As decided: adverse or favourable.")] = None,
    decided_at: Annotated[str | None, typer.Option(help="When, in UTC unless it says.")] = None,
    tag: Pairs = None,
    protected: Pairs = None,
    outcome_column: Column = None,
    decided_at_column: Column = None,
    tag_columns: Columns = None,
    protected_columns: Columns = None,
    expected_prediction_column: Column = None,
    expected_prediction_scale: Annotated[
        str | None, typer.Option(help="Of that column. By default, --scale.")
    ] = None,
    expected_prediction_tolerance: Annotated[
        float | None, typer.Option(help="For that column, relative to its value.")
    ] = None,
    idempotency_key: Annotated[
        str | None, typer.Option(help="A repeat with the same key gets the first answer again.")
    ] = None,
) -> None:
    """Explain one row, or a file of rows."""
    options: dict[str, Any] = {
        "version": version,
        "background": background,
        "scale": scale,
        "target": target,
        "explainer": explainer,
        "max_evaluations": max_evaluations,
        "tolerance": tolerance,
        "seed": seed,
        "reasons": reasons,
        "interactions": interactions,
        "idempotency_key": idempotency_key,
    }
    for_row: dict[str, Any] = {
        "decision_id": decision_id,
        "subject_id": subject_id,
        "derived_from": derived_from,
        "outcome": outcome,
        "decided_at": decided_at,
        "tags": _tags(tag),
        "protected": _tags(protected),
    }
    for_file: dict[str, Any] = {
        "decision_id_column": decision_id_column,
        "subject_id_column": subject_id_column,
        "outcome_column": outcome_column,
        "decided_at_column": decided_at_column,
        "tag_columns": tag_columns,
        "protected_columns": protected_columns,
        "expected_prediction_column": expected_prediction_column,
        "expected_prediction_scale": expected_prediction_scale,
        "expected_prediction_tolerance": expected_prediction_tolerance,
    }
    if output is None:
        from whyphi.cli.display import check_plot_name, present

        _refuse(for_file, "needs --output")
        check_plot_name(plot)
        row = read_row(client, model, version, rows)
        present(client, client.explain(model, row, **options | for_row), as_json=as_json, plot=plot)
    else:
        from whyphi.cli.rows import seekable

        _refuse({**for_row, "json": as_json, "plot": plot}, "is for one row, without --output")
        if is_json(rows):
            raise typer.BadParameter("--output is for a file of rows. For one row, use --json.")
        with seekable(rows) as path:
            client.explain_file(model, path, output, **options | for_file)
        report_table(output)


def _tags(pairs: list[str] | None) -> dict[str, str] | None:
    if not all(":" in pair for pair in pairs or ()):
        raise typer.BadParameter("Write a tag as name:value.")
    return dict(pair.split(":", 1) for pair in pairs) if pairs else None


def _refuse(options: dict[str, Any], why: str) -> None:
    for name, value in options.items():
        if value:
            raise typer.BadParameter(
                f"--{'tag' if name == 'tags' else name.replace('_', '-')} {why}."
            )


def read_row(client: "Client", model: str, version: str | None, source: str) -> Any:
    """A row from JSON text, from a file of one row, or from stdin."""
    from whyphi.cli.rows import only_row, seekable

    if is_json(source):
        return read_json(source, "row")
    with seekable(source) as path:
        return only_row(path, client.version(model, version or "default").features)


def report_table(output: Path) -> None:
    from whyphi.cli.rows import tally

    rows, failed, warned, skipped = tally(output)
    say(f"Explained {rows - failed.count:,} of {rows:,} rows into {output}.")
    if skipped:
        say(f"Skipped lines: {skipped}.")
    if warned.count:
        say(f"Warning: {warned.count:,} have `warnings`. {warned.first}")
    if failed.count:
        warn(f"Error: {failed.count:,} failed; the column `error` says why. {failed.first}")
        raise typer.Exit(ExitCode.SOME_ROWS_FAILED)


@commands.command()
@connected
def show(
    client: "Client",
    id: Annotated[str, typer.Argument(help="An explanation's id, or a decision's.")],
    as_json: AsJson = False,
    plot: Plot = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Compute it again, and compare.")
    ] = False,
) -> None:
    """Show an explanation as it was issued."""
    from whyphi.cli.display import check_plot_name, present, present_plans

    check_plot_name(plot)
    record, *others = _find(client, id)
    if record.kind == "explanation":
        present(client, record, as_json=as_json, plot=plot)
    elif record.kind == "recourse":
        present_plans(record, as_json=as_json)
    elif as_json:
        say_json(record)
    else:
        say(f"Refused at {moment(record.created_at)}, as {record.id}: {record.error.detail}")
    if plot is not None and record.kind != "explanation":
        warn("Nothing was drawn, since this record has no explanation.")
    # With --json, stdout holds the record and nothing else.
    tell = warn if as_json else say
    for other in others:
        kind = "asked again" if other.kind == "explanation" else "refused"
        kind = "recomputed" if other.derived_from else kind
        model = f"{other.model.name} version {other.model.version}"
        tell(f"Also for this decision: {other.id}, {moment(other.created_at)}, {model}, {kind}")
    if replay:
        outcome = client.replay(record.id)
        tell(f"Replay: {outcome.outcome}. {outcome.cause or ''}".strip())
        if outcome.outcome != "match":
            raise typer.Exit(ExitCode.CHECK_FAILED)


@commands.command()
@connected
def search(
    client: "Client",
    model: Annotated[str | None, typer.Option(help="Only this model's records.")] = None,
    version: Annotated[str | None, typer.Option(help="A number, or an alias of --model.")] = None,
    outcome: Annotated[str | None, typer.Option(help="adverse or favourable.")] = None,
    reason: Annotated[str | None, typer.Option(help="A listed reason's code.")] = None,
    warning: Annotated[str | None, typer.Option(help="A warning's code.")] = None,
    tag: Pairs = None,
    protected: Pairs = None,
    subject_id: Annotated[str | None, typer.Option(help="This subject's records.")] = None,
    since: Annotated[str | None, typer.Option(help="Recorded at or after this time.")] = None,
    until: Annotated[str | None, typer.Option(help="Recorded before this time.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write every match to a .csv, .parquet or .jsonl."),
    ] = None,
) -> None:
    """List the newest records that match, or write them all to a file."""
    filters: dict[str, Any] = {
        "model": model,
        "version": version,
        "outcome": outcome,
        "reason": reason,
        "warning": warning,
        "tags": _tags(tag),
        "protected": _tags(protected),
        "subject_id": subject_id,
        "since": since,
        "until": until,
    }
    if output is not None:
        client.save_records(output, **filters)
        say(f"Wrote the matching records to {output}.")
        return
    found = list(islice(client.records(**filters), _MOST_LISTED + 1))
    lines = [
        (
            each.id,
            moment(each.created_at),
            f"{each.model.name} v{each.model.version}",
            each.decision_id or "",
            (each.outcome or "") if each.kind == "explanation" else "refused",
        )
        for each in found[:_MOST_LISTED]
    ]
    if lines:
        say_table(("Record", "Time", "Model", "Decision", "Outcome"), lines, whole=("Record",))
    if len(found) > _MOST_LISTED or not found:
        say("There are more: use --output." if found else "No record matches.")


def _find(client: "Client", id: str) -> list["Record | RecourseRecord"]:
    """The record itself, or a decision's first records, beginning with the one issued."""
    from whyphi.schemas.errors import NotFound
    from whyphi.schemas.explanations import RECORD_ID_PATTERN

    missing = NotFound(f"There is no explanation or decision {id!r} that this key may read.")
    # A caller's own ids may be UUIDs too.
    if re.fullmatch(RECORD_ID_PATTERN, id.strip().lower()):
        try:
            return [client.record(id.strip().lower())]
        except NotFound as error:
            missing = error if error.code == "erased" else missing
    if not (found := client.search(decision_id=id).items):
        raise missing
    # A refused attempt may have come before the explanation that was issued.
    issued = (each for each in found if each.kind == "explanation" and not each.derived_from)
    first = next(issued, found[0])
    return [first, *(each for each in found if each is not first)]
