"""The values that each changeable feature of a row may take, and what each costs."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from whyphi.explain.background.rows import Background
from whyphi.explain.background.summaries import weighted_median
from whyphi.explain.decision import listed_codes
from whyphi.schemas.decisions import Changeable
from whyphi.schemas.errors import invalid_field
from whyphi.schemas.signature import Feature, Signature
from whyphi.shapley.arrays import Floats
from whyphi.tables.fields import LARGEST, Reading
from whyphi.tables.rows import Rows

_MAX_DECIMALS = 12  # numbers with more are taken for continuous
_MAX_STEPS = 2.0**48  # finer steps than this share of the range are lost in a float's rounding


@dataclass(frozen=True)
class Move:
    """Where one feature may go: to a listed value, or else in steps between `low` and `high`."""

    column: int
    present: float
    spread: float | None  # None for labels, where any change costs 1
    listed: Floats | None = None  # ascending
    low: float = -math.inf
    high: float = math.inf
    step: float = 0.0
    decimals: int | None = None  # to round to, so that 0.1 + 0.2 is 0.3

    def cost(self, values: Floats) -> Floats:
        if self.spread is None:
            return np.not_equal(values, self.present).astype(float)
        return np.abs(values - self.present) / self.spread

    @property
    def count(self) -> float:
        """How many values the feature may take. The present one may be among them."""
        if self.listed is not None:
            return len(self.listed)
        if self.low >= self.high:
            return self.low == self.high
        return round((self.high - self.low) / self.step) + 1 if self.step else math.inf

    def values(self) -> Floats:
        """Every other value that it may take, ascending. `count` must be finite."""
        values = self.listed
        if values is None:
            values = self.nearest(self.low + self.step * np.arange(self.count))
        return np.setdiff1d(values, self.present)

    def within(self, low: float, high: float) -> "Move":
        """The same move, in a narrower range."""
        if self.listed is not None:
            return replace(self, listed=self.listed[(self.listed >= low) & (self.listed <= high)])
        ends = np.array([max(low, self.low), min(high, self.high)])
        return replace(self, low=float(self.at_least(ends)[0]), high=float(self.at_most(ends)[1]))

    def nearest(self, values: Floats) -> Floats:
        """The closest values that it may take."""
        if self.listed is not None:
            return self.listed[np.searchsorted((self.listed[1:] + self.listed[:-1]) / 2, values)]
        if self.step:
            values = self._after(np.rint((values - self.present) / self.step))
        return values.clip(self.low, self.high)

    def at_least(self, values: Floats) -> Floats:
        """Each value, rounded up to a whole number of steps from the present one."""
        if not self.step:
            return values
        steps = np.rint((values - self.present) / self.step)
        return self._after(steps + (self._after(steps) < values))

    def at_most(self, values: Floats) -> Floats:
        if not self.step:
            return values
        steps = np.rint((values - self.present) / self.step)
        return self._after(steps - (self._after(steps) > values))

    def _after(self, steps: Floats) -> Floats:
        values = self.present + steps * self.step
        rounded = values if self.decimals is None else values.round(self.decimals) + 0.0
        return np.where(steps == 0, self.present, rounded)


class Defaults(NamedTuple):
    """What a background says about one number."""

    low: float
    high: float
    step: float
    spread: float


def defaults_of(background: Background, column: int, gap: float | str | None) -> Defaults:
    """The range, step and spread that the background suggests for changing a numeric feature.

    `gap` is a number that the model takes for a missing value, if there is one.
    """
    values, (low, high) = background.rows.values[:, column], background.bounds[:, column]
    is_known = np.isfinite(values) & (values != gap)
    values, weights = values[is_known], background.weights[is_known]
    if not len(values):
        return Defaults(math.nan, math.nan, 0.0, 1.0)
    low = values.min() if low in (gap, -math.inf) else low
    high = values.max() if high in (gap, math.inf) else high
    decimals = _decimals(values)
    if background.source_rows > len(background.weights):
        # A summary's means have more decimals than its data. These three are from before it.
        median = background.typical[column]
        kept = _decimals(np.array([low, high, 2 * median if isinstance(median, float) else 0]))
        decimals = kept if kept == 0 or decimals is None else decimals
    shares = weights / weights.sum()
    deviation = weighted_median(np.abs(values - weighted_median(values, shares)), shares)
    spread = deviation or _quartile_range(values, weights) or high - low or 1.0
    return Defaults(low, high, 0.0 if decimals is None else 1 / 10**decimals, float(spread))


def number_move(
    feature: Feature, column: int, present: float, allowed: Changeable, defaults: Defaults
) -> Move:
    if allowed.categories:
        listed = listed_codes(feature, allowed.categories, Reading({}))
        move = Move(column, present, defaults.spread, listed)
    else:
        low = defaults.low if allowed.min is None else max(allowed.min, -LARGEST)
        high = defaults.high if allowed.max is None else min(allowed.max, LARGEST)
        if math.isnan(low) or math.isnan(high):
            message = "The background has no value of it, so give its `min` and `max`."
            raise invalid_field(f"changeable.{feature.name}", message)
        step = defaults.step if allowed.step is None else allowed.step
        largest = max(abs(low), abs(high), abs(present))
        step = step if largest < step * _MAX_STEPS else 0.0
        decimals = _decimals(np.array([present, step]), exactly=True)
        if decimals is not None and largest * 10**decimals > _MAX_STEPS:
            decimals = None
        move = Move(column, present, defaults.spread, None, low, high, step, decimals)
    return move.within(
        present if allowed.direction == "up" else -math.inf,
        present if allowed.direction == "down" else math.inf,
    )


def label_move(
    signature: Signature, column: int, row: Rows, allowed: Changeable, background: Background
) -> tuple[Move, Rows]:
    """Return how a category may change, and the row with any new labels added to its `unseen`."""
    feature = signature.features[column]
    if allowed.categories:
        reading = Reading({label: place for place, label in enumerate(row.unseen)})
        codes = listed_codes(feature, allowed.categories, reading)
        row = row._replace(unseen=(*row.unseen, *reading.added))
    elif feature.categories:
        codes = np.arange(float(len(feature.categories)))
    else:
        codes = np.unique(background.rows.values[:, column])
    return Move(column, float(row.values[0, column]), None, codes[~np.isnan(codes)]), row


def _decimals(values: Floats, *, exactly: bool = False) -> int | None:
    """The fewest decimals that write every value, unless `exactly` as float32 may have held it."""
    with np.errstate(over="ignore"):
        is_narrow = not exactly and (values.astype(np.float32) == values).all()
        for decimals in range(_MAX_DECIMALS + 1):
            rounded = values.round(decimals)
            if is_narrow:
                rounded = rounded.astype(np.float32)
            # Arithmetic leaves such values as 0.1 + 0.2 in data.
            if np.allclose(rounded, values, rtol=0 if exactly else 1e-15, atol=0):
                return decimals
    return None


def _quartile_range(values: Floats, weights: Floats) -> float:
    """With equal weights, the quartiles are numpy's."""
    order = np.argsort(values, kind="stable")
    ranks = np.cumsum(weights[order]) - weights[order] / 2
    quartiles = np.interp(ranks[0] + np.array([0.25, 0.75]) * np.ptp(ranks), ranks, values[order])
    width = float(quartiles[1] - quartiles[0])
    return width if width > 1e-9 * np.ptp(values) else 0.0
