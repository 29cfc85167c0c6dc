"""Pairs of players: a model's as a heat map, and a feature's strongest partner as colours."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.typing import ColorType
from numpy.typing import NDArray

from whyphi.plots import wording
from whyphi.plots.beeswarm import VALUE_COLOURS, ranks
from whyphi.plots.importance import overview_caption
from whyphi.plots.sheet import INK, MARGIN, NORMAL, RULE, SMALL, Sheet, distinct_labels, text_width
from whyphi.schemas.base import Cell
from whyphi.schemas.importance import ModelImportance

KEY_HEIGHT = 40

_HEAT = LinearSegmentedColormap.from_list("heat", ["#f6f7f9", "#fbd9a5", "#ee8a3c"])
_CATEGORY_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")  # Okabe and Ito's
_TOP, _LINE = 28, 28
_NAME_WIDTH = {False: 170, True: 90}


def heat_map(
    importance: ModelImportance,
    players: Sequence[str],
    strengths: NDArray[np.float64],
    *,
    narrow: bool = False,
) -> Figure:
    """`strengths` is the mean |index| (players, players). As many of the first as fit are shown.

    It is a triangle, in which a name stands at the end of its line and the top of its column.
    """
    title = f"Mean size of interactions in the {wording.quantity(importance.output)}"
    if not strengths.any():
        sheet = Sheet(48, overview_caption(importance), narrow=narrow)
        sheet.text(MARGIN, 15, title, max_width=sheet.right - MARGIN, quiet=True)
        sheet.text(MARGIN, 40, "No two features interact on this scale.")
        return sheet.figure
    # Every cell has the decimals that give the largest two or three digits.
    top = strengths.max()
    shown = np.round(strengths, 1 - int(np.floor(np.log10(top / 2))))
    labels = [[wording.trimmed(wording.number(each)) for each in line] for line in shown.tolist()]
    width = 6 + max(text_width(label, SMALL) for line in labels for label in line)
    room = Sheet.width_of(narrow) - 2 * MARGIN - _NAME_WIDTH[narrow]
    count = min(len(players), int(room // width) + 1)
    width = min(room / (count - 1), 2 * width)

    caption = overview_caption(importance)
    if count < len(importance.importance):
        caption[0] += f" The {count} players in the strongest pairs are shown."
    sheet = Sheet(_TOP + count * _LINE, caption, narrow=narrow)
    sheet.text(MARGIN, 15, title, max_width=sheet.right - MARGIN, quiet=True)
    rooms = {name: sheet.right - MARGIN - 5 - at * width for at, name in enumerate(players[:count])}
    for line, name in enumerate(distinct_labels(rooms, NORMAL, importance.importance).values()):
        y, end = _TOP + line * _LINE, MARGIN + line * width
        sheet.text(end + 5, y + 19, name)
        for column in range(line):
            x, colour = MARGIN + column * width, _HEAT(strengths[line, column] / top)
            sheet.axes.add_patch(Rectangle((x, y), width - 1.5, _LINE - 1.5, color=colour, lw=0))
            label = labels[line][column]
            sheet.axes.text(x + width / 2, y + 17.5, label, color=INK, size=SMALL, ha="center")
    return sheet.figure


def has_order(cells: Sequence[Cell]) -> bool:
    """Whether a column of numbers belongs on an axis. Gaps and booleans alone do not."""
    return any(isinstance(cell, int | float) and not isinstance(cell, bool) for cell in cells)


class Partner(NamedTuple):
    """The feature that interacts most with the one in a chart, and its value in each row."""

    name: str
    cells: Sequence[Cell]
    is_number: bool

    @property
    def title(self) -> str:
        return f"Colour: {self.name}, its strongest partner"

    def paint(self, sheet: Sheet, top: float) -> NDArray[np.float64]:
        """Draw a key of `KEY_HEIGHT` points from `top`, and return each row's colour (rows, 4)."""
        key: list[tuple[str, ColorType]]
        if self.is_number and has_order(self.cells):
            values = np.array(self.cells, dtype=float)
            colours = VALUE_COLOURS(ranks(values))
            shades = {"low": 0.0, "middle": 0.5, "high": 1.0}
            shades |= {"missing": np.nan} if np.isnan(values).any() else {}
            key = [(label, VALUE_COLOURS(shade)) for label, shade in shades.items()]
        else:
            common = [cell for cell, _ in Counter(self.cells).most_common()]
            colour_of = dict(zip(common, _CATEGORY_COLOURS, strict=False))
            colours = to_rgba_array([colour_of.get(cell, RULE) for cell in self.cells])
            key = [(wording.cell(cell), colour) for cell, colour in colour_of.items()]
            key += [("others", RULE)] * (len(common) > len(colour_of))
        sheet.text(MARGIN, top + 16, self.title, max_width=sheet.right - MARGIN, quiet=True)
        x, room = MARGIN + 4.0, sheet.right / len(key) - 20
        names = [name for name, _ in key]
        labels = distinct_labels(dict.fromkeys(names, room), SMALL, names)
        for name, colour in key:
            sheet.axes.plot(x, top + 29, "o", color=colour, ms=6)
            sheet.text(x + 7, top + 33, labels[name], quiet=True)
            x += text_width(labels[name], SMALL) + 20
        return np.asarray(colours)
