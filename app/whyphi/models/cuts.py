"""Where a model can be cut into a front and a rest, and how the rest reads the front's output."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from whyphi.models.encoders import Encoder
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Flags, Floats
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import Rows
from whyphi.tables.table import as_table, is_pandas


class Bound(NamedTuple):
    """What a front's construction says about its columns. One line may stand for them all."""

    may_read: Flags  # (columns, features)
    reads_one: Flags  # (columns,); true if at most one of those features is really read


class Cut(NamedTuple):
    """One way to cut a model in two."""

    code: Callable[[Any], Any]  # the front: one of `front_calls`, bound to parts of the model
    rest: Any  # a fitted model of the front's output, or a `Model` that is already converted
    bound: Bound


class Intake(NamedTuple):
    """What the rest of a model takes from its front, and how it encodes that for its head."""

    columns: tuple[Feature, ...]  # the engineered columns
    encoder: Encoder

    def read(self, output: Any) -> Floats:
        """A frame, an array or a sparse matrix to the head's (n, columns).

        Raises `InvalidInput` for a value that the rest of the model would refuse.
        """
        if not is_pandas(output, "DataFrame"):
            output = output.toarray() if sparse.issparse(output) else np.asarray(output)
        if output.shape[1:] != (len(self.columns),):
            raise _rejected(f"a table of shape {output.shape} for {len(self.columns)} columns")
        used = np.unique(self.encoder.sources).tolist()
        numbers = [place for place in used if self.columns[place].type == "number"]
        labels = [place for place in used if self.columns[place].type != "number"]
        values = np.zeros(output.shape)
        values[:, numbers] = _as_numbers(_take(output, numbers))
        if not np.isfinite(values).all():
            self._check(values)
        rows = Rows(values)
        if labels:
            parsed = self._parse(_take(output, labels), [self.columns[place] for place in labels])
            values[:, labels] = parsed.values
            rows = Rows(values, parsed.unseen)
        return self.encoder.encode(rows).values

    def _check(self, values: Floats) -> None:
        takes_missing = np.array([column.accepts_missing for column in self.columns])
        takes_infinity = np.array([column.accepts_infinity for column in self.columns])
        for what, is_refused in (
            ("a missing value", np.isnan(values).any(axis=0) & ~takes_missing),
            ("infinity", np.isinf(values).any(axis=0) & ~takes_infinity),
        ):
            if is_refused.any():
                raise _rejected(f"{what} in the column {self.columns[is_refused.argmax()].name!r}")

    @staticmethod
    def _parse(cells: Any, features: list[Feature]) -> Rows:
        if is_pandas(cells, "DataFrame"):
            cells = cells.set_axis([feature.name for feature in features], axis=1)
        parsed = RowParser(features).parse_table(as_table(cells, features, is_batch=True))
        for error in parsed.errors.values():
            raise _rejected(f"a label ({error.detail.rstrip('.')})")
        return parsed.rows


def _take(table: Any, places: list[int]) -> Any:
    if len(places) == table.shape[1]:
        return table
    return table[:, places] if isinstance(table, np.ndarray) else table.take(places, axis=1)


def _as_numbers(cells: Any) -> Any:
    return cells if isinstance(cells, np.ndarray) else cells.to_numpy(np.float64, na_value=np.nan)


def _rejected(what: str) -> InvalidInput:
    return InvalidInput(
        f"From these values the model's first steps make {what}, which its later ones don't take.",
        code="model_rejected_input",
    )
