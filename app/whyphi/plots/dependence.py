"""One feature's value against its contribution, a dot for each row."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from numpy.typing import NDArray

from whyphi.plots import wording
from whyphi.plots.bar_layout import MOST_PLAYERS, BarLayout, Entry
from whyphi.plots.importance import overview_caption
from whyphi.plots.pairs import KEY_HEIGHT, Partner, has_order
from whyphi.plots.sheet import (
    FAINT,
    MARGIN,
    NORMAL,
    RULE,
    SLATE,
    SMALL,
    Sheet,
    text_width,
    ticks,
    widest,
)
from whyphi.schemas.base import Cell
from whyphi.schemas.importance import ModelImportance
from whyphi.schemas.signature import Feature

Column = NDArray[np.float64]

_TOP, _BOTTOM = 30, 270
_GAPS_WIDTH = 56


def dependence(
    importance: ModelImportance,
    feature: Feature,
    player: str,
    cells: Sequence[Cell],
    phi: Column,
    *,
    partner: Partner | None = None,
    narrow: bool = False,
) -> Figure:
    """`cells` has the feature's values, and `phi` the contributions of the player it is in."""
    title = f"Contribution of {player} to the {wording.quantity(importance.output)}"
    caption = overview_caption(importance)
    # The caption can take several lines, so it holds whatever would be shortened above.
    room = Sheet.width_of(narrow) - 2 * MARGIN
    if partner and text_width(partner.title, SMALL) > room:
        caption.insert(0, f"The colours stand for {partner.name}.")
    if text_width(title, SMALL) > room or text_width(feature.name, NORMAL) > room / 2:
        group = "" if player == feature.name else f", in the group {player}"
        caption.insert(0, f"The feature is {feature.name}{group}.")
    if feature.type != "number" or not has_order(cells):
        return _by_category(title, caption, cells, phi, partner, narrow)

    sheet = Sheet(_BOTTOM + 44 + KEY_HEIGHT * bool(partner), caption, narrow=narrow)
    colours = _colours(partner, sheet, _BOTTOM + 44, len(phi))
    sheet.text(MARGIN, 15, title, max_width=sheet.right - MARGIN, quiet=True)
    values = np.array(cells, dtype=float)
    is_gap = ~np.isfinite(values)
    extent = _padded(np.append(phi, 0.0))
    levels = ticks(*extent)
    left = MARGIN + 10 + widest(levels)
    right = sheet.right - (_GAPS_WIDTH + 8 if is_gap.any() else 0)

    axes = _panel(sheet, left, right, extent, levels)
    _dots(axes, values[~is_gap], phi[~is_gap], colours[~is_gap])
    # The axis is widened by half a label at each end, so that none hangs over its edge.
    low, high = _padded(values[~is_gap])
    spare = min(widest(ticks(low, high)), 0.7 * (right - left))
    width = right - left - spare
    whole = bool(np.all(values[~is_gap] % 1 == 0))
    marks, overhang = ticks(low, high, width, whole=whole), (high - low) * spare / width / 2
    axes.set_xticks(list(marks), list(marks.values()))
    axes.set_yticks(list(levels), list(levels.values()))
    axes.set_xlim(low - overhang, high + overhang)
    sheet.text(
        (left + right) / 2, _BOTTOM + 40, feature.name, max_width=right - left, align="center"
    )
    if is_gap.any():
        gaps = _panel(sheet, right + 8, sheet.right, extent, levels)
        _dots(gaps, _jitter(int(is_gap.sum())), phi[is_gap], colours[is_gap])
        gaps.set(xlim=(-2, 2), yticks=[])
        gaps.set_xticks([0], ["missing" if np.isnan(values[is_gap]).all() else "not finite"])
    return sheet.figure


def _by_category(
    title: str,
    caption: list[str],
    cells: Sequence[Cell],
    phi: Column,
    partner: Partner | None,
    narrow: bool,
) -> Figure:
    counts = Counter(cells).most_common()
    shown, others = wording.split_off_others(counts, MOST_PLAYERS)
    entries = [Entry(wording.cell(cell), amount=wording.counted(n, "row")) for cell, n in shown]
    if rest := [count for _, count in others]:
        entries.append(Entry(f"{len(rest):,} others", amount=wording.counted(sum(rest), "row")))
    line_of = {cell: line for line, (cell, _) in enumerate(shown)}
    lines = [line_of.get(cell, len(shown)) for cell in cells]
    extent = _padded(np.append(phi, 0.0))
    footer = 22 + KEY_HEIGHT * bool(partner)
    layout = BarLayout(
        title,
        entries,
        extent,
        caption,
        narrow=narrow,
        among=[wording.cell(cell) for cell, _ in counts],
        thickness=22,
        footer=footer,
    )
    colours = _colours(partner, layout.sheet, layout.bottom + 22, len(phi))
    down = layout.middles[lines] + _jitter(len(lines)) * layout.thickness / 2
    _dots(layout.sheet.axes, layout.x(phi), down, colours)
    layout.zero_line()
    layout.axis()
    return layout.sheet.figure


def _panel(
    sheet: Sheet, left: float, right: float, extent: tuple[float, float], levels: Iterable[float]
) -> Axes:
    axes = sheet.panel(left, _TOP, right, _BOTTOM)
    axes.set_ylim(*extent)
    for level in levels:
        axes.axhline(level, color=FAINT if level else RULE, linewidth=1, zorder=0)
    return axes


def _colours(partner: Partner | None, sheet: Sheet, top: float, count: int) -> Column:
    return partner.paint(sheet, top) if partner else to_rgba_array([SLATE] * count)


def _dots(axes: Axes, across: Column, down: Column, colours: Column) -> None:
    axes.scatter(across, down, 4.5**2, colours, lw=0, alpha=0.7, zorder=2)


def _jitter(count: int) -> Column:
    return np.random.default_rng(0).uniform(-1, 1, count)


def _padded(values: Column) -> tuple[float, float]:
    """A range with a small margin around the values, even if they are all the same."""
    low, high = values.min(), values.max()
    padding = 0.04 * (high - low) if high - low > 1e-12 * abs(high) else abs(high) / 10 or 1.0
    return low - padding, high + padding
