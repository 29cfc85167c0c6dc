"""One feature's value against its contribution, a dot for each row."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from whyphi.plots import wording
from whyphi.plots.importance import overview_caption
from whyphi.plots.ledger import MOST_PLAYERS, Entry, Ledger
from whyphi.plots.sheet import FAINT, MARGIN, RULE, SLATE, SMALL, Sheet, text_width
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
    narrow: bool = False,
) -> Figure:
    """`cells` has the feature's values, and `phi` the contributions of the player it is in."""
    heading = f"Contribution of {player} to the {wording.quantity(importance.output)}"
    caption = overview_caption(importance)
    if feature.type != "number" or all(cell is None for cell in cells):
        return _by_category(heading, caption, cells, phi, narrow)

    sheet = Sheet(_BOTTOM + 44, caption, narrow=narrow)
    sheet.text(MARGIN, 15, heading, room=sheet.right - MARGIN, quiet=True)
    values = np.array(cells, dtype=float)
    is_gap = np.isnan(values)
    levels = _ticks(np.append(phi, 0.0), 5)
    left = MARGIN + 10 + max(text_width(label, SMALL) for label in levels.values())
    right = sheet.right - (_GAPS_WIDTH + 8 if is_gap.any() else 0)

    axes = _panel(sheet, left, right, levels)
    _dots(axes, values[~is_gap], phi[~is_gap])
    marks = _ticks(values[~is_gap], 6)
    widest = max(text_width(label, SMALL) for label in marks.values())
    # Room for the outer labels, and only as many as fit side by side.
    margin = min(0.3, 0.55 * widest / (right - left))
    span = max(marks) - min(marks)
    axes.set_xlim(min(marks) - span * margin * 1.5, max(marks) + span * margin * 1.5)
    fitting = max(int((right - left) / (1 + 3 * margin) / (widest + 12)), 1)
    stride = -(-(len(marks) - 1) // fitting)
    axes.set_xticks(list(marks)[::stride], list(marks.values())[::stride])
    axes.set_yticks(list(levels), list(levels.values()))
    sheet.text((left + right) / 2, _BOTTOM + 40, feature.name, room=right - left, align="center")
    if is_gap.any():
        gaps = _panel(sheet, right + 8, sheet.right, levels)
        _dots(gaps, _jitter(int(is_gap.sum())), phi[is_gap])
        gaps.set(xlim=(-2, 2), yticks=[])
        gaps.set_xticks([0], ["missing"])
    return sheet.figure


def _by_category(
    heading: str, caption: list[str], cells: Sequence[Cell], phi: Column, narrow: bool
) -> Figure:
    counts = Counter(cells).most_common()
    shown = counts if len(counts) <= MOST_PLAYERS + 1 else counts[:MOST_PLAYERS]
    entries = [Entry(wording.cell(cell), amount=wording.counted(n, "row")) for cell, n in shown]
    if rest := [count for _, count in counts[len(shown) :]]:
        entries.append(Entry(f"{len(rest):,} others", amount=wording.counted(sum(rest), "row")))
    line_of = {cell: line for line, (cell, _) in enumerate(shown)}
    lines = [line_of.get(cell, len(shown)) for cell in cells]
    ticks = _ticks(np.append(phi, 0.0), 3 if narrow else 4)
    extent = (min(ticks), max(ticks))
    ledger = Ledger(heading, entries, extent, caption, narrow=narrow, thickness=22, footer=22)
    down = ledger.middles[lines] + _jitter(len(lines)) * ledger.thickness / 2
    _dots(ledger.sheet.axes, ledger.x(phi), down)
    ledger.zero_line()
    for tick in ticks:
        ledger.tick(tick)
    return ledger.sheet.figure


def _panel(sheet: Sheet, left: float, right: float, levels: dict[float, str]) -> Axes:
    axes = sheet.panel(left, _TOP, right, _BOTTOM)
    margin = 0.03 * (max(levels) - min(levels))
    axes.set_ylim(min(levels) - margin, max(levels) + margin)
    for level in levels:
        axes.axhline(level, color=FAINT if level else RULE, linewidth=1, zorder=0)
    return axes


def _dots(axes: Axes, across: Column, down: Column) -> None:
    axes.plot(across, down, "o", color=SLATE, ms=4.5, mew=0, alpha=0.55)


def _jitter(count: int) -> Column:
    return np.random.default_rng(0).uniform(-1, 1, count)


def _ticks(values: Column, most: int) -> dict[float, str]:
    """At least two round numbers that span the values, each with its label."""
    low, high = values.min(), values.max()
    if high - low <= 1e-12 * abs(high):
        reach = abs(high) / 10 or 1.0
        low, high = low - reach, high + reach
    ticks = [float(tick) for tick in MaxNLocator(most).tick_values(low, high)]
    digits = wording.digits_between(ticks[0], ticks[1])
    return {tick: wording.cell(tick, digits) for tick in ticks}
