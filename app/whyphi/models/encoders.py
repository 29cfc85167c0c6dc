"""Encoders turn raw features into the columns that a head reads, each from one feature."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from scipy.interpolate import BSpline
from scipy.special import boxcox, ndtri

from whyphi.schemas.errors import invalid_field
from whyphi.shapley.arrays import Floats, Integers
from whyphi.tables.rows import Rows

Precision = Literal["float16", "float32", "float64"]


class Encoder(Protocol):
    @property
    def sources(self) -> Integers:
        """For each encoded column, the one raw feature that it depends on."""

    def encode(self, rows: Rows) -> Rows: ...


class Step(Protocol):
    def apply(self, values: Floats) -> Floats:
        """(n, columns) to (n, other columns). Never writes to `values`."""


class Steps(NamedTuple):
    """A portable encoder: plain arrays, applied without the library that fitted them."""

    sources: Integers
    steps: tuple[Step, ...] = ()

    def encode(self, rows: Rows) -> Rows:
        if not self.steps:
            return rows
        values = rows.values
        for step in self.steps:
            values = step.apply(values)
        return Rows(np.ascontiguousarray(values), rows.unseen)

    def then(self, later: "Steps") -> "Steps":
        """This encoder, followed by one that reads its columns."""
        return Steps(self.sources[later.sources], self.steps + later.steps)


def unchanged(n_features: int) -> Steps:
    return Steps(np.arange(n_features))


class Select(NamedTuple):
    """Reorders, repeats or drops columns."""

    columns: Integers

    def apply(self, values: Floats) -> Floats:
        return values[:, self.columns]


class Lookup(NamedTuple):
    """Replaces the category codes in some columns by numbers from a table.

    Column `columns[i]` reads `table[starts[i] + code]`. The entry before its first code is for an
    unseen category, and the one before that for a missing value.
    """

    columns: Integers
    starts: Integers
    table: Floats

    @classmethod
    def of(cls, columns: Integers, tables: Sequence[Any]) -> "Lookup":
        """Join the columns' tables: each has a gap, an unseen category, then the codes."""
        sizes = np.array([len(table) for table in tables])
        return cls(columns, np.cumsum(sizes) - sizes + 2, np.concatenate(tables, dtype=np.float64))

    def apply(self, values: Floats) -> Floats:
        codes = np.fmax(np.maximum(values[:, self.columns], -1.0), -2.0)
        values = values.copy()
        values[:, self.columns] = self.table[self.starts + codes.astype(np.int64)]
        return values


class AsMissing(NamedTuple):
    """Treats the values from `low` to `high` as missing. A column with NaN bounds is left alone."""

    low: Floats  # (columns,)
    high: Floats

    def apply(self, values: Floats) -> Floats:
        return np.where((values >= self.low) & (values <= self.high), np.nan, values)


class Branch(NamedTuple):
    steps: tuple[Step, ...]
    positions: Integers  # where its columns go among those of all branches


class Branches(NamedTuple):
    """Runs several chains of steps on the same input, and interleaves their columns."""

    branches: tuple[Branch, ...]

    def apply(self, values: Floats) -> Floats:
        # Column-major, so that placing a column is one contiguous copy.
        joined = np.zeros((sum(len(branch.positions) for branch in self.branches), len(values)))
        for branch in self.branches:
            part = values
            for step in branch.steps:
                part = step.apply(part)
            joined[branch.positions] = part.T
        return joined.T


class Replace(NamedTuple):
    """Replaces one value in each column. An `old` of NaN stands for a missing value."""

    old: Floats  # (columns,)
    new: Floats

    def apply(self, values: Floats) -> Floats:
        return np.where(_same(values, self.old), self.new, values)


class Match(NamedTuple):
    """Replaces numbers that stand for categories by numbers from a table."""

    keys: Floats  # (columns, keys), ascending, with NaN last
    table: Floats  # (columns, keys + 1); the last entry is for any other number

    def apply(self, values: Floats) -> Floats:
        matched = np.zeros_like(values)
        for column, (keys, table) in enumerate(zip(self.keys, self.table, strict=True)):
            nearest = keys[:-1].searchsorted(values[:, column])
            found = _same(values[:, column], keys[nearest])
            matched[:, column] = table[np.where(found, nearest, -1)]
        return matched


class Bins(NamedTuple):
    """Counts the edges that a value has reached."""

    edges: Floats  # (columns, edges), ascending

    def apply(self, values: Floats) -> Floats:
        bins = np.zeros_like(values)
        for column, edges in enumerate(self.edges):
            bins[:, column] = edges.searchsorted(values[:, column], side="right")
        return bins


class Unary(NamedTuple):
    function: str  # a key of UNARY
    dtype: Precision = "float64"  # of the arithmetic

    def apply(self, values: Floats) -> Floats:
        with np.errstate(all="ignore"):
            held = values.astype(self.dtype, copy=False)
            return np.asarray(UNARY[self.function](held), dtype=np.float64)


