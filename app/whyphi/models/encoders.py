"""Encoders turn raw features into the columns that a head reads, each from one feature."""

from typing import NamedTuple, Protocol

import numpy as np

from whyphi.shapley.arrays import Floats, Integers
from whyphi.tables.rows import Rows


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
