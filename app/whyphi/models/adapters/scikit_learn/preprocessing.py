"""Follows columns through a pipeline's transformers. Only classes listed here are trusted."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
import pandas as pd
import sklearn
from scipy.special import ndtri
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import get_tags

from whyphi.models import encoders
from whyphi.models.adapters.scikit_learn import structure
from whyphi.models.adapters.scikit_learn.columns import (
    Blend,
    Column,
    ColumnSet,
    Fill,
    Flag,
    Pick,
    Recode,
)
from whyphi.models.adapters.scikit_learn.structure import ENCODERS, label_of
from whyphi.models.encoders import Binary, Precision
from whyphi.models.source import NoFastPath
from whyphi.schemas.base import Label

_LARGEST = float(np.finfo(np.float64).max)
_SMALLEST = float(np.finfo(np.float64).smallest_subnormal)
_QUANTILE_MARGIN = 1e-7
# Whether StandardScaler rounds its means and scales to the dtype of its input.
_SCALER_CASTS = tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 8)


def impute(imputer: Any, table: ColumnSet) -> ColumnSet:
    if table.is_sparse:
        raise NoFastPath("An imputer follows a step whose output is sparse.")
    kept = np.flatnonzero(pd.notna(imputer.statistics_))
    fills = imputer.statistics_[kept].astype(getattr(imputer, "_fill_dtype", object))
    marker, only_nan = _marker(imputer)
    filled = table.take(kept).each(Fill(marker, label_of(fill), only_nan) for fill in fills)
    flags = flag_missing(imputer.indicator_, table).columns if imputer.add_indicator else ()
    return ColumnSet(filled.columns + flags)


def flag_missing(indicator: Any, table: ColumnSet) -> ColumnSet:
    flags = [Flag(*_marker(indicator))] * len(indicator.features_)
    is_sparse = table.is_sparse if indicator.sparse == "auto" else indicator.sparse
    return table.take(indicator.features_).each(flags)._replace(is_sparse=is_sparse)


def _marker(imputer: Any) -> tuple[Label | None, bool]:
    marker = label_of(imputer.missing_values)
    return marker, marker is None and isinstance(imputer.missing_values, float)


def ordinal(encoder: Any, table: ColumnSet) -> ColumnSet:
    default = np.nan if encoder.unknown_value is None else float(encoder.unknown_value)
    codes = _encode_known(encoder).T
    pairs = zip(encoder.categories_, codes, strict=True)
    return table.each(_recode(known, values, default) for known, values in pairs)


def target(encoder: Any, table: ColumnSet) -> ColumnSet:
    """Convert a `TargetEncoder`. With several classes, each feature gives a column per class."""
    means = np.ravel(encoder.target_mean_)
    columns = [
        column.then(_recode(known, encoder.encodings_[index * len(means) + output], mean))
        for index, (column, known) in enumerate(
            zip(table.separate(), encoder.categories_, strict=True)
        )
        for output, mean in enumerate(means)
    ]
    return ColumnSet(tuple(columns))


def one_hot(encoder: Any, table: ColumnSet) -> ColumnSet:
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
    return ColumnSet(tuple(columns), encoder.sparse_output)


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
    plain = _on_arrays(encoder)
    plain.sparse_output = True
    if plain.dtype in (np.float16, "float16"):  # which no sparse matrix holds
        plain.dtype = np.float32
    return plain.transform(pd.DataFrame(dict(enumerate(columns))))


def _on_arrays(step: Any) -> Any:
    """A copy of a step that takes unnamed columns, and gives no DataFrame."""
    plain = copy(step)
    plain._sklearn_output_config = {"transform": "default"}
    vars(plain).pop("feature_names_in_", None)
    return plain


def _stranger(known: Any) -> Any:
    return "an unknown category" if known.dtype.kind in "OUS" else np.fmax.reduce(known) + 2


def standard_scale(scaler: Any, table: ColumnSet) -> ColumnSet:
    operands = [scaler.mean_ if scaler.with_mean else None, scaler.scale_]
    if _SCALER_CASTS and not table.is_sparse:
        operands = [None if each is None else each.astype(table.dtype) for each in operands]
    return _centre_and_scale(table, *operands)


def robust_scale(scaler: Any, table: ColumnSet) -> ColumnSet:
    return _centre_and_scale(table, scaler.center_, scaler.scale_)


def max_abs_scale(scaler: Any, table: ColumnSet) -> ColumnSet:
    table = _centre_and_scale(table, None, scaler.scale_)
    return _clip(table, -1, 1) if getattr(scaler, "clip", False) else table


def min_max_scale(scaler: Any, table: ColumnSet) -> ColumnSet:
    table = table.compute("multiply", scaler.scale_).compute("add", scaler.min_)
    return _clip(table, *scaler.feature_range) if scaler.clip else table


def binarize(binarizer: Any, table: ColumnSet) -> ColumnSet:
    return table.compute("greater", binarizer.threshold)


def function(transformer: Any, table: ColumnSet) -> ColumnSet:
    if transformer.func is None:
        return table
    name = next((name for name in encoders.UFUNCS if getattr(np, name) is transformer.func), None)
    if name is None or transformer.kw_args:
        called = getattr(transformer.func, "__name__", "a function")
        raise NoFastPath(f"The pipeline calls `{called}`, which may mix columns.")
    return table.each(encoders.Unary(name, column.dtype) for column in table.separate())


def power(transformer: Any, table: ColumnSet) -> ColumnSet:
    if transformer.method == "box-cox":
        table = table.each(_within(c, _SMALLEST, _LARGEST, True) for c in table.separate())
    table = table.compute(transformer.method.replace("-", "_"), transformer.lambdas_)
    return standard_scale(transformer._scaler, table) if transformer.standardize else table


def quantiles(transformer: Any, table: ColumnSet) -> ColumnSet:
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


def bins(discretizer: Any, table: ColumnSet) -> ColumnSet:
    if discretizer.dtype is np.float32:
        table = table.each([encoders.Unary("float32")] * len(table.columns))
    edges = (np.asarray(edges[None, 1:-1], np.float64) for edges in discretizer.bin_edges_)
    table = table.each(map(encoders.Bins, edges))
    if discretizer.encode == "ordinal":
        return table
    return one_hot(discretizer._encoder, table)


def splines(transformer: Any, table: ColumnSet) -> ColumnSet:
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
    return ColumnSet(tuple(columns))


def checked(table: ColumnSet, *, allows_missing: bool) -> ColumnSet:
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


def _centre_and_scale(table: ColumnSet, centre: Any, scale: Any) -> ColumnSet:
    if centre is not None:
        table = table.compute("subtract", centre)
    if scale is None:
        return table
    # The two can differ in the last bit, which is enough to cross a tree's threshold.
    is_sparse = table.is_sparse
    return table.compute("multiply", 1 / scale) if is_sparse else table.compute("divide", scale)


def _clip(table: ColumnSet, low: float, high: float) -> ColumnSet:
    return table.compute("maximum", low).compute("minimum", high)


COLUMN_WISE: dict[str, Callable[[Any, ColumnSet], ColumnSet]] = {
    "SimpleImputer": impute,
    "MissingIndicator": flag_missing,
    "OneHotEncoder": one_hot,
    "OrdinalEncoder": ordinal,
    "TargetEncoder": target,
    "StandardScaler": standard_scale,
    "RobustScaler": robust_scale,
    "MaxAbsScaler": max_abs_scale,
    "MinMaxScaler": min_max_scale,
    "Binarizer": binarize,
    "PowerTransformer": power,
    "QuantileTransformer": quantiles,
    "KBinsDiscretizer": bins,
    "SplineTransformer": splines,
}
_AFFINE = (
    *("PCA", "IncrementalPCA", "TruncatedSVD", "FactorAnalysis", "FastICA"),
    *("GaussianRandomProjection", "LinearDiscriminantAnalysis", "NeighborhoodComponentsAnalysis"),
)
# So large that an affine step's offset vanishes beside it, and no digits are lost to cancellation.
_FAR = 2.0**100
_BLOCK = 256


def transform(transformer: Any, table: ColumnSet) -> ColumnSet:
    for stage in structure.stages(transformer):
        table = _transform_stage(stage, table)
    return table


def validated(estimator: Any, table: ColumnSet) -> ColumnSet:
    """The table, after the check that an estimator makes of its input."""
    tags = get_tags(estimator).input_tags
    return checked(table, allows_missing=tags.allow_nan or tags.categorical)


def _transform_stage(step: Any, table: ColumnSet) -> ColumnSet:
    name = structure.kind(step)
    if name in ("ColumnTransformer", "FeatureUnion"):
        return _side_by_side(step, table)
    if name == "FunctionTransformer":
        return function(step, table)
    if name in COLUMN_WISE:
        made = COLUMN_WISE[name](step, validated(step, table).held_as(table.dtype))
        return made.held_as(_output_dtype(step, table)).rounded()
    if name and isinstance(step, SelectorMixin):
        return validated(step, table).take(step.get_support(indices=True))
    if name in _AFFINE:
        return _blend(step, validated(step, table))
    if name == "PolynomialFeatures" and len(table.columns) == 1:
        return _powers(step, validated(step, table))
    what = "mixes columns" if name else "is not one of scikit-learn's own, and may mix columns"
    if name.endswith("Vectorizer"):
        what = "reads free text"
    raise NoFastPath(f"The step {type(step).__name__} {what}.")


def _output_dtype(step: Any, table: ColumnSet) -> Precision:
    """Encoders have a dtype of their own; any other step keeps that of its input."""
    if structure.kind(step) not in ENCODERS:
        return table.dtype
    return "float32" if structure.casts_to_float32(step) else "float64"


def _side_by_side(step: Any, table: ColumnSet) -> ColumnSet:
    parts = []
    for name, transformer, positions in structure.branches(step, len(table.columns)):
        part = transform(transformer, table.take(positions))
        weight = (step.transformer_weights or {}).get(name)
        parts.append(part if weight is None else part.compute("multiply", weight))
    is_sparse = getattr(step, "sparse_output_", any(part.is_sparse for part in parts))
    return ColumnSet(tuple(column for part in parts for column in part.columns), bool(is_sparse))


def _powers(step: Any, table: ColumnSet) -> ColumnSet:
    """The polynomial terms of a single column."""
    exponents = step.powers_[:, 0]
    return table.take([0] * len(exponents)).compute("power", exponents)


def _blend(step: Any, table: ColumnSet) -> ColumnSet:
    """Read the matrix of a step that is known to be affine from its own `transform`."""
    plain, width = _on_arrays(step), len(table.columns)
    origin = plain.transform(np.zeros((1, width)))[0]
    blocks = [
        plain.transform(_FAR * np.eye(min(_BLOCK, width - start), width, start)) - origin
        for start in range(0, width, _BLOCK)
    ]
    inputs: tuple[Column, ...]
    inputs, weights, offsets = table.folded(np.concatenate(blocks) / _FAR, origin)
    pairs = zip(weights.T, offsets, strict=True)
    return ColumnSet(tuple(Blend(inputs, *pair, type(step).__name__) for pair in pairs))