class Binary(NamedTuple):
    """One operation at a time, in the library's order, so that a tree sees the very same bits."""

    function: str  # a key of BINARY
    operands: Floats  # (columns,)

    def apply(self, values: Floats) -> Floats:
        return np.asarray(BINARY[self.function](values, self.operands), dtype=np.float64)


class Within(NamedTuple):
    """Refuses values on which the model's own library would raise."""

    features: tuple[str, ...]  # the name of the feature behind each column
    low: Floats  # (columns,)
    high: Floats
    allows_missing: bool

    def apply(self, values: Floats) -> Floats:
        outside = (values < self.low) | (values > self.high)
        if not self.allows_missing:
            outside |= np.isnan(values)
        if outside.any():
            raise invalid_field(
                self.features[int(outside.any(axis=0).argmax())],
                "The model's preprocessing is not defined for this value (as a logarithm is not "
                "for zero), so the model has no prediction for it.",
                code="outside_domain",
            )
        return values


class OffsetTerm(NamedTuple):
    """Turns one column into what a booster adds to its raw score."""

    feature: str
    transform: Literal["log", "identity"]

    def apply(self, values: Floats) -> Floats:
        with np.errstate(all="ignore"):
            term = np.log(values) if self.transform == "log" else values
        if not np.isfinite(term).all():
            wanted = "above 0, for its logarithm" if self.transform == "log" else "a finite number"
            message = f"This is the model's offset, so it must be {wanted}."
            raise invalid_field(self.feature, message, code="outside_domain")
        return term


class Ranks(NamedTuple):
    """Interpolates each value's rank, from 0 to 1, between quantiles. Ties get their middle."""

    quantiles: Floats  # (columns, points), ascending
    ranks: Floats  # (columns, points)
    margin: float  # a value this close to the first or last quantile counts as beyond it

    def apply(self, values: Floats) -> Floats:
        ranked = np.zeros_like(values)
        for column, (points, ranks) in enumerate(zip(self.quantiles, self.ranks, strict=True)):
            upwards = np.interp(values[:, column], points, ranks)
            downwards = np.interp(-values[:, column], -points[::-1], -ranks[::-1])
            ranked[:, column] = 0.5 * (upwards - downwards)
        first, last = self.quantiles[:, 0], self.quantiles[:, -1]
        ranked[values + self.margin > last if self.margin else values == last] = 1.0
        ranked[values - self.margin < first if self.margin else values == first] = 0.0
        return ranked


class Splines(NamedTuple):
    """Replaces each column by its B-spline basis functions, side by side."""

    knots: Floats  # (columns, knots)
    coefficients: Floats  # (columns, B-splines, functions)
    degree: int
    extrapolation: str  # constant, linear, periodic or continue

    def apply(self, values: Floats) -> Floats:
        return np.hstack([self._basis(*column) for column in enumerate(values.T)])

    def _basis(self, column: int, values: Floats) -> Floats:
        knots = self.knots[column]
        beyond = "periodic" if self.extrapolation == "periodic" else True
        # The checking constructor, since these arrays may come from a file.
        spline = BSpline(knots, self.coefficients[column], self.degree, beyond)
        inside = values
        if self.extrapolation in ("constant", "linear"):
            inside = values.clip(knots[self.degree], knots[-1 - self.degree])
        basis: Floats = spline(inside)
        if self.extrapolation == "linear":
            basis += (values - inside)[:, None] * spline(inside, nu=1)
        return basis


def _same(values: Floats, others: Floats) -> Any:
    return (values == others) | (np.isnan(values) & np.isnan(others))


def _yeo_johnson(values: Floats, powers: Floats) -> Floats:
    powers = np.where(values >= 0, powers, 2 - powers)
    logarithms = np.log1p(np.abs(values))
    with np.errstate(all="ignore"):
        powered = np.expm1(powers * logarithms) / powers
    return np.copysign(np.where(np.abs(powers) < np.spacing(1), logarithms, powered), values)


UFUNCS = (
    *("log", "log1p", "log2", "log10", "exp", "expm1", "sqrt", "cbrt", "square", "reciprocal"),
    *("absolute", "negative", "sign", "floor", "ceil", "rint"),
    *("sin", "cos", "tanh", "arctan", "arcsinh"),
)
UNARY: dict[str, Callable[[Floats], Any]] = {
    **{name: getattr(np, name) for name in UFUNCS},
    "float16": lambda values: values.astype(np.float16),
    "float32": lambda values: values.astype(np.float32),
    "normal_quantile": ndtri,
}
BINARY: dict[str, Callable[[Floats, Floats], Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "power": np.power,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "greater": np.greater,
    "equal": np.equal,
    "same": _same,
    "box_cox": boxcox,
    "yeo_johnson": _yeo_johnson,
}
