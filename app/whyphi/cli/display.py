"""An explanation, for a terminal or as a picture."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast, get_args

from rich.text import Text

from whyphi.cli.terminal import console, moment, say, say_json, say_table
from whyphi.client import Client, Explanation
from whyphi.client.files import replacing
from whyphi.plots import wording
from whyphi.schemas.errors import invalid_field
from whyphi.schemas.recourse import CAUTION, Recourse

_MOST_PLAYERS = 20
_HALF_BAR = 12
_LONGEST_VALUE = 60

Groups = Mapping[str, Sequence[str]]


def check_plot_name(plot: Path | None) -> None:
    """Refuse an unknown chart format. Call it before the request, so a slip leaves no record."""
    if plot is None:
        return
    from whyphi.plots.rendering import ChartFormat

    if plot.suffix[1:].lower() not in get_args(ChartFormat):
        raise invalid_field("--plot", "Its name must end in .png, .svg or .pdf.")
    if not plot.parent.is_dir():
        raise invalid_field("--plot", f"There is no directory {plot.parent}.")


def present(
    client: Client, explanation: Explanation, *, as_json: bool = False, plot: Path | None = None
) -> None:
    groups: Groups = {}
    if explanation.phi.keys() != explanation.explained.keys() and (plot or not as_json):
        groups = client.version(explanation.model.name, explanation.model.version).groups
    if as_json:
        say_json(explanation)
    else:
        _say_explanation(explanation, groups)
    if plot is not None:
        _save_plot(explanation, groups, plot)


def present_plans(found: Recourse, *, as_json: bool = False) -> None:
    if as_json:
        say_json(found)
        return
    say(found.describe())
    for number, plan in enumerate(found.plans, 1):
        say(f"  {number}. {plan.describe()}. {found.describe_score(plan)}")
    if found.plans:
        say(CAUTION)
    say(f"Recorded as {found.id}, for {found.model.name} version {found.model.version}.")


def _save_plot(explanation: Explanation, groups: Groups, plot: Path) -> None:
    from whyphi.plots.rendering import ChartFormat, render
    from whyphi.plots.waterfall import waterfall

    format = cast(ChartFormat, plot.suffix[1:].lower())
    with replacing(plot) as file:
        file.write(render(waterfall(explanation, groups=groups), format))


def _say_explanation(explanation: Explanation, groups: Groups) -> None:
    base, prediction = wording.told_apart(explanation.base_value, explanation.prediction)
    chance = ""
    if explanation.probability is not None and explanation.output.scale != "probability":
        chance = f", a probability of {wording.percent(explanation.probability)}"
    say(_hyphens(f"Prediction: {prediction} ({wording.quantity(explanation.output)}){chance}"))
    say(_hyphens(f"Base value: {base} (the background's average)"))
    if outcome := wording.outcome(explanation):
        say(_hyphens(outcome))
    say()
    say_table(("Feature", "Value", "phi", ""), _lines(explanation, groups), whole=("phi", ""))
    say()
    if explanation.interactions:
        pairs = [(name, _hyphens(index)) for name, index in wording.pairs(explanation.interactions)]
        if pairs:
            say_table(("Pair", "Interaction"), pairs, whole=("Interaction",))
        say("" if pairs else "No two features interact here.\n")
    if explanation.reasons:
        say(f"{wording.reasons_heading(explanation)}:")
        for reason in explanation.reasons:
            say(f"  {reason.code}  {reason.text}{'' if reason.certain else ' (not certain)'}")
        say()
    for sentence in wording.caption(
        explanation.model, explanation.background, explanation.explainer
    ):
        say(sentence)
    if explanation.sampling_error:
        say("± is one standard error.")
    ids = {"decision": explanation.decision_id, "subject": explanation.subject_id}
    said = [*ids.items(), *(explanation.tags or {}).items()]
    tags = "".join(f", {name} {value}" for name, value in said if value)
    say(f"Explanation {explanation.id}, {moment(explanation.created_at)}{tags}")
    if explanation.derived_from:
        say(f"Recomputed from {explanation.derived_from}: not the decision as issued.")
    if explanation.repeat_of:
        say(f"A repeat of {explanation.repeat_of}: not the decision as issued.")
    for warning in explanation.warnings:
        say(f"Warning: {warning.message}")


def _lines(explanation: Explanation, groups: Groups) -> list[tuple[str, str, str, Text]]:
    phi, errors = wording.by_size(explanation.phi), explanation.sampling_error or {}
    shown, rest = wording.split_off_others(list(phi), _MOST_PLAYERS)
    lines = [
        (player, wording.player_value(player, explanation.explained, groups), phi[player])
        for player in shown
    ]
    if rest:
        lines.append((f"{len(rest):,} others", "together", math.fsum(map(phi.__getitem__, rest))))
    largest = max(abs(amount) for _, _, amount in lines) or 1
    block = "#" if console().options.ascii_only else "\N{FULL BLOCK}"
    return [
        (
            name,
            _hyphens(value if len(value) <= _LONGEST_VALUE else value[:_LONGEST_VALUE] + "..."),
            _hyphens(wording.signed(amount, errors.get(name))),
            _bar(amount / largest, block),
        )
        for name, value, amount in lines
    ]


def _bar(share: float, block: str) -> Text:
    """Left of the axis for what lowers the output, so that colour is not the only sign."""
    blocks = block * round(abs(share) * _HALF_BAR)
    left, right = (blocks, "") if share < 0 else ("", blocks)
    return Text.assemble(
        (left.rjust(_HALF_BAR), "blue"), "|", (right.ljust(_HALF_BAR), "red"), justify="left"
    )


def _hyphens(text: str) -> str:
    """Numbers are copied from a terminal into code, which knows no minus sign."""
    return text.replace(wording.MINUS, "-")
