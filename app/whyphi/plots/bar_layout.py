"""The layout of charts that have a line for each player: a name, a mark and a number."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.collections import LineCollection, PolyCollection
from numpy.typing import ArrayLike, NDArray

from whyphi.plots.sheet import (
    FAINT,
    INK,
    MARGIN,
    NORMAL,
    RULE,
    SMALL,
    Sheet,
    distinct_labels,
    text_width,
    ticks,
)

MOST_PLAYERS = 12

_TITLE_HEIGHT = 26
_THINNEST_BAR = 1.5


class Entry(NamedTuple):
    name: str
    detail: str = ""
    amount: str = ""
    is_total: bool = False
    aside: str = ""  # follows the detail, if both fit whole


class BarLayout:
    """Marks stand between name and number, or on a narrow sheet below them.

    Their positions are values within `extent`, and indices of `entries`. `among` has all the names,
    shown or not, from which a shortened name must be told apart.
    """

    def __init__(
        self,
        title: str,
        entries: Sequence[Entry],
        extent: tuple[float, float],
        caption: Sequence[str],
        *,
        narrow: bool,
        among: Collection[str],
        thickness: float | None = None,
        footer: float = 0,
    ) -> None:
        text_height = 38 if any(entry.detail for entry in entries) else 26
        self.thickness = thickness or (10 if narrow else 16)
        pitch = (
            text_height + self.thickness + 6 if narrow else max(text_height, self.thickness + 12)
        )
        self.bottom = _TITLE_HEIGHT + pitch * len(entries)
        self.sheet = sheet = Sheet(self.bottom + footer, caption, narrow=narrow)
        tops = _TITLE_HEIGHT + pitch * np.arange(len(entries), dtype=float)
        self.middles = tops + (pitch - self.thickness / 2 - 6 if narrow else pitch / 2)

        amounts = 14 + 1.1 * max(text_width(entry.amount, NORMAL) for entry in entries)
        max_width = sheet.right - MARGIN - amounts if narrow else _width_of_names(entries)
        self.left = MARGIN + 4 if narrow else MARGIN + max_width + 16
        self.right = sheet.right - (4 if narrow else amounts)
        self._extent = extent

        sheet.text(MARGIN, 15, title, max_width=sheet.right - MARGIN, quiet=True)
        names = distinct_labels({entry.name: max_width for entry in entries}, NORMAL, among)
        for top, middle, entry in zip(tops, self.middles, entries, strict=True):
            baseline = top + 17 if narrow or entry.detail else middle + 4.5
            sheet.text(MARGIN, baseline, names[entry.name], bold=entry.is_total)
            if entry.detail:
                space = sheet.right - MARGIN if narrow else max_width
                # Shortened as one text, the start of a value would run into the end of the aside.
                both = entry.detail + entry.aside
                detail = both if text_width(both, SMALL) <= space else entry.detail
                sheet.text(MARGIN, top + 31, detail, max_width=space, quiet=True)
            baseline = baseline if narrow else middle + 4.5
            sheet.text(sheet.right, baseline, entry.amount, bold=entry.is_total, align="right")
        self.lines([[(MARGIN, y), (sheet.right, y)] for y in (*tops, self.bottom)], FAINT, layer=0)

    def x(self, values: ArrayLike) -> NDArray[np.float64]:
        """Values, as points from the left."""
        low, high = self._extent
        shares = (np.asarray(values, float) - low) / (high - low) if high > low else 0.5
        return np.broadcast_to(self.left + shares * (self.right - self.left), np.shape(values))

    def bars(
        self,
        starts: ArrayLike,
        ends: ArrayLike,
        colours: Sequence[str],
        *,
        first: int = 0,
        shift: float = 0,
        thickness: float | None = None,
        pointed: bool = True,
    ) -> None:
        """One on each line from `first`. A point shows the direction without relying on colour."""
        shapes, half = [], (thickness or self.thickness) / 2
        tip = 0.6 * half if pointed else 0.0
        middles = self.middles[first:] + shift
        for y, start, end in zip(middles, self.x(starts), self.x(ends), strict=False):
            if abs(end - start) < _THINNEST_BAR:
                start, end = end - _THINNEST_BAR / 2, end + _THINNEST_BAR / 2
            shoulder = end - np.clip((end - start) / 3, -tip, tip)
            upper = [(start, y - half), (shoulder, y - half)]
            shapes.append([*upper, (end, y), (shoulder, y + half), (start, y + half)])
        bars = PolyCollection(shapes, facecolors=colours, linewidths=0, zorder=2)
        self.sheet.axes.add_collection(bars, autolim=False)

    def error_bars(
        self, centres: ArrayLike, errors: ArrayLike, *, first: int = 0, shift: float = 0
    ) -> None:
        lows, highs = self.x(np.subtract(centres, errors)), self.x(np.add(centres, errors))
        strokes = []
        for y, low, high in zip(self.middles[first:] + shift, lows, highs, strict=False):
            if high > low:
                strokes += [[(low, y), (high, y)], *([(x, y - 3), (x, y + 3)] for x in (low, high))]
        self.lines(strokes, INK, layer=3)

    def zero_line(self) -> None:
        x, reach = float(self.x(0.0)), self.thickness / 2 + 3
        self.lines([[(x, y - reach), (x, y + reach)] for y in self.middles], RULE)

    def axis(self) -> None:
        """Labels in the footer."""
        for value, label in ticks(*self._extent, self.right - self.left).items():
            x, half = float(self.x(value)), MARGIN + text_width(label, SMALL) / 2
            self.lines([[(x, self.bottom), (x, self.bottom + 4)]], RULE)
            centre = min(max(x, half), self.sheet.width - half)
            self.sheet.text(centre, self.bottom + 17, label, quiet=True, align="center")

    def lines(
        self, strokes: Sequence[Sequence[tuple[float, float]]], colour: str, *, layer: int = 1
    ) -> None:
        """In points."""
        lines = LineCollection(strokes, colors=colour, linewidths=1, zorder=layer)
        self.sheet.axes.add_collection(lines, autolim=False)


def _width_of_names(entries: Sequence[Entry]) -> float:
    widths = (
        max(
            1.16 * text_width(entry.name[:100], NORMAL),
            text_width((entry.detail + entry.aside)[:100], SMALL),
        )
        for entry in entries
    )
    return min(max(widths) + 1, 270)
