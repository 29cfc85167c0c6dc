"""One explanation, as steps from the base value to the prediction."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from whyphi.plots import wording
from whyphi.plots.bar_layout import MOST_PLAYERS, BarLayout, Entry
from whyphi.plots.sheet import INK, LOWERS, RAISES, RULE
from whyphi.schemas.base import Cell
from whyphi.schemas.explanations import Explanation


def waterfall(
    explanation: Explanation,
    typical: Mapping[str, Cell] | None = None,
    *,
    groups: Mapping[str, Sequence[str]] | None = None,
    narrow: bool = False,
) -> Figure:
    """The largest contributions come first, and the smallest of many share one bar.

    `typical` has the background's values by feature, and `narrow` is the layout for a phone.
    """
    phi = wording.by_size(explanation.phi)
    shown, rest = wording.split_off_others(list(phi), MOST_PLAYERS)
    steps = [phi[player] for player in shown]
    error_of = explanation.sampling_error or {}
    errors = [error_of.get(player, 0.0) for player in shown]
    typical, groups = typical or {}, groups or {}
    entries = [
        Entry(
            player,
            wording.player_value(player, explanation.explained, groups),
            wording.signed(step, error),
            aside=f" (typical: {wording.cell(typical[player])})"
            if player in typical and player not in groups
            else "",
        )
        for player, step, error in zip(shown, steps, errors, strict=True)
    ]
    if rest:
        # The errors of the parts are not independent, so that of their sum is not known.
        steps.append(math.fsum(phi[player] for player in rest))
        errors.append(0.0)
        largest = wording.number(abs(phi[rest[0]]))
        detail = f"together; none larger than {largest}"
        amount = wording.rounded(steps[-1], max(error_of.get(player, 0.0) for player in rest))
        entries.append(Entry(f"{len(rest):,} others", detail, amount))

    # From the base value, so that small steps on a large output keep their precision.
    levels = np.cumsum([0.0, *steps])
    end = explanation.prediction - explanation.base_value
    reach = np.concatenate([[0.0, end], levels[1:] - errors, levels[1:] + errors])
    first, last = _totals(explanation)
    entries = [first, *entries, last]
    if (cutoff := _cutoff(explanation)) is not None:
        digits = wording.digits_between(explanation.base_value, explanation.prediction)
        detail = f"the outcome was {explanation.outcome}"
        entries.append(Entry("Cutoff", detail, wording.number(cutoff, digits)))
        reach = np.append(reach, cutoff - explanation.base_value)
    layout = BarLayout(
        f"Contributions to the {wording.quantity(explanation.output)}",
        entries,
        (reach.min(), reach.max()),
        _caption(explanation),
        narrow=narrow,
        among=list(phi),
    )
    colours = [RAISES if step > 0 else LOWERS if step < 0 else RULE for step in steps]
    layout.bars(levels[:-1], levels[1:], colours, first=1)
    layout.error_bars(levels[1:], errors, first=1)
    if not narrow:  # there, they would run through the names
        joints = zip(layout.x(levels), layout.middles, layout.middles[1:], strict=False)
        layout.lines([[(x, upper), (x, lower)] for x, upper, lower in joints], RULE)
    ends = layout.middles[[0, len(steps) + 1]]
    layout.sheet.axes.plot(layout.x([0.0, end]), ends, "o", color=INK, ms=7)
    if cutoff is not None:
        x, y = float(layout.x(reach[-1])), layout.middles[-1]
        top = y - 8 if narrow else layout.middles[0]
        layout.sheet.axes.plot([x, x], [top, y + 8], "--", color=INK, linewidth=1)
    return layout.sheet.figure


def _cutoff(explanation: Explanation) -> float | None:
    """The decision rule's cutoff in the chart's unit, where it has a place there."""
    measure, output, cutoff = explanation.decision_output, explanation.output, explanation.cutoff
    if measure is None or cutoff is None:
        return None
    if measure == output:
        return cutoff
    if measure.scale == "probability" and output.unit == "log-odds" and 0 < cutoff < 1:
        log_odds = math.log(cutoff / (1 - cutoff))
        return log_odds if measure.target == output.target else -log_odds
    return None


def _totals(explanation: Explanation) -> tuple[Entry, Entry]:
    base, prediction = wording.told_apart(explanation.base_value, explanation.prediction)
    chance = "for this row"
    if explanation.probability is not None:
        chance = f"a probability of {wording.percent(explanation.probability)}"
    return (
        Entry("Base value", "the background's average", base, is_total=True),
        Entry("Prediction", chance, prediction, is_total=True),
    )


def _caption(explanation: Explanation) -> list[str]:
    caption = wording.caption(explanation.model, explanation.background, explanation.explainer)
    if explanation.sampling_error:
        caption[0] += " ± is one standard error."
    if outcome := wording.outcome(explanation):
        caption.append(outcome)
    if explanation.repeat_of:
        caption.append("A repeat of an earlier request: not the decision as issued.")
    if explanation.derived_from:
        caption.append("Recomputed from an earlier record: not the decision as issued.")
    return caption
