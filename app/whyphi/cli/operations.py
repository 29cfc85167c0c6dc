"""Commands that run where the store is."""

from pathlib import Path
from typing import Annotated

import typer

from whyphi.cli.failures import ExitCode

commands = typer.Typer()

DataDir = Annotated[
    Path | None,
    typer.Option(help="Holds SQLite and the key files.", show_default="whyphi-data"),
]


@commands.command()
def serve(
    host: Annotated[
        str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="0 takes any free one.", show_default="8000")
    ] = None,
    data_dir: DataDir = None,
    workers: Annotated[
        int | None, typer.Option(help="Processes that serve requests.", show_default="1")
    ] = None,
) -> None:
    """Run the service. Every setting is also a WHYPHI_ variable."""
    from whyphi.api.server import serve
    from whyphi.service.settings import read_settings

    serve(read_settings(host=host, port=port, data_dir=data_dir, workers=workers))


@commands.command()
def backup(
    destination: Annotated[Path, typer.Argument(help="A new or empty directory.")],
    data_dir: DataDir = None,
) -> None:
    """Copy a SQLite store and its key files, even while it serves."""
    from whyphi.service.operations.maintenance import back_up
    from whyphi.service.settings import read_settings

    settings = read_settings(data_dir=data_dir)
    names = back_up(settings, destination)
    typer.echo(f"Wrote {', '.join(names)} to {destination}. `whyphi restore` puts it back.")
    if settings.signing_key is not None:
        typer.echo("WHYPHI_SIGNING_KEY is not in the backup. Keep it: the chain verifies by it.")


@commands.command()
def restore(
    backup: Annotated[
        Path | None, typer.Argument(help="What `whyphi backup` wrote, or its database file.")
    ] = None,
    data_dir: DataDir = None,
    in_place: Annotated[
        bool,
        typer.Option(
            "--in-place", help="Accept the store as it is now, after pg_restore or a failover."
        ),
    ] = False,
    repeat_erasures: Annotated[
        bool, typer.Option(help="Repeat the old store's later erasures and releases of holds.")
    ] = True,
) -> None:
    """Put a backup in the store's place, and record that. The old store is set aside."""
    from whyphi.service.operations import restore
    from whyphi.service.settings import read_settings

    if in_place == (backup is not None):
        raise typer.BadParameter("Give either a backup or --in-place.")
    settings = read_settings(data_dir=data_dir)
    if backup is None:
        done = restore.restore_in_place(settings)
    else:
        done = restore.restore(settings, backup, repeat_erasures=repeat_erasures)
    typer.echo("The restore is recorded and sealed. Check the chain with `whyphi audit verify`.")
    if done.set_aside:
        typer.echo(f"What it replaced is in {done.set_aside}, where erasure doesn't reach.")
    if done.keys_taken:
        typer.echo(f"New key files: {', '.join(done.keys_taken)}.")
    if done.erased_again is None:
        typer.echo("No old store was read, so repeat any later erasures and revocations of keys.")
    else:
        typer.echo(
            f"Records erased again: {done.erased_again:,}. "
            f"Keys revoked again: {done.revoked_again:,}. "
            f"Legal holds released again: {done.released_again:,}."
        )
    if done.held_again is None:
        typer.echo("No legal holds were read from an old store, so place any later ones again.")
    else:
        typer.echo(f"Legal holds placed again: {done.held_again:,}.")
    typer.echo("Models, aliases and retention are as they were at the backup.")


@commands.command()
def compact(data_dir: DataDir = None) -> None:
    """Give back the space of erased records. On SQLite, explanations wait meanwhile."""
    from whyphi.service.operations.maintenance import existing_store
    from whyphi.service.settings import read_settings

    with existing_store(read_settings(data_dir=data_dir), read_only=False) as database:
        database.compact()
    typer.echo("The store is compacted.")


@commands.command()
def upgrade_check(data_dir: DataDir = None) -> None:
    """Say which stored versions this environment can't run. Changes nothing.

    Exits with 0 if all of them run, and with 1 if some don't.
    """
    from whyphi.service.operations.upgrade_check import check_versions
    from whyphi.service.settings import read_settings

    total = failed = 0
    for version, failure in check_versions(read_settings(data_dir=data_dir)):
        notes = ", ".join(["retired"] if version.retired_at else version.aliases)
        name = f"{version.name} version {version.version}" + (f" ({notes})" if notes else "")
        typer.echo(f"FAILS {name}: {' '.join(failure.split())}" if failure else f"ok    {name}")
        total += 1
        failed += failure is not None
    typer.echo(f"{total - failed} of {total} versions run in this environment.")
    raise typer.Exit(ExitCode.CHECK_FAILED if failed else 0)
