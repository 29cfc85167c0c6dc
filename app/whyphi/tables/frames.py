"""Typed `Rows` turned back into the DataFrame that a model reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Floats
from whyphi.tables import long_integers
from whyphi.tables.dtypes import cast, cast_in_blocks, cast_numbers
from whyphi.tables.rows import Rows, label_array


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


def _typed_labels(rows: Rows, feature: Feature, codes: Floats) -> NDArray[Any]:
    """Labels that are all numbers or all booleans get the dtype that pandas would give them."""
    kinds = set(map(type, feature.categories))
    if not kinds or str in kinds:
        return label_array(rows, feature, codes, np.nan)
    if (codes >= 0).all():
        return np.array(feature.categories)[codes.astype(np.intp)]
    labels = label_array(rows, feature, codes, np.nan)
    return labels if bool in kinds else np.array(labels.tolist())
