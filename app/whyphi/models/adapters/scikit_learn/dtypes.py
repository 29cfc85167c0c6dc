"""Which of its columns' dtypes an estimator can notice."""

from typing import Any

import numpy as np

from whyphi.models.adapters.scikit_learn import dense, structure, trees
from whyphi.models.adapters.scikit_learn.uses import Use
from whyphi.models.dtypes import own_dtypes, with_dtypes
from whyphi.models.source import Hints
from whyphi.schemas.signature import Feature
from whyphi.tables.dtypes import NARROW_FLOATS, is_whole

# Rounding moves the output of these by no more than it moves their input: too little in float32.
_SMOOTH = (
    *("ColumnTransformer", "FeatureUnion", "FunctionTransformer", "SimpleImputer", "PCA"),
    *(*structure.SCALERS, "PowerTransformer"),
    *("OneHotEncoder", "OrdinalEncoder", "TargetEncoder", "PolynomialFeatures"),
    *("SplineTransformer", *dense.NETWORKS, *dense.KERNEL_MACHINES),
)


def with_noticed_dtypes(
    fitted: Any, features: list[Feature], uses: list[Use], hints: Hints
) -> list[Feature]:
    """A user's code may notice any dtype, and a split or a bin how a number was rounded."""
    if structure.has_user_code(fitted):
        return list(map(_for_user_code, features, with_dtypes(features, hints), uses))
    dtypes = own_dtypes([feature.name for feature in features], hints)
    if not _notices_rounding(fitted, dtypes):
        return features
    # Many columns share one list of peers.
    peers = {id(use.peers): use.peers for use in uses}
    shared = {
        key: _shared([None if at is None else dtypes[at] for at in own])
        for key, own in peers.items()
    }
    return [
        feature.model_copy(update={"dtype": _narrow(dtype, use, shared[id(use.peers)])})
        if feature.type == "number"
        else feature
        for feature, dtype, use in zip(features, dtypes, uses, strict=True)
    ]


def _for_user_code(plain: Feature, typed: Feature, use: Use) -> Feature:
    """A column keeps its type and labels unless only the user's code reads it."""
    is_the_users = use.by_user_code and not (use.as_number or use.vocabularies)
    return typed if is_the_users or plain.type == typed.type == "number" else plain


def _notices_rounding(fitted: Any, dtypes: list[str | None]) -> bool:
    parts = list(structure.everything_in(fitted))
    kinds = {structure.kind(part) for part in parts if not dense.is_linear(part)}
    casts_by_itself = kinds <= set(trees.KINDS) - set(trees.HISTOGRAM_BOOSTERS)
    return "float16" in dtypes or not (kinds <= set(_SMOOTH) or casts_by_itself)


def _shared(dtypes: list[str | None]) -> str | None:
    """The dtype of one array that holds all these columns."""
    known = {dtype for dtype in dtypes if _is_numpy_number(dtype)}
    return np.result_type(*known).name if known and known == set(dtypes) else None


def _narrow(dtype: str | None, use: Use, shared: str | None) -> str | None:
    """Small integers count as the floats that their first step turns them into."""
    if is_whole(dtype) and _is_numpy_number(dtype):
        dtype = np.result_type(dtype, np.float16).name if use.by_ufunc else shared
    return dtype if dtype in NARROW_FLOATS else None


def _is_numpy_number(dtype: str | None) -> bool:
    return dtype in NARROW_FLOATS or (
        is_whole(dtype) and dtype != "boolean" and str(dtype).islower()
    )
