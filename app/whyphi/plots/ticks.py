"""Round numbers for an axis."""

from matplotlib.ticker import MaxNLocator

from whyphi.plots import wording
from whyphi.plots.sheet import SMALL, text_width

_GAP = 28  # points between labels


def ticks(low: float, high: float, width: float | None = None) -> dict[float, str]:
    """Those from `low` to `high`, with labels that fit side by side in `width` points."""
    if high - low <= 1e-12 * abs(high):
        return {low: wording.trimmed(wording.number(low, 6))}
    for most in range(7, 1, -1):
        values = MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(low, high)
        digits = wording.digits_between(values[0], values[1])
        labels = {
            float(value): wording.trimmed(wording.number(value, digits))
            for value in values
            if low <= value <= high
        }
        spacing = (values[1] - values[0]) / (high - low)
        if width is None or widest(labels) + _GAP <= spacing * width:
            return labels
    return dict([min(labels.items(), key=lambda tick: abs(tick[0]))])


def widest(labels: dict[float, str]) -> float:
    return max(text_width(label, SMALL) for label in labels.values())
