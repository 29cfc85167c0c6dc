"""The rows that a prediction is compared with."""

import json
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from whyphi.explain.background.summaries import summarise, typical_row
from whyphi.schemas.base import Cell
from whyphi.schemas.errors import InvalidInput, TooLarge, WhyphiError, invalid_field
from whyphi.schemas.signature import Feature
from whyphi.schemas.specs import Summary
from whyphi.shapley.arrays import Floats
from whyphi.tables import long_integers
from whyphi.tables.files import MAX_ROWS
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import Rows, to_cells
from whyphi.tables.spelling import fold_label, quote
from whyphi.tables.table import Table

MAX_CELLS = 200_000_000

# The medians of fewer rows than this say too much about each of them.
_FEWEST_ROWS = 10

# The stored form: this prefix, a JSON header, then the rows, bounds and weights as little-endian
# doubles. The prefix holds a signature, the version of the form and the length of the header.
_PREFIX = struct.Struct("<8sIQ")
_SIGNATURE = b"whyphiBG"
_VERSION = 1


@dataclass(frozen=True, eq=False)
class Background:
    rows: Rows
    weights: Floats  # (rows,), positive, summing to 1
    typical: tuple[Cell, ...]  # each feature's weighted median, or most frequent category
    left_out: tuple[str, ...]  # the columns that the model doesn't take
    source_rows: int  # before any summary
    bounds: Floats  # (2, features): the least and greatest values before any summary, or NaN

    def stand_in(self, rows: Rows, failed: Collection[int]) -> Rows:
        """Replace each failed row with one that the model is known to take."""
        if not failed:
            return rows
        values = rows.values.copy()
        values[list(failed)] = self.rows.values[0]
        return rows._replace(values=values)

    def anonymous_typical(self, features: Sequence[Feature]) -> dict[str, Cell]:
        """The typical values that anyone may see, by feature: none if they give a row away."""
        if self.source_rows < _FEWEST_ROWS:
            return {}
        # The most frequent free text may well be one person's.
        places = [place for place, feature in enumerate(features) if feature.type != "text"]
        values = self.rows.values
        parser = RowParser(features, self.rows.unseen)
        [middle] = parser.parse([list(self.typical)]).rows.values
        # A mean or a median is its own typical row, and nobody's.
        alike = np.arange(len(values) if len(values) > 1 else 0)
        for place in places:
            column = values[alike, place]
            alike = alike[np.isnan(column) if np.isnan(middle[place]) else column == middle[place]]
        return {} if len(alike) else {features[at].name: self.typical[at] for at in places}

    def to_bytes(self) -> bytes:
        """The stored form. Equal backgrounds give equal bytes."""
        header = json.dumps(
            {
                "shape": self.rows.values.shape,
                "unseen": self.rows.unseen,
                "typical": self.typical,
                "left_out": self.left_out,
                "source_rows": self.source_rows,
            }
        ).encode()
        arrays = [
            # NaN has many bit patterns, and zero has two.
            np.ascontiguousarray(np.where(np.isnan(array), np.nan, array + 0.0), "<f8").data
            for array in (self.rows.values, self.bounds, self.weights)
        ]
        return b"".join([_PREFIX.pack(_SIGNATURE, _VERSION, len(header)), header, *arrays])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Background":
        try:
            signature, version, length = _PREFIX.unpack_from(data)
            if (signature, version) != (_SIGNATURE, _VERSION):
                raise ValueError("unknown signature or version")
            header = json.loads(data[_PREFIX.size : _PREFIX.size + length])
            n_rows, n_features = header["shape"]
            numbers = np.frombuffer(data, "<f8", offset=_PREFIX.size + length)
            values, bounds, weights = np.split(numbers, np.array([n_rows, n_rows + 2]) * n_features)
            return cls(
                Rows(values.reshape(n_rows, n_features).astype(float), tuple(header["unseen"])),
                weights.reshape(n_rows).astype(float),
                tuple(header["typical"]),
                tuple(header["left_out"]),
                header["source_rows"],
                bounds.reshape(2, n_features).astype(float),
            )
        except (struct.error, ValueError, KeyError, TypeError) as error:
            raise WhyphiError(
                "The stored background is damaged, or was written by a later whyphi.",
                code="unreadable_background",
            ) from error


def build_background(
    table: Table,
    features: Sequence[Feature],
    *,
    summary: Summary | None = None,
    weight_column: str | None = None,
    weights: ArrayLike | None = None,
) -> Background:
    """Every row is kept, but for those of weight zero, unless a `summary` is asked for."""
    _check_size(len(table), len(features))
    if weight_column is not None:
        if weights is not None:
            raise invalid_field("weights", "Give weights or a weight column, not both.")
        weights = _read_weights(table, weight_column)
    shares = _shares(weights, len(table), weight_column or "weights")
    parser = RowParser(features)
    rows = parser.parse_whole(table)
    _refuse_misspelt_categories(rows, features)
    own_weight_column = weight_column and table.find(weight_column)
    left_out = tuple(name for name in parser.extra_columns(table) if name != own_weight_column)

    if not shares.all():
        rows, shares = Rows(rows.values[shares > 0], rows.unseen), shares[shares > 0]
    whole = replace(
        background_of(rows, shares, features), left_out=left_out, source_rows=len(table)
    )
    return summarised(whole, features, summary)


