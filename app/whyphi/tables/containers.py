"""The tables of other libraries: Polars, Arrow and scipy's sparse matrices, read and rebuilt."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from whyphi.schemas.errors import InvalidInput, invalid_field
from whyphi.schemas.signature import Container, Feature, Signature
from whyphi.tables.raw import check_size


def is_pandas(obj: object, kind: str) -> bool:
    """Whether `obj` is of a pandas class, without importing pandas."""
    found = getattr(sys.modules.get("pandas"), kind, None)
    return found is not None and isinstance(obj, found)


def is_sparse(obj: object) -> bool:
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(obj))


def is_arrow(obj: object) -> bool:
    """Whether it is a table or a column that has the Arrow interface, and is not pandas' own."""
    has_interface = hasattr(type(obj), "__arrow_c_stream__") or hasattr(obj, "__arrow_c_array__")
    return has_interface and not is_pandas(obj, "DataFrame") and not is_pandas(obj, "Series")


def container_of(obj: object) -> Container | None:
    """The kind of table, if it is one that a model's code could tell from pandas and numpy."""
    if is_sparse(obj):
        return "sparse"
    kinds: dict[str, Container] = {"polars": "polars", "pyarrow": "arrow"}
    return kinds.get(type(obj).__module__.partition(".")[0])


def as_pandas(obj: Any) -> Any:
    """A DataFrame or a Series for whatever has the Arrow interface. Anything else as it is."""
    if not is_arrow(obj):
        return obj
    import pandas as pd
    import pyarrow as pa

    try:
        if hasattr(obj, "__arrow_c_stream__"):
            stream = pa.chunked_array(obj)
        else:
            stream = pa.chunked_array([pa.array(obj)])
        if not pa.types.is_struct(stream.type):
            return _series(stream).rename(getattr(obj, "name", None) or None)
        frame = pd.DataFrame(dict(enumerate(map(_series, stream.flatten()))), copy=False)
    except pa.ArrowException as error:
        raise InvalidInput(f"This {type(obj).__name__} can't be read: {error}") from error
    return frame.set_axis(stream.type.names, axis=1)


def _series(column: Any) -> Any:
    import pandas as pd
    import pyarrow as pa

    kind = column.type
    if pa.types.is_dictionary(kind) and pa.types.is_string_view(kind.value_type):
        column = column.cast(pa.dictionary(pa.int32(), pa.string(), kind.ordered))
    if column.null_count and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        # Left to itself pandas would make floats of these, and round long ids.
        name = "boolean" if kind == pa.bool_() else str(kind).title().replace("Ui", "UI")
        return column.to_pandas(types_mapper=lambda _: pd.api.types.pandas_dtype(name))
    return column.to_pandas()


def densified(matrix: Any, features: Sequence[Feature] | None) -> Any:
    """A sparse matrix as a 2-D array, with absent entries as these features take them."""
    stored = matrix.reshape(-1, matrix.shape[-1]).tocoo(copy=True)
    check_size(*stored.shape)
    stored.sum_duplicates()
    meanings = {feature.absent for feature in features or ()}
    if None in meanings:
        raise invalid_field(
            "rows",
            "This model may take an absent entry for a missing value, as XGBoost does, and its "
            "background was not sparse. Pass `rows.toarray()` if absent entries are zeros, or "
            "else register it with a sparse background.",
        )
    if "every_zero" in meanings and not stored.data.all():
        raise invalid_field(
            "rows",
            "The sparse matrix stores zeros, which XGBoost tells from absent entries, and the "
            "model was given a sparse background, in which every zero is absent. Call "
            "`eliminate_zeros()`, or pass dense tables with NaN for the absent entries.",
        )
    if "missing" not in meanings:
        return stored.toarray()
    dense = np.full(stored.shape, np.nan)
    dense[stored.row, stored.col] = stored.data
    return dense


def in_container(given: Any, signature: Signature) -> Any:
    """A DataFrame or an array of the model's features, as the kind of table that its owner uses."""
    container, labels = signature.container, signature.column_labels
    if container is None and not labels:
        return given
    import pandas as pd

    if container == "sparse":
        return import_module("scipy.sparse").csr_matrix(np.asarray(given))
    names = [feature.name for feature in signature.features]
    frame = pd.DataFrame(given).set_axis(names, axis=1)
    if container == "series":
        return frame.iloc[:, 0]
    if container is None:
        return frame.set_axis(pd.MultiIndex.from_tuples([labels[name] for name in names]), axis=1)
    import pyarrow as pa

    columns = {
        feature.name: _arrow(frame.iloc[:, place], feature)
        for place, feature in enumerate(signature.features)
    }
    table = pa.table(columns)
    return table if container == "arrow" else import_module("polars").from_arrow(table)


def _arrow(column: Any, feature: Feature) -> Any:
    """A column of nothing but gaps has no type of its own, so it gets the feature's."""
    import pyarrow as pa

    array = pa.array(column, from_pandas=True)
    if not pa.types.is_null(array.type):
        return array
    return array.cast(pa.date32() if feature.dtype == "date" else pa.string())
