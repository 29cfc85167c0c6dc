"""Two explanations, player by player."""

import numpy as np
from matplotlib.figure import Figure

from whyphi.plots import wording
from whyphi.plots.bar_layout import MOST_PLAYERS, BarLayout, Entry
from whyphi.plots.sheet import MARGIN, RULE, SLATE
from whyphi.plots.wording import pair_up
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.explanations import Explanation

_SIDES = {"A": (RULE, -5), "B": (SLATE, 5)}


def comparison(one: Explanation, other: Explanation, *, narrow: bool = False) -> Figure:
    """The players that differ most come first."""
    if one.output != other.output:
        raise InvalidInput("These explain different outputs, so they can't share an axis.")
    pairs = pair_up(one, other)
    shown = pairs[:MOST_PLAYERS]
    phi = np.array([(pair.one or 0.0, pair.other or 0.0) for pair in shown]).T
    errors = np.array([(pair.one_error, pair.other_error) for pair in shown]).T
    caption = [
        f"{side}{', recomputed' if each.derived_from else ''}: "
        + " ".join(wording.caption(each.model, each.background, each.explainer))
        for side, each in zip(_SIDES, (one, other), strict=True)
    ]
    if len(pairs) > len(shown):
        caption.insert(0, f"The {len(shown)} of {len(pairs):,} players that differ most.")
    layout = BarLayout(
        f"Contributions to the {wording.quantity(one.output)}, and B {wording.MINUS} A",
        [Entry(pair.player, amount=pair.worded_change()) for pair in shown],
        (min(0.0, (phi - errors).min()), max(0.0, (phi + errors).max())),
        caption,
        narrow=narrow,
        among=[pair.player for pair in pairs],
        thickness=20,
        footer=22,
    )
    for index, (side, (colour, shift)) in enumerate(_SIDES.items()):
        colours = [colour] * len(shown)
        layout.bars(np.zeros(len(shown)), phi[index], colours, shift=shift, thickness=9)
        layout.error_bars(phi[index], errors[index], shift=shift)
        x = MARGIN + 5 + 44 * index
        layout.sheet.axes.plot(x, layout.bottom + 15, "s", color=colour, ms=9)
        layout.sheet.text(x + 10, layout.bottom + 19, side, quiet=True)
    layout.zero_line()
    return layout.sheet.figure
