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
    ranked = wording.by_size(explanation.phi)
    shown = ranked if len(ranked) <= MOST_PLAYERS + 1 else ranked[:MOST_PLAYERS]
    steps = [explanation.phi[player] for player in shown]
    errors = [(explanation.sampling_error or {}).get(player, 0.0) for player in shown]
    entries = [
        Entry(
            player,
            wording.player_value(player, explanation.values, typical or {}, groups or {}),
            wording.with_error(wording.signed(step), error),
        )
        for player, step, error in zip(shown, steps, errors, strict=True)
    ]
    if rest := ranked[len(shown) :]:
        # The errors of the parts are not independent, so that of their sum is not known.
        steps.append(math.fsum(explanation.phi[player] for player in rest))
        errors.append(0.0)
        largest = wording.number(abs(explanation.phi[rest[0]]))
        detail = f"together; none larger than {largest}"
        entries.append(Entry(f"{len(rest):,} others", detail, wording.signed(steps[-1])))

    # From the base value, so that small steps on a large output keep their precision.
    levels = np.cumsum([0.0, *steps])
    end = explanation.prediction - explanation.base_value
    reach = np.concatenate([[0.0, end], levels[1:] - errors, levels[1:] + errors])
    first, last = _totals(explanation)
    layout = BarLayout(
        f"Contributions to the {wording.quantity(explanation.output)}",
        [first, *entries, last],
        (reach.min(), reach.max()),
        _caption(explanation),
        narrow=narrow,
    )
    colours = [RAISES if step > 0 else LOWERS if step < 0 else RULE for step in steps]
    layout.bars(levels[:-1], levels[1:], colours, first=1)
    layout.error_bars(levels[1:], errors, first=1)
    if not narrow:  # there, they would run through the names
        joints = zip(layout.x(levels), layout.middles, layout.middles[1:], strict=False)
        layout.lines([[(x, upper), (x, lower)] for x, upper, lower in joints], RULE)
    layout.sheet.axes.plot(layout.x([0.0, end]), layout.middles[[0, -1]], "o", color=INK, ms=7)
    return layout.sheet.figure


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
    if explanation.derived_from:
        caption.append("Recomputed from an earlier record: not the decision as issued.")
    return caption
