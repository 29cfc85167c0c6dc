"""`whyphi audit` and `whyphi erase`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from whyphi.cli.common import AsJson, Key, Url, connected
from whyphi.cli.failures import ExitCode
from whyphi.cli.terminal import moment, say, say_json, warn

if TYPE_CHECKING:
    from whyphi.client import Client

commands = typer.Typer()
audit = typer.Typer(help="Verify, export and take checkpoints of the audit trail.")
commands.add_typer(audit, name="audit")

DecisionId = Annotated[str | None, typer.Option(help="This decision's records.")]
SubjectId = Annotated[str | None, typer.Option(help="This subject's records.")]


@audit.command()
def verify(
    bundle: Annotated[
        Path | None, typer.Argument(help="An exported bundle. Without one, the store is checked.")
    ] = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="An earlier checkpoint, or its file: shows a cut-off tail.")
    ] = None,
    after: Annotated[
        str | None, typer.Option(help="A checkpoint, or its file: check only what came after it.")
    ] = None,
    public_key: Annotated[
        list[str] | None, typer.Option(help="A signing key to trust, in hex. May be repeated.")
    ] = None,
    data_dir: Annotated[
        Path | None, typer.Option(help="Open this store directly, with no server.")
    ] = None,
    run_code: Annotated[
        bool, typer.Option("--run-code", help="Replay a bundle's models that hold Python code too.")
    ] = False,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Check the store, or check a bundle and replay its records. Exits with 1 if it fails."""
    from whyphi.cli import verifying
    from whyphi.client import Client
    from whyphi.schemas.audit import VerificationRequest

    keys = [verifying.parse_public_key(each) for each in public_key or ()]
    if bundle is not None:
        if (checkpoint, after, data_dir) != (None, None, None):
            raise typer.BadParameter("--checkpoint, --after and --data-dir are not for a bundle.")
        is_ok = verifying.check_bundle(bundle, keys, run_code, as_json)
    else:
        request = VerificationRequest(
            checkpoint=verifying.read_checkpoint(checkpoint, "--checkpoint"),
            after=verifying.read_checkpoint(after, "--after"),
        )
        if data_dir is not None:
            from whyphi.cli.offline import verify_store

            result = verify_store(data_dir, keys, request)
        else:
            with Client(url, key) as client:
                result = client.verify(request.checkpoint, after=request.after)
            result = verifying.trusting_only(keys, result)
        verifying.say_verification(result, bool(checkpoint or after), as_json)
        is_ok = result.ok
    if not is_ok:
        raise typer.Exit(ExitCode.CHECK_FAILED)


@audit.command()
@connected
def export(
    client: "Client",
    output: Annotated[Path, typer.Option("--output", "-o", help="The zip file to write.")],
    decision_id: DecisionId = None,
    subject_id: SubjectId = None,
    model: Annotated[str | None, typer.Option(help="Only this model's records.")] = None,
    since: Annotated[str | None, typer.Option(help="A date or time, in UTC; included.")] = None,
    until: Annotated[str | None, typer.Option(help="A date or time; not included.")] = None,
    include_data: Annotated[
        bool | None,
        typer.Option(
            help="Backgrounds, and models that embed rows: other people's data, which replay "
            "needs. By default only a period's bundle has them."
        ),
    ] = None,
) -> None:
    """Write the bundle for a decision, a subject or a period."""
    from zipfile import ZipFile

    import orjson

    client.export(
        output,
        decision_id=decision_id,
        subject_id=subject_id,
        model=model,
        since=since,
        until=until,
        include_data=include_data,
    )
    with ZipFile(output) as archive:
        records = orjson.loads(archive.read("manifest.json"))["records"]
    say(f"Wrote {output}. Records: {records:,}.")


@audit.command()
@connected
def checkpoint(client: "Client", as_json: AsJson = False) -> None:
    """Print a signed line that commits to every record so far. Keep it somewhere else."""
    taken = client.checkpoint()
    if as_json:
        say_json(taken)
        return
    warn(f"Seal {taken.seal}, of {moment(taken.sealed_at)}. Public key: {taken.public_key}")
    say(taken.checkpoint)


@commands.command()
@connected
def erase(
    client: "Client",
    subject_id: SubjectId = None,
    decision_id: DecisionId = None,
    record_id: Annotated[str | None, typer.Option(help="This one record.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Erase records for good, with all that derive from them."""
    scope = {"subject": subject_id, "decision": decision_id, "record": record_id}
    named = [f"{kind} {id!r}" for kind, id in scope.items() if id is not None]
    if len(named) != 1:
        raise typer.BadParameter("Give one of --subject-id, --decision-id and --record-id.")
    if not yes:
        if not sys.stdin.isatty():
            raise typer.BadParameter("Erasure can't be undone. Add --yes to confirm it.")
        typer.confirm(f"Erase the {named[0]} at {client.url}, for good?", abort=True, err=True)
    erasure = client.erase(subject_id=subject_id, decision_id=decision_id, record_id=record_id)
    if as_json:
        say_json(erasure)
        return
    say(f"Records erased: {erasure.erased:,}. Copies may remain in:")
    for place in erasure.not_reached:
        say(f"  {place}")