def background_of(rows: Rows, shares: Floats, features: Sequence[Feature]) -> Background:
    """Make a background from typed rows, and positive weights (n,) that sum to 1."""
    rows = _tidy_labels(rows, features)
    middle = Rows(typical_row(rows.values, shares, features)[None], rows.unseen)
    typical = tuple(to_cells(middle, features)[0])
    floats = long_integers.nearest(*rows)
    bounds = np.array([np.fmin.reduce(floats), np.fmax.reduce(floats)])
    return Background(rows, shares, typical, (), len(shares), bounds)


def summarised(
    whole: Background, features: Sequence[Feature], summary: Summary | None
) -> Background:
    if summary is None:
        return whole
    is_average = summary.method in ("mean", "kmeans")
    values = long_integers.nearest(*whole.rows) if is_average else whole.rows.values
    values, shares = summarise(values, whole.weights, features, summary)
    rows = _tidy_labels(Rows(values, whole.rows.unseen), features)
    return replace(whole, rows=rows, weights=shares)


def _check_size(n_rows: int, n_features: int) -> None:
    if n_rows == 0:
        raise InvalidInput("The background has no rows.", code="empty_background")
    if n_rows > MAX_ROWS or n_rows * n_features > MAX_CELLS:
        raise TooLarge(
            f"The background has {n_rows:,} rows of {n_features:,} features; the limits are "
            f"{MAX_ROWS:,} rows and {MAX_CELLS:,} cells. Send a sample of the rows."
        )


def _read_weights(table: Table, name: str) -> Floats:
    alone = Table((name,), (table.column(name),), len(table))
    return RowParser([Feature(name=name)]).parse_whole(alone).values[:, 0]


def _shares(weights: ArrayLike | None, n_rows: int, field: str) -> Floats:
    def refusal(message: str) -> InvalidInput:
        return invalid_field(field, message, code="invalid_weights")

    if weights is None:
        return np.full(n_rows, 1 / n_rows)
    try:
        numbers = np.array(weights, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise refusal("Weights are numbers, one for each row.") from error
    if numbers.shape != (n_rows,):
        raise refusal(f"Expected one weight for each of {n_rows:,} rows, not {numbers.shape}.")
    bad = np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0)))
    if len(bad):
        raise refusal(f"Row {bad[0] + 1} has a weight that is missing, negative or infinite.")
    if not numbers.any():
        raise refusal("Every weight is zero.")
    numbers /= numbers.max()  # so that the sum can't overflow
    numbers /= numbers.sum()
    return numbers


def _refuse_misspelt_categories(rows: Rows, features: Sequence[Feature]) -> None:
    """Rent for rent, or 7 for 007, would count as unknown and shift every explanation unnoticed."""
    for feature, codes in zip(features, rows.values.T, strict=True):
        if not (rows.unseen and feature.categories):
            continue
        known = {fold_label(label): label for label in feature.categories}
        for code in np.unique(codes[codes < 0])[::-1].tolist():
            label = rows.unseen[-1 - int(code)]
            if (meant := known.get(fold_label(label))) is not None:
                raise invalid_field(
                    feature.name,
                    f"Row {np.argmax(codes == code) + 1} has {quote(label)}, but the model's "
                    f"category is {quote(meant)}. Spell it as the model does.",
                    code="unknown_category",
                )
        # Ids and names may all be new, but labels that repeat are spelt in another way.
        labels = np.unique(codes[~np.isnan(codes)])
        if 1 < len(labels) <= len(codes) // 4 and labels[-1] < 0:
            raise invalid_field(
                feature.name,
                f"The background has labels like {quote(rows.cell(feature, labels[-1]))}, and none "
                f"that the model knows, like {quote(feature.categories[0])}.",
                code="unknown_category",
            )


def _tidy_labels(rows: Rows, features: Sequence[Feature]) -> Rows:
    """Keeps only the unseen labels in use, in an order that doesn't depend on the file's format."""
    if not rows.unseen:
        return rows
    is_label = np.array([feature.type != "number" for feature in features])
    is_unseen = is_label & (rows.values < 0)
    places = (-1 - rows.values[is_unseen]).astype(np.int64)
    index, long_places = long_integers.find(*rows)
    used = sorted(
        np.union1d(places, long_places).tolist(), key=lambda place: repr(rows.unseen[place])
    )
    codes = np.zeros(len(rows.unseen))
    codes[used] = -1 - np.arange(len(used))
    values = rows.values.copy()
    values[is_unseen] = codes[places]
    values[index] = long_integers.stand_in(values[index], (-1 - codes[long_places]).astype(int))
    return Rows(values, tuple(rows.unseen[place] for place in used))


def merge_equal_rows(rows: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The distinct rows of a matrix, and each one's share of the total weight."""
    as_bytes = np.ascontiguousarray(rows).view(f"V{rows.itemsize * rows.shape[1]}")
    _, first, group = np.unique(as_bytes[:, 0], return_index=True, return_inverse=True)
    totals = np.bincount(group, weights)
    return np.ascontiguousarray(rows[first]), totals / totals.sum()
