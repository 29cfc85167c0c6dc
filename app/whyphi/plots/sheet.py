"""What every chart is drawn on.

Everything is placed by arithmetic, in points from the top left: matplotlib's layout engines would
take several times as long as the drawing, and don't shorten a name that is too long.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Literal

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import MaxNLocator

from whyphi.plots import wording

# Okabe and Ito's vermilion and blue, which differ under every common kind of colour blindness.
RAISES, LOWERS = "#d55e00", "#0072b2"
SLATE = "#4f6d8f"  # for marks that have no direction
INK, QUIET, RULE, FAINT = "#1c2430", "#5b6675", "#a9b2be", "#e6e9ee"

MARGIN = 4
SMALL, NORMAL = 11, 13
_WIDE, _NARROW = 660, 320
_CAPTION_LEADING = 15
_MOST_LINES_PER_SENTENCE = 4
_GAP = 28  # points between labels
_MOST_FORKS = 2  # places in the middle of a name that are kept because others differ there


class Sheet:
    """A figure whose content is `height` points tall, with a caption below."""

    def __init__(self, height: float, caption: Sequence[str], *, narrow: bool) -> None:
        self.width = self.width_of(narrow)
        self.right = self.width - MARGIN
        lines = [line for text in caption for line in _wrapped(text, self.right - MARGIN)]
        self.height = height + 14 + _CAPTION_LEADING * len(lines)
        self.figure = Figure((self.width / 72, self.height / 72), facecolor="white")
        self.figure.set_layout_engine("none")
        self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, self.width), ylim=(self.height, 0))
        self.axes.set_axis_off()
        for index, line in enumerate(lines):
            self.text(MARGIN, height + 20 + index * _CAPTION_LEADING, line, quiet=True)

    @staticmethod
    def width_of(narrow: bool) -> int:
        return _NARROW if narrow else _WIDE

    def text(
        self,
        x: float,
        baseline: float,
        text: str,
        *,
        max_width: float | None = None,
        quiet: bool = False,
        bold: bool = False,
        align: Literal["left", "center", "right"] = "left",
    ) -> None:
        """Always literal, and on one line, shortened to `max_width` points if need be."""
        size = SMALL if quiet else NORMAL
        self.axes.text(
            x,
            baseline,
            shortened(text, (max_width or self.width) / (1.15 if bold else 1), size),
            color=QUIET if quiet else INK,
            fontsize=size,
            fontfamily="sans-serif",
            fontweight="bold" if bold else "normal",
            horizontalalignment=align,
            parse_math=False,
            usetex=False,
        )

    def panel(self, left: float, top: float, right: float, bottom: float) -> Axes:
        """Axes with their own data coordinates, in the charts' style."""
        width, height = (right - left) / self.width, (bottom - top) / self.height
        axes = self.figure.add_axes((left / self.width, 1 - bottom / self.height, width, height))
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0, pad=6, labelsize=SMALL, labelcolor=QUIET)
        axes.set_axisbelow(True)
        axes.patch.set_visible(False)
        return axes


def text_width(text: str, size: float) -> float:
    return size * sum(map(_advance, text))


def shortened(text: str, max_width: float, size: float) -> str:
    """The middle goes, since long names tend to differ at their ends."""
    text = _printable(text if len(text) <= 600 else text[:300] + text[-300:])
    if text_width(text, size) <= max_width:
        return text
    max_width -= text_width("…", size)
    head, tail = _fitting(text, 0.6 * max_width, size), _fitting(text[::-1], 0.4 * max_width, size)
    return f"{text[:head]}…{text[len(text) - tail :]}"


def distinct_labels(
    widths: Mapping[str, float], size: float, among: Collection[str]
) -> dict[str, str]:
    """A label for each name in `widths` that fits its width, and that no name `among` shares.

    A name keeps the places where it differs from those that start and end as it does. If even that
    leaves two labels alike, they are numbered.
    """
    labels = {name: _label(name, width, size, among) for name, width in widths.items()}
    counts = Counter(labels.values())
    for place, name in enumerate(sorted(name for name in labels if counts[labels[name]] > 1), 1):
        mark = f" ({place})"
        labels[name] = shortened(name, widths[name] - text_width(mark, size), size) + mark
    return labels


