"""Every row's contribution from each player, coloured by the feature's value."""

from collections.abc import Mapping

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from numpy.typing import NDArray

from whyphi.plots import wording
from whyphi.plots.bar_layout import MOST_PLAYERS, BarLayout, Entry
from whyphi.plots.importance import overview_caption
from whyphi.plots.sheet import MARGIN, RULE, SMALL, text_width
from whyphi.schemas.importance import ModelImportance

Column = NDArray[np.float64]

# From light to dark, so that the order survives colour blindness and a grey print.
VALUE_COLOURS = LinearSegmentedColormap.from_list(
    "value", ["#f0b429", "#2a9d8f", "#2b2d7a"]
).with_extremes(bad=RULE)
_KEY = {"low value": 0.0, "middle": 0.5, "high": 1.0, "missing or no order": np.nan}
_DOT = 3.6


def beeswarm(
    importance: ModelImportance,
    phi: Mapping[str, Column],
    numbers: Mapping[str, Column],
    *,
    narrow: bool = False,
) -> Figure:
    """`phi` has a (rows,) column for each player, and `numbers` for those that are one number."""
    players = list(importance.importance)[:MOST_PLAYERS]
    values = np.array([phi[player] for player in players])
    low, high = min(values.min(), 0.0), max(values.max(), 0.0)
    layout = BarLayout(
        f"Each row's contribution to the {wording.quantity(importance.output)}",
        [Entry(player) for player in players],
        (low, high),
        overview_caption(importance, len(players)),
        narrow=narrow,
        among=importance.importance,
        thickness=28,
        footer=44,
    )
    across = layout.x(values)
    down = layout.middles[:, None] + [_spread(line, layout.thickness / 2) for line in across]
    unordered = np.full(values.shape[1], np.nan)
    shades = np.concatenate([ranks(numbers.get(player, unordered)) for player in players])
    layout.sheet.axes.scatter(
        across.ravel(),
        down.ravel(),
        _DOT**2,
        VALUE_COLOURS(shades),
        lw=0,
        zorder=2,
        rasterized=True,
    )
    layout.zero_line()
    layout.axis()
    _key(layout)
    return layout.sheet.figure


def _spread(across: Column, reach: float) -> Column:
    """Dots that would overlap step up and down in turn, within `reach` points."""
    bins = np.round(across / _DOT)
    order = np.argsort(bins, kind="stable")
    places = np.empty(len(bins))
    places[order] = np.arange(len(bins)) - np.searchsorted(bins[order], bins[order])
    steps = np.ceil(places / 2) * (-1) ** places
    offsets: Column = steps * min(0.7 * _DOT, reach / max(np.abs(steps).max(), 1))
    return offsets


def ranks(values: Column) -> Column:
    """From 0 to 1, so that one outlier doesn't take the whole scale. NaN stays."""
    known = np.sort(values[~np.isnan(values)])
    below, through = np.searchsorted(known, values), np.searchsorted(known, values, "right")
    return np.where(np.isnan(values), np.nan, (below + through - 1) / max(2 * len(known) - 2, 1))


def _key(layout: BarLayout) -> None:
    x, y = MARGIN + 4.0, layout.bottom + 38
    for label, shade in _KEY.items():
        layout.sheet.axes.plot(x, y - 4, "o", color=VALUE_COLOURS(shade), ms=6)
        layout.sheet.text(x + 7, y, label, quiet=True)
        x += text_width(label, SMALL) + 20
