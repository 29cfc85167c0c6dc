"""`whyphi summary`, `whyphi compare` and `whyphi backtest`."""

import re
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from whyphi.cli.common import AsJson, connected
from whyphi.cli.terminal import say, say_json, say_table, warn

if TYPE_CHECKING:
    from whyphi.client import Client
    from whyphi.schemas.cohorts import CohortFigures, PlayerGap, Ratio

commands = typer.Typer()

_CONDITION = "A condition, such as since=2027-01-02, since=6h, version=2 or tags.channel=web."
_UNITS = {"m": "minutes", "h": "hours", "d": "days"}
_MOST_PLAYERS = 15
_MOST_FLIPS = 10

Conditions = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help=_CONDITION)]


@commands.command()
@connected
def summary(
    client: "Client",
    model: str,
    where: Conditions = None,
    by: Annotated[
        str | None, typer.Option(help="hour, day, outcome, version, tags.NAME or protected.NAME.")
    ] = None,
    reference: Annotated[
        str | None, typer.Option(help="The group to set the others against.  [default: largest]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Count a model's decisions, and show what drove them."""
    from whyphi.plots.wording import counted, signed

    found = client.summary(model, by=by, reference=reference, **_cohort(where, datetime.now(UTC)))
    if as_json:
        say_json(found)
        return
    groups = found.groups or {}
    shown: list[tuple[str, CohortFigures]] = [("All", found), *groups.items()]
    _say_figures(shown + ([("(none)", found.ungrouped)] if found.ungrouped else []))
    for part in found.parts or [found]:
        if part.basis is not None:
            basis = part.basis
            say()
            say(
                f"{counted(part.count, 'decision')} of version {basis.version}, against the "
                f"background {basis.background or 'that they brought'}, in {basis.unit}"
                + (":" if basis.target is None else f" of {basis.target}:")
            )
            players = list(part.players.items())[:_MOST_PLAYERS]
            rows = [(name, signed(p.mean_phi), _number(p.mean_abs_phi)) for name, p in players]
            say_table(("Player", "Mean phi", "Mean |phi|"), rows)
    for name, group in groups.items():
        if (gap := group.gap) is not None:
            say()
            say(
                f"{name} against {found.reference}: adverse-rate ratio "
                f"{_ratio(gap.adverse_rate_ratio)}." + " Too small to tell." * gap.too_small
            )
            if gap.players and not gap.too_small:
                say_table(_CHANGE_HEADER, map(_change, gap.players[:5]))


@commands.command()
@connected
def compare(
    client: "Client",
    model: str,
    baseline: Conditions = None,
    current: Conditions = None,
    last: Annotated[
        str | None, typer.Option(help="A period such as 1h or 7d, set against the one before it.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say what moved between two cohorts of decisions."""
    now = datetime.now(UTC)
    before, after = _cohort(baseline, now), _cohort(current, now)
    if last is not None:
        if (span := _duration(last)) is None:
            raise typer.BadParameter("Give minutes, hours or days, as in 90m.", param_hint="--last")
        before = {"since": now - 2 * span, "until": now - span, **before}
        after = {"since": now - span, **after}
    if before == after:
        raise typer.BadParameter("Give --last, or a --baseline and a --current that differ.")
    found = client.compare(model, before, after)
    if as_json:
        say_json(found)
        return
    say(found.headline)
    say()
    _say_figures([("Baseline", found.baseline), ("Current", found.current)])
    if found.players and not found.too_small:
        say()
        rows = [
            (
                *_change(each),
                "yes" if each.shifted else "",
                " ".join(filter(None, (feature.description for feature in each.features))),
            )
            for each in found.players[:_MOST_PLAYERS]
        ]
        say_table((*_CHANGE_HEADER, "Shifted", "Values"), rows)
    if found.sample_rows:
        say(f"Shifts, medians and categories are from samples of {found.sample_rows:,} decisions.")
    for notice in found.warnings:
        warn(f"Warning: {notice.message}")


@commands.command()
@connected
def backtest(
    client: "Client",
    model: str,
    version: Annotated[str, typer.Argument(help="The version to try: a number or an alias.")],
    where: Conditions = None,
    background: Annotated[str | None, typer.Option(help="One of that version's.")] = None,
    as_json: AsJson = False,
) -> None:
    """Rerun past decisions on another version, and show who would flip."""
    from whyphi.plots.wording import signed

    cohort = _cohort(where, datetime.now(UTC))
    found = client.backtest(model, version, cohort, background=background)
    if as_json:
        say_json(found)
        return
    say(found.headline)
    say()
    _say_figures([("As issued", found.baseline), (f"Version {version}", found.current)])
    say()
    moves = [(p.player, signed(p.change), _number(p.mean_abs_change)) for p in found.players]
    say_table(("Player", "Change", "Mean |change|"), moves[:_MOST_PLAYERS])
    if flips := found.flips[:_MOST_FLIPS]:
        say()
        rows = [
            (each.decision_id or each.id, each.outcome, next(iter(each.changes))) for each in flips
        ]
        say_table(("Decision", "Becomes", "Moved most"), rows, whole=("Decision",))
    if len(found.flips) > _MOST_FLIPS:
        say("Add --json for more of them.")


def _cohort(conditions: list[str] | None, now: datetime) -> Any:
    from whyphi.client.cohorts import CohortOptions

    cohort: dict[str, Any] = {}
    for condition in conditions or ():
        key, equals, value = condition.partition("=")
        kind, dot, name = key.partition(".")
        is_label = kind in ("tags", "protected")
        if not equals or kind not in CohortOptions.__annotations__ or is_label != bool(dot):
            keys = ", ".join(CohortOptions.__annotations__)
            keys = re.sub("tags|protected", r"\g<0>.NAME", keys)
            raise typer.BadParameter(f"{condition!r} is not KEY=VALUE with one of: {keys}.")
        place, key = (cohort.setdefault(kind, {}), name) if is_label else (cohort, key)
        if key in place:
            raise typer.BadParameter(f"{condition!r} repeats a key. A cohort takes one of each.")
        span = _duration(value) if kind in ("since", "until") else None
        place[key] = value if span is None else now - span
    return cohort


def _duration(text: str) -> timedelta | None:
    found = re.fullmatch(r"(\d{1,5})([mhd])", text)
    return timedelta(**{_UNITS[found[2]]: int(found[1])}) if found else None


def _say_figures(cohorts: list[tuple[str, "CohortFigures"]]) -> None:
    from whyphi.plots.wording import percent

    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{code} {count:,}" for code, count in counts.items())

    rows = [
        (
            name,
            f"{each.count:,}",
            "" if each.adverse_rate is None else f"{each.outcomes.adverse:,}",
            "" if each.adverse_rate is None else percent(each.adverse_rate),
            "mixed" if each.parts else _number(each.mean_prediction),
            listed(each.reasons),
            listed(each.warnings),
        )
        for name, each in cohorts
    ]
    header = "", "Decisions", "Adverse", "Rate", "Mean prediction", "Reasons", "Warnings"
    say_table(header, rows, whole=header[:4])


_CHANGE_HEADER = "Player", "Change", "Interval", "Share"


def _change(player: "PlayerGap") -> tuple[str, str, str, str]:
    from whyphi.plots.wording import interval, signed

    ends = interval(*player.interval) if player.interval else ""
    share = "" if player.share is None else f"{round(100 * player.share)}%"
    return player.player, signed(player.change), ends, share


def _ratio(ratio: "Ratio | None") -> str:
    if ratio is None:
        return "unknown"
    low, high = ratio.interval
    if high is None:
        return f"at least {_number(low)} (95%)"
    return f"{_number(ratio.value)} (95%: {_number(low)} to {_number(high)})"


def _number(value: float | None) -> str:
    from whyphi.plots.wording import number

    return "" if value is None else number(value)