def _label(name: str, max_width: float, size: float, among: Collection[str]) -> str:
    label, text = shortened(name, max_width, size), _printable(name)
    if label == text:
        return label
    room = max_width - (_MOST_FORKS + 1) * text_width("…", size)
    head = _fitting(text, 0.25 * room, size)
    tail = len(text) - _fitting(text[::-1], 0.2 * room, size)
    start, end = name[:head], name[tail:]
    rivals = [each for each in among if each.startswith(start) and each.endswith(end)]
    forks = sorted({_first_difference(name, each) for each in rivals if each != name})
    if not (forks := forks[-_MOST_FORKS:]):
        return label
    kept, share = {*range(head), *range(tail, len(text))}, 0.55 * room / len(forks)
    for fork in forks:
        first = fork - _fitting(text[:fork][::-1], 0.35 * share, size)
        kept.update(range(first, first + _fitting(text[first:], share, size)))
    return "".join(
        character if place in kept else "…"
        for place, character in enumerate(text)
        if place in kept or place - 1 in kept
    )


def _first_difference(one: str, other: str) -> int:
    places = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(places, min(len(one), len(other)))


def _wrapped(text: str, max_width: float) -> list[str]:
    lines: list[str] = []
    rest = _printable(text)
    while len(lines) < _MOST_LINES_PER_SENTENCE - 1 and text_width(rest, SMALL) > max_width:
        fitting = _fitting(rest, max_width, SMALL)
        end = rest.rfind(" ", 0, fitting + 1) + 1 or fitting
        lines.append(rest[:end].rstrip())
        rest = rest[end:]
    return [*lines, shortened(rest, max_width, SMALL)]


def _fitting(text: str, max_width: float, size: float) -> int:
    """How many of the first characters fit."""
    return bisect_right(list(accumulate(map(_advance, text))), max_width / size)


def _printable(text: str) -> str:
    # XML can't hold control characters at all, and the bidirectional ones reorder their neighbours.
    return "".join(character if character.isprintable() else " " for character in text)


@lru_cache(maxsize=4096)
def _advance(character: str) -> float:
    """In ems of DejaVu Sans, which is wider than any font that a browser puts in its place."""
    font = get_font(findfont(FontProperties(family=["DejaVu Sans"])))
    if not font.get_char_index(ord(character)):
        return 1.1
    font.set_size(100, 72)
    return font.load_char(ord(character)).linearHoriAdvance / 2**16 / 100


def ticks(
    low: float, high: float, width: float | None = None, *, whole: bool = False
) -> dict[float, str]:
    """Round numbers from `low` to `high`, with labels that fit side by side in `width` points.

    With `whole` they are whole numbers, and those of four digits are written as years are.
    """

    def label(value: float, digits: int) -> str:
        text = wording.trimmed(wording.number(value, digits))
        return text.replace(",", "") if whole and max(-low, high) < 10_000 else text

    if high - low <= 1e-12 * abs(high):
        return {low: label(low, 6)}
    ends: dict[float, str] = {}
    for most in range(7, 1, -1):
        values = MaxNLocator(
            most, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1 if whole else 2
        ).tick_values(low, high)
        digits = wording.digits_between(values[0], values[1])
        labels = {float(value): label(value, digits) for value in values if low <= value <= high}
        spacing = (values[1] - values[0]) / (high - low)
        if width is None or widest(labels) + _GAP <= spacing * width:
            return labels if len(labels) > 1 else ends or labels
        # One label alone gives no scale, so the outermost two are kept in case it comes to that.
        if len(labels) > 1 and widest(labels) + _GAP <= (len(labels) - 1) * spacing * width:
            ends = {value: labels[value] for value in (min(labels), max(labels))}
    return ends or dict([min(labels.items(), key=lambda tick: abs(tick[0]))])


def widest(labels: dict[float, str]) -> float:
    return max(text_width(label, SMALL) for label in labels.values())
