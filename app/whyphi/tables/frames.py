"""Typed `Rows` turned back into what a model or a person reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyphi.schemas.base import Cell
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Floats
from whyphi.tables import long_integers
from whyphi.tables.dtypes import cast, cast_in_blocks, cast_numbers
from whyphi.tables.rows import Rows
from whyphi.tables.spelling import LARGEST_EXACT_INTEGER, plain_number

# Up to this many cells, a Python loop beats numpy.
_FEW_CELLS = 200


def to_frame(rows: Rows, features: Sequence[Feature]) -> Any:
    """A pandas DataFrame: without a dtype, numbers are float64, labels objects and gaps NaN."""
    import pandas as pd

    names = [feature.name for feature in features]
    if all(feature.type == "number" and feature.dtype is None for feature in features):
        return pd.DataFrame(rows.values, columns=names, copy=True)
    has_long = len(long_integers.find(*rows)[1])
    blocks = [
        pd.DataFrame(block, columns=places, copy=False)
        for places, block in (() if has_long else cast_in_blocks(rows.values, features))
    ]
    done = {place for block in blocks for place in block.columns.tolist()}
    columns = {
        place: _column(rows, feature, rows.values[:, place])
        for place, feature in enumerate(features)
        if place not in done
    }
    frame = pd.DataFrame(columns, copy=False)
    if blocks:
        frame = pd.concat([*blocks, frame] if columns else blocks, axis=1).sort_index(axis=1)
    frame.columns = pd.Index(names)
    return frame


def _column(rows: Rows, feature: Feature, values: Floats) -> Any:
    import pandas as pd

    if feature.type == "number":
        return cast_numbers(values.copy(), feature, rows.unseen)
    labels = _typed_labels(rows, feature, values)
    # Left to itself pandas would convert text to Arrow strings, and the model back again.
    return cast(pd.Series(labels, dtype=labels.dtype, copy=False), feature)


def to_cells(rows: Rows, features: Sequence[Feature]) -> list[list[Cell]]:
    """Each row as its user would write it, with whole numbers as ints and gaps as None."""
    values = rows.values
    if values.size <= _FEW_CELLS:
        return [
            [
                plain_number(value)
                if feature.type == "number" and abs(value) < LARGEST_EXACT_INTEGER
                else _plain(rows.cell(feature, value), feature)
                for feature, value in zip(features, row, strict=True)
            ]
            for row in values.tolist()
        ]
    cells = np.full(values.shape, None, dtype=object)
    is_number = np.array([feature.type == "number" for feature in features]) & ~np.isnan(values)
    whole = is_number & (values == np.rint(values)) & (np.abs(values) <= LARGEST_EXACT_INTEGER)
    fractional = is_number & ~whole
    cells[whole] = values[whole].astype(np.int64)
    cells[fractional] = values[fractional]
    index, places = long_integers.find(*rows)
    cells[index] = [int(rows.unseen[place]) for place in places.tolist()]
    for place, feature in enumerate(features):
        if feature.type != "number":
            cells[:, place] = _labels(rows, feature, values[:, place], None)
    result: list[list[Cell]] = cells.tolist()
    return result


def _plain(cell: Cell, feature: Feature) -> Cell:
    return plain_number(cell) if feature.type == "number" and type(cell) is float else cell


def _labels(rows: Rows, feature: Feature, codes: Floats, gap: Cell) -> NDArray[np.object_]:
    """Negative codes read from the end of the table, where the unseen labels are."""
    unseen = rows.unseen[::-1] if (codes < 0).any() else ()
    table = np.array([*feature.categories, gap, *unseen], dtype=object)
    return table[np.where(np.isnan(codes), len(feature.categories), codes).astype(np.intp)]


def _typed_labels(rows: Rows, feature: Feature, codes: Floats) -> NDArray[Any]:
    """Labels that are all numbers or all booleans get the dtype that pandas would give them."""
    kinds = set(map(type, feature.categories))
    if not kinds or str in kinds:
        return _labels(rows, feature, codes, np.nan)
    if (codes >= 0).all():
        return np.array(feature.categories)[codes.astype(np.intp)]
    labels = _labels(rows, feature, codes, np.nan)
    return labels if bool in kinds else np.array(labels.tolist())
