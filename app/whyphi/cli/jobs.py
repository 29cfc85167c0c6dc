"""`whyphi jobs`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from whyphi.cli.common import AsJson, connected, listing_group
from whyphi.cli.explain import report_table
from whyphi.cli.failures import ExitCode
from whyphi.cli.terminal import moment, say, say_json, say_table

if TYPE_CHECKING:
    from whyphi.client import Client

commands = typer.Typer()
jobs = listing_group(commands, "jobs", "List, follow and cancel jobs.")


@jobs.command("list")
@connected
def list_jobs(
    client: "Client",
    limit: Annotated[int, typer.Option(help="How many of the newest.")] = 20,
    as_json: AsJson = False,
) -> None:
    """The newest jobs, with their progress."""
    found = client.jobs(limit=limit).items
    if as_json:
        say_json(found)
        return
    if not found:
        say("No jobs.")
        return
    rows = [
        (
            job.id,
            job.kind,
            f"{job.model.name} {job.model.version}" if job.model else "",
            job.status + (f" ({job.rows.failed:,} failed)" if job.rows and job.rows.failed else ""),
            f"{job.progress.done / max(job.progress.total, 1):.0%}",
            moment(job.created_at),
            job.caller.name,
        )
        for job in found
    ]
    say_table(
        ("Id", "Kind", "Model", "Status", "Done", "Created", "By"), rows, whole=("Id", "Done")
    )


@jobs.command()
@connected
def wait(
    client: "Client",
    id: str,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="For a batch: a .csv, .parquet or .jsonl.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Follow a job to its end, and show or save its result. Ctrl-C leaves it running."""
    from whyphi.cli.display import present, present_plans
    from whyphi.cli.verifying import say_verification
    from whyphi.client import Explanation
    from whyphi.schemas.audit import Verification
    from whyphi.schemas.recourse import Recourse

    if output is not None:
        client.save_result(id, output)
        report_table(output)
        return
    if not as_json and client.job(id).kind == "batch":
        raise typer.BadParameter("This job is a batch. Add --output results.csv, or --json.")
    result = client.wait(id)
    if isinstance(result, Explanation):
        present(client, result, as_json=as_json)
    elif isinstance(result, Recourse):
        present_plans(result, as_json=as_json)
    elif isinstance(result, Verification):
        say_verification(result, had_checkpoint=True, as_json=as_json)
        if not result.ok:
            raise typer.Exit(ExitCode.CHECK_FAILED)
    else:
        say_json(result)


@jobs.command()
@connected
def cancel(client: "Client", id: str) -> None:
    """Stop a job."""
    say(f"Job {id}: {client.cancel(id).status}.")
