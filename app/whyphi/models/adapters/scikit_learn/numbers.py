"""Transformers of single numeric columns, as operations on columns."""

from typing import Any

import numpy as np
import sklearn
from scipy.special import ndtri

from whyphi.models import encoders
from whyphi.models.adapters.scikit_learn import categories
from whyphi.models.adapters.scikit_learn.columns import Column, Fill, Pick, Table
from whyphi.models.source import NoFastPath

_LARGEST = float(np.finfo(np.float64).max)
_SMALLEST = float(np.finfo(np.float64).smallest_subnormal)
_QUANTILE_MARGIN = 1e-7
# Whether StandardScaler rounds its means and scales to the dtype of its input.
_SCALER_CASTS = tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 8)


def standard_scale(scaler: Any, table: Table) -> Table:
    operands = [scaler.mean_ if scaler.with_mean else None, scaler.scale_]
    if _SCALER_CASTS and not table.is_sparse:
        operands = [None if each is None else each.astype(table.dtype) for each in operands]
    return _centre_and_scale(table, *operands)


def robust_scale(scaler: Any, table: Table) -> Table:
    return _centre_and_scale(table, scaler.center_, scaler.scale_)


def max_abs_scale(scaler: Any, table: Table) -> Table:
    table = _centre_and_scale(table, None, scaler.scale_)
    return _clip(table, -1, 1) if getattr(scaler, "clip", False) else table


def min_max_scale(scaler: Any, table: Table) -> Table:
    table = table.compute("multiply", scaler.scale_).compute("add", scaler.min_)
    return _clip(table, *scaler.feature_range) if scaler.clip else table


def binarize(binarizer: Any, table: Table) -> Table:
    return table.compute("greater", binarizer.threshold)


def function(transformer: Any, table: Table) -> Table:
    if transformer.func is None:
        return table
    name = next((name for name in encoders.UFUNCS if getattr(np, name) is transformer.func), None)
    if name is None or transformer.kw_args:
        called = getattr(transformer.func, "__name__", "a function")
        raise NoFastPath(f"The pipeline calls `{called}`, which may mix columns.")
    return table.each(encoders.Unary(name, column.dtype) for column in table.separate())


def power(transformer: Any, table: Table) -> Table:
    if transformer.method == "box-cox":
        table = table.each(_within(c, _SMALLEST, _LARGEST, True) for c in table.separate())
    table = table.compute(transformer.method.replace("-", "_"), transformer.lambdas_)
    return standard_scale(transformer._scaler, table) if transformer.standardize else table


def quantiles(transformer: Any, table: Table) -> Table:
    if table.is_sparse:
        raise NoFastPath("A QuantileTransformer follows a step whose output is sparse.")
    is_normal = transformer.output_distribution == "normal"
    margin = _QUANTILE_MARGIN if is_normal else 0.0
    ranks = transformer.references_[None]
    table = table.each(encoders.Ranks(q[None], ranks, margin) for q in transformer.quantiles_.T)
    if not is_normal:
        return table
    table = table.each([encoders.Unary("normal_quantile")] * len(table.columns))
    tail = margin - np.spacing(1)
    return _clip(table, ndtri(tail), ndtri(1 - tail))


def bins(discretizer: Any, table: Table) -> Table:
    if discretizer.dtype is np.float32:
        table = table.each([encoders.Unary("float32")] * len(table.columns))
    edges = (np.asarray(edges[None, 1:-1], np.float64) for edges in discretizer.bin_edges_)
    table = table.each(map(encoders.Bins, edges))
    if discretizer.encode == "ordinal":
        return table
    return categories.one_hot(discretizer._encoder, table)


def splines(transformer: Any, table: Table) -> Table:
    degree, extrapolation = int(transformer.degree), transformer.extrapolation
    # Below these degrees, scikit-learn extrapolates by rules that differ between its versions.
    if transformer.sparse_output or degree < (2 if extrapolation == "linear" else 1):
        raise NoFastPath("The SplineTransformer is sparse, or its degree is too low.")
    columns: list[Column] = []
    for column, spline in zip(table.separate(), transformer.bsplines_, strict=True):
        if spline.t[degree] == spline.t[-1 - degree]:
            raise NoFastPath(f"The SplineTransformer was fitted on a constant {column.name!r}.")
        if extrapolation == "error":
            column = column.then(_within(column, spline.t[degree], spline.t[-1 - degree], True))
        basis = column.then(encoders.Splines(spline.t[None], spline.c[None], degree, extrapolation))
        width = spline.c.shape[1]
        kept = range(width if transformer.include_bias else width - 1)
        columns += [basis.then(Pick(position, width)) for position in kept]
    if getattr(transformer, "handle_missing", None) == "zeros":
        columns = [column.then(Fill(None, 0.0)) for column in columns]
    return Table(tuple(columns))


def checked(table: Table, *, allows_missing: bool) -> Table:
    """Refuse the infinity or NaN that a function may just have made, as the next step would."""
    return table._replace(
        columns=tuple(
            column.then(_within(column, -_LARGEST, _LARGEST, allows_missing))
            if isinstance(column, Column) and _is_unchecked(column)
            else column
            for column in table.columns
        )
    )


def _is_unchecked(column: Column) -> bool:
    last = column.operations[-1] if column.operations else None
    return isinstance(last, encoders.Unary) and last.function in (*encoders.UFUNCS, "float16")


def _within(column: Column, low: float, high: float, allows_missing: bool) -> encoders.Within:
    return encoders.Within((column.name,), np.array([low]), np.array([high]), allows_missing)


def _centre_and_scale(table: Table, centre: Any, scale: Any) -> Table:
    if centre is not None:
        table = table.compute("subtract", centre)
    if scale is None:
        return table
    # The two can differ in the last bit, which is enough to cross a tree's threshold.
    is_sparse = table.is_sparse
    return table.compute("multiply", 1 / scale) if is_sparse else table.compute("divide", scale)


def _clip(table: Table, low: float, high: float) -> Table:
    return table.compute("maximum", low).compute("minimum", high)
