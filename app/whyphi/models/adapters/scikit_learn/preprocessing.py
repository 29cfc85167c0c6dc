"""Follows columns through a pipeline's transformers. Only classes listed here are trusted."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import get_tags

from whyphi.models.adapters.scikit_learn import categories, numbers, structure
from whyphi.models.adapters.scikit_learn.columns import Blend, Column, Table
from whyphi.models.adapters.scikit_learn.uses import ENCODERS
from whyphi.models.encoders import Precision
from whyphi.models.source import NoFastPath

_COLUMN_WISE: dict[str, Callable[[Any, Table], Table]] = {
    "SimpleImputer": categories.impute,
    "MissingIndicator": categories.flag_missing,
    "OneHotEncoder": categories.one_hot,
    "OrdinalEncoder": categories.ordinal,
    "TargetEncoder": categories.target,
    "StandardScaler": numbers.standard_scale,
    "RobustScaler": numbers.robust_scale,
    "MaxAbsScaler": numbers.max_abs_scale,
    "MinMaxScaler": numbers.min_max_scale,
    "Binarizer": numbers.binarize,
    "PowerTransformer": numbers.power,
    "QuantileTransformer": numbers.quantiles,
    "KBinsDiscretizer": numbers.bins,
    "SplineTransformer": numbers.splines,
}
_AFFINE = (
    *("PCA", "IncrementalPCA", "TruncatedSVD", "FactorAnalysis", "FastICA"),
    *("GaussianRandomProjection", "LinearDiscriminantAnalysis", "NeighborhoodComponentsAnalysis"),
)
# So large that an affine step's offset vanishes beside it, and no digits are lost to cancellation.
_FAR = 2.0**100
_BLOCK = 256


def transform(transformer: Any, table: Table) -> Table:
    for stage in structure.stages(transformer):
        table = _transform_stage(stage, table)
    return table


def validated(estimator: Any, table: Table) -> Table:
    """The table, after the check that an estimator makes of its input."""
    tags = get_tags(estimator).input_tags
    return numbers.checked(table, allows_missing=tags.allow_nan or tags.categorical)


def _transform_stage(step: Any, table: Table) -> Table:
    name = structure.kind(step)
    if name in ("ColumnTransformer", "FeatureUnion"):
        return _side_by_side(step, table)
    if name == "FunctionTransformer":
        return numbers.function(step, table)
    if name in _COLUMN_WISE:
        made = _COLUMN_WISE[name](step, validated(step, table).held_as(table.dtype))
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


def _output_dtype(step: Any, table: Table) -> Precision:
    """Encoders have a dtype of their own; any other step keeps that of its input."""
    if structure.kind(step) not in ENCODERS:
        return table.dtype
    return "float32" if getattr(step, "dtype", None) in (np.float32, "float32") else "float64"


def _side_by_side(step: Any, table: Table) -> Table:
    parts = []
    for name, transformer, positions in structure.branches(step, len(table.columns)):
        part = transform(transformer, table.take(positions))
        weight = (step.transformer_weights or {}).get(name)
        parts.append(part if weight is None else part.compute("multiply", weight))
    is_sparse = getattr(step, "sparse_output_", any(part.is_sparse for part in parts))
    return Table(tuple(column for part in parts for column in part.columns), bool(is_sparse))


def _powers(step: Any, table: Table) -> Table:
    """The polynomial terms of a single column."""
    exponents = step.powers_[:, 0]
    return table.take([0] * len(exponents)).compute("power", exponents)


def _blend(step: Any, table: Table) -> Table:
    """Read the matrix of a step that is known to be affine from its own `transform`."""
    plain = copy(step)
    plain._sklearn_output_config = {"transform": "default"}
    vars(plain).pop("feature_names_in_", None)
    width = len(table.columns)
    origin = plain.transform(np.zeros((1, width)))[0]
    blocks = [
        plain.transform(_FAR * np.eye(min(_BLOCK, width - start), width, start)) - origin
        for start in range(0, width, _BLOCK)
    ]
    inputs: tuple[Column, ...]
    inputs, weights, offsets = table.folded(np.concatenate(blocks) / _FAR, origin)
    pairs = zip(weights.T, offsets, strict=True)
    return Table(tuple(Blend(inputs, *pair, type(step).__name__) for pair in pairs))
