"""Cuts a number's line into pieces on which a model's encoder and trees hold no surprise.

Within a piece, every encoded column is monotone and every split of every tree goes one way. That
is what lets a proof cover a continuous range, or millions of steps, from the ends of each piece.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from whyphi.models import encoders
from whyphi.models.encoders import Step, Steps
from whyphi.shapley.arrays import Flags, Floats
from whyphi.shapley.forest import LEAF, Forest
from whyphi.tables.fields import LARGEST

_MAX_PIECES = 500_000
_TURNING_AT_ZERO = ("square", "absolute", "reciprocal", "power")
_STRAIGHT = ("add", "subtract", "multiply", "divide", "negative", "absolute", "float32")
_SIGN_BIT = np.int64(-(2**63))


class Trace:
    """Sends values of one feature through a portable encoder, and notes where each step puts them.

    Two values with equal `zones` have no jump or turn of any step between them.
    """

    def __init__(self, encoder: Steps, row: Floats, feature: int, values: Floats) -> None:
        self.zones: list[Any] = []
        self.is_refused: Flags = np.zeros(len(values), bool)  # the encoder would raise
        self.is_understood = True
        self.is_straight = True  # every step is linear between its jumps
        rows = row[None].repeat(len(values), axis=0)
        rows[:, feature] = values
        with np.errstate(all="ignore"):
            encoded, _ = self._apply(encoder.steps, rows, np.arange(len(row)) == feature)
        self.columns = encoded[:, encoder.sources == feature]

    def _apply(self, steps: Sequence[Step], values: Floats, own: Flags) -> tuple[Floats, Flags]:
        """`own` marks the columns that come from the feature. The others' values don't matter."""
        for step in steps:
            if isinstance(step, encoders.Select):
                values, own = step.apply(values), own[step.columns]
            elif isinstance(step, encoders.Branches):
                values, own = self._branches(step, values, own)
            elif own.any():
                self.zones += [np.isnan(values[:, own]), self._zones(step, values, own)]
                values = self._step(step, values, own)
                own = own.repeat(values.shape[1] // len(own))
            if not own.any():
                break
        return values, own

    def _branches(
        self, step: encoders.Branches, values: Floats, own: Flags
    ) -> tuple[Floats, Flags]:
        width = sum(len(branch.positions) for branch in step.branches)
        joined, joined_own = np.zeros((len(values), width), order="F"), np.zeros(width, bool)
        for branch in step.branches:
            part, part_own = self._apply(branch.steps, values, own)
            if part_own.any():
                joined[:, branch.positions], joined_own[branch.positions] = part, part_own
        return joined, joined_own

    def _step(self, step: Step, values: Floats, own: Flags) -> Floats:
        if isinstance(step, encoders.Within):
            is_inside = (values >= step.low) & (values <= step.high)
            is_accepted = is_inside | (np.isnan(values) & step.allows_missing)
            self.is_refused |= ~is_accepted[:, own].all(axis=1)
            return values
        if isinstance(step, encoders.OffsetTerm):
            term = np.log(values) if step.transform == "log" else values
            self.is_refused |= ~np.isfinite(term[:, 0])
            return term
        return step.apply(values)

    def _zones(self, step: Step, values: Floats, own: Flags) -> Any:
        zones: Any = np.zeros(values.shape, np.int8)
        match step:
            case encoders.AsMissing() | encoders.Within():
                zones = zones + (values >= step.low) + (values > step.high)
            case encoders.Replace(point) | encoders.Binary("equal" | "same", point):
                zones = zones + (values >= point) + (values > point)
            case encoders.Match(keys):
                sides = zip(keys, values.T, strict=True)
                zones = np.transpose([k.searchsorted(v) + np.isin(v, k) / 2 for k, v in sides])
            case encoders.Lookup(columns) if not own[columns].any():
                pass
            case encoders.Unary(name) | encoders.Binary(name) if name not in ("sin", "cos"):
                self.is_straight &= name in _STRAIGHT
                if name in _TURNING_AT_ZERO:
                    zones = zones + (values >= 0) + (values > 0)
            case encoders.OffsetTerm():
                zones, self.is_straight = zones + (values > 0), False
            case encoders.Bins(edges):
                sides = zip(edges, values.T, strict=True)
                zones = np.transpose([e.searchsorted(v, side="right") for e, v in sides])
            case encoders.Ranks():
                self.is_straight = False
            case _:
                self.is_understood = self.is_straight = False
        return zones[:, own]


def piece_starts(encoder: Steps, forest: Forest | None, row: Floats, feature: int) -> Floats | None:
    """The least number of each piece, ascending. None if the encoder has a step of unknown shape.

    They don't depend on `row`, which only has to be one that the encoder accepts.
    """
    own = np.flatnonzero(encoder.sources == feature)
    cuts = [_cuts(forest, column) for column in own.tolist()]

    def zones(values: Floats) -> Any:
        trace = Trace(encoder, row, feature, values)
        sides = [each.searchsorted(c) for each, c in zip(cuts, trace.columns.T, strict=True)]
        marks = [*trace.zones, np.isnan(trace.columns), *sides]
        return np.column_stack(marks) if trace.is_understood else None

    # Most encoders leave a number as it is, and then the first guess is right.
    guesses = np.concatenate([[-LARGEST, 0.0, LARGEST], *cuts]).clip(-LARGEST, LARGEST)
    points = np.unique(np.append(guesses, np.nextafter(guesses, LARGEST)))
    if (marks := zones(points)) is None:
        return None
    starts = [points[:1]]
    low, high = _ordered(points[:-1].view(np.int64)), _ordered(points[1:].view(np.int64))
    at_low, at_high = marks[:-1], marks[1:]
    while len(low) < _MAX_PIECES:
        differs, are_neighbours = (at_low != at_high).any(axis=1), low + 1 >= high
        starts.append(_ordered(high[differs & are_neighbours]).view(np.float64))
        if not (is_open := differs & ~are_neighbours).any():
            return np.unique(np.concatenate(starts))
        low, high, at_low, at_high = low[is_open], high[is_open], at_low[is_open], at_high[is_open]
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        at_middle = zones(_ordered(middle).view(np.float64))
        low, high = np.append(low, middle), np.append(middle, high)
        at_low, at_high = np.vstack([at_low, at_middle]), np.vstack([at_middle, at_high])
    return None


def _cuts(forest: Forest | None, column: int) -> Floats:
    """The greatest values that are still on the lower side of some split of a column."""
    if forest is None:
        return np.zeros(0)
    nodes = np.flatnonzero((forest.column == column) & (forest.left != LEAF))
    words = forest.category_start[nodes + 1] - forest.category_start[nodes]
    codes = np.arange(32.0 * words.max() + 1) if words.any() else np.zeros(0)
    return np.unique(np.append(forest.threshold[nodes[words == 0]], np.nextafter(codes, -1)))


def _ordered(bits: Any) -> Any:
    """Between a float's bits and an integer that sorts as the float does, either way."""
    return np.where(bits < 0, _SIGN_BIT - bits, bits)
