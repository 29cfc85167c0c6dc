"""Imputers and category encoders, as operations on columns."""

from copy import copy
from typing import Any

import numpy as np
import pandas as pd

from whyphi.models.adapters.scikit_learn.columns import Column, Fill, Flag, Recode, Table
from whyphi.models.adapters.scikit_learn.uses import label_of
from whyphi.models.encoders import Binary
from whyphi.models.source import NoFastPath
from whyphi.schemas.base import Label


def impute(imputer: Any, table: Table) -> Table:
    if table.is_sparse:
        raise NoFastPath("An imputer follows a step whose output is sparse.")
    kept = np.flatnonzero(pd.notna(imputer.statistics_))
    fills = imputer.statistics_[kept].astype(getattr(imputer, "_fill_dtype", object))
    marker, only_nan = _marker(imputer)
    filled = table.take(kept).each(Fill(marker, label_of(fill), only_nan) for fill in fills)
    flags = flag_missing(imputer.indicator_, table).columns if imputer.add_indicator else ()
    return Table(filled.columns + flags)


def flag_missing(indicator: Any, table: Table) -> Table:
    flags = [Flag(*_marker(indicator))] * len(indicator.features_)
    is_sparse = table.is_sparse if indicator.sparse == "auto" else indicator.sparse
    return table.take(indicator.features_).each(flags)._replace(is_sparse=is_sparse)


def _marker(imputer: Any) -> tuple[Label | None, bool]:
    marker = label_of(imputer.missing_values)
    return marker, marker is None and isinstance(imputer.missing_values, float)


def ordinal(encoder: Any, table: Table) -> Table:
    default = np.nan if encoder.unknown_value is None else float(encoder.unknown_value)
    codes = _encode_known(encoder).T
    pairs = zip(encoder.categories_, codes, strict=True)
    return table.each(_recode(known, values, default) for known, values in pairs)


def target(encoder: Any, table: Table) -> Table:
    """With several classes, each feature gives one column for each of them."""
    means = np.ravel(encoder.target_mean_)
    columns = [
        column.then(_recode(known, encoder.encodings_[index * len(means) + output], mean))
        for index, (column, known) in enumerate(
            zip(table.separate(), encoder.categories_, strict=True)
        )
        for output, mean in enumerate(means)
    ]
    return Table(tuple(columns))


def one_hot(encoder: Any, table: Table) -> Table:
    """Each category is recoded to the position of its 1, or to -1 if it has none."""
    # Where an unknown category goes among the infrequent ones has changed between versions.
    asks_unknown = encoder._infrequent_enabled and encoder.handle_unknown != "error"
    hot = _encode_known(encoder, then_unknown=asks_unknown).tocsc()
    columns: list[Column] = []
    for index, column in enumerate(table.separate()):
        width = encoder._n_features_outs[index]
        places = hot[:, len(columns) : len(columns) + width] @ np.arange(1.0, width + 1) - 1
        default = places[-1] if asks_unknown else -1.0
        placed = column.then(_recode(encoder.categories_[index], places, default))
        columns += [placed.then(Binary("equal", np.array([at]))) for at in np.arange(float(width))]
    return Table(tuple(columns), encoder.sparse_output)


def _recode(known: Any, values: Any, default: float) -> Recode:
    # `values` may run on past the categories. NaN sorts after None, and so wins where both occur.
    return Recode(dict(zip(map(label_of, known), map(float, values), strict=False)), float(default))


def _encode_known(encoder: Any, *, then_unknown: bool = False) -> Any:
    """The encoder's own output for a table whose row i holds each feature's category i."""
    length = max(map(len, encoder.categories_))
    arrays = [np.resize(known, length) for known in encoder.categories_]
    if then_unknown:
        arrays = [np.append(array, _stranger(array)) for array in arrays]
    columns = (pd.Series(array, dtype=array.dtype) for array in arrays)
    plain = copy(encoder)
    plain.sparse_output = True
    if plain.dtype in (np.float16, "float16"):  # which no sparse matrix holds
        plain.dtype = np.float32
    plain._sklearn_output_config = {"transform": "default"}
    vars(plain).pop("feature_names_in_", None)
    return plain.transform(pd.DataFrame(dict(enumerate(columns))))


def _stranger(known: Any) -> Any:
    return "an unknown category" if known.dtype.kind in "OUS" else np.fmax.reduce(known) + 2
