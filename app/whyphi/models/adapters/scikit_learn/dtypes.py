"""Which dtypes an estimator can notice, and what it shows of those that it was fitted on.

A threshold is a training value, or the middle of two, after the model's preprocessing. So only the
dtype of the training data reproduces many thresholds to the last bit. Other estimators keep
training values as they are.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from whyphi.models.adapters import library_of
from whyphi.models.adapters.scikit_learn import conversion, heads, structure
from whyphi.models.adapters.scikit_learn.structure import Use, find_uses
from whyphi.models.dtypes import fits_bits, is_fine, own_dtypes, with_dtypes
from whyphi.models.model import Scorer
from whyphi.models.source import Hints, NoFastPath
from whyphi.models.trees import float32_threshold
from whyphi.models.verify.threshold_search import unguarded
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forest import LEAF, Forest
from whyphi.tables.dtypes import NARROW_FLOATS, is_whole
from whyphi.tables.rows import Rows

# Rounding moves the output of these by no more than it moves their input: too little in float32.
_SMOOTH = (
    *("ColumnTransformer", "FeatureUnion", "FunctionTransformer", "SimpleImputer", "PCA"),
    *(*structure.SCALERS, "PowerTransformer"),
    *("OneHotEncoder", "OrdinalEncoder", "TargetEncoder", "PolynomialFeatures"),
    *("SplineTransformer", *heads.NETWORKS, *heads.KERNEL_MACHINES),
)

_COLUMNS = 64
_PAIRS = 4096  # for each column
_KEPT_VALUES = ("_fit_X", "data_min_", "data_max_", "max_abs_", "center_", "lambdas_")
_KEPT_ROWS = 100
_SUM_SLACK = 1e-15


def with_noticed_dtypes(
    fitted: Any, features: Sequence[Feature], hints: Hints
) -> tuple[Feature, ...]:
    """The features, each with its dtype if that can change a prediction.

    A user's code may notice any dtype. A split or a bin notices how a number was rounded.
    """
    uses = find_uses(fitted, len(features))
    if structure.has_user_code(fitted):
        return tuple(map(_for_user_code, features, with_dtypes(features, hints), uses))
    dtypes = own_dtypes([feature.name for feature in features], hints)
    if not _notices_rounding(fitted, dtypes):
        return tuple(features)
    # Many columns share one list of peers.
    peers = {id(use.peers): use.peers for use in uses}
    shared = {
        key: _shared([None if at is None else dtypes[at] for at in own])
        for key, own in peers.items()
    }
    return tuple(
        feature.model_copy(update={"dtype": _narrow(dtype, use, shared[id(use.peers)])})
        if feature.type == "number"
        else feature
        for feature, dtype, use in zip(features, dtypes, uses, strict=True)
    )


def _for_user_code(plain: Feature, typed: Feature, use: Use) -> Feature:
    """A column keeps its type and labels unless only the user's code reads it."""
    is_the_users = use.by_user_code and not (use.as_number or use.vocabularies)
    return typed if is_the_users or plain.type == typed.type == "number" else plain


def _notices_rounding(fitted: Any, dtypes: list[str | None]) -> bool:
    parts = list(structure.everything_in(fitted))
    kinds = {structure.kind(part) for part in parts if not heads.is_linear(part)}
    casts_by_itself = kinds <= set(heads.TREES) - set(heads.HISTOGRAM_BOOSTERS)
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


def trees_inside(fitted: Any, features: Sequence[Feature]) -> Scorer | None:
    with suppress(NoFastPath, InvalidInput):
        return conversion.first_trees(fitted, features)[1]
    return None


def possible_dtypes(fitted: Any, guesses: Sequence[Sequence[Feature]], rows: Rows) -> list[bool]:
    """Whether the model may have been fitted on each guess: float64 first, then float32 ones."""
    verdicts = [True] * len(guesses)
    with suppress(NoFastPath, InvalidInput):
        met = [_thresholds_met(fitted, features, rows) for features in guesses]
        verdicts = [
            all(len(other - own) < 3 + 3 * len(own - other) for other in met) for own in met
        ]
    dtype = kept_dtype(fitted)
    if dtype == "float64" and verdicts[0]:
        return [True, *[False] * len(guesses[1:])]
    if dtype == "float32" and any(verdicts[1:]):
        return [False, *verdicts[1:]]
    return verdicts


def kept_dtype(fitted: Any) -> str | None:
    """The dtype of the training values that the model has kept, if they all show the same."""
    kept = np.concatenate([np.empty(0), *(each.ravel() for each in _kept(fitted))])
    kept = kept[is_fine(kept) & ~fits_bits(kept, 8)]
    is_narrow = fits_bits(kept, 24)
    if (summed := _summed_dtype(fitted)) or not len(kept):
        return summed
    if not is_narrow.any():
        return "float64"
    # A user's code may cast by itself.
    if len(kept) < 2 or not is_narrow.all() or structure.has_user_code(fitted):
        return None
    return "float16" if fits_bits(kept, 11).all() else "float32"


def _summed_dtype(fitted: Any) -> str | None:
    """The dtype that a stored mean shows: sums of float16 are coarse, those of decimals short."""
    verdicts = []
    for part in structure.everything_in(fitted):
        if (
            structure.kind(part) in ("StandardScaler", "PCA")
            and np.asarray(part.mean_).dtype == np.float64
        ):
            count = getattr(part, "n_samples_seen_", None)
            sums = part.mean_ * (part.n_samples_ if count is None else count)
            spread = np.sqrt(part.var_) if getattr(part, "var_", None) is not None else 0.0
            units = np.ldexp(sums, 21 - np.frexp(np.abs(part.mean_) + spread)[1])
            is_coarse = np.abs(units - np.rint(units)) <= _SUM_SLACK * np.abs(units)
            short = np.array([float(f"{each:.10g}") for each in sums])
            is_decimal = np.abs(sums - short) <= 10 * _SUM_SLACK * np.abs(sums)
            kinds = np.where(is_coarse, "float16", np.where(is_decimal, "float64", ""))
            verdicts += kinds[is_fine(sums, 1e-12)].tolist()
    if 2 * verdicts.count("float16") > len(verdicts):
        return "float16"
    # An imputed mean spoils a column's sum, and hardly any is decimal by chance.
    return "float64" if 100 * verdicts.count("float64") > len(verdicts) else None


def _kept(fitted: Any) -> Iterator[Any]:
    """Arrays of training values, or of what was computed in their dtype."""
    for part in structure.everything_in(fitted):
        state = vars(part) if structure.kind(part) else {}
        arrays = [state.get(name) for name in _KEPT_VALUES]
        for edges in state.get("bin_edges_", ()):
            # An inner edge may be interpolated in float64, so only short ones show anything.
            arrays += [edges[[0, -1]], edges[fits_bits(edges, 11) & fits_bits(edges, 14).all()]]
        arrays += [state["quantiles_"][[0, -1]]] if "quantiles_" in state else []
        # A wide mean says nothing, since narrow values are often summed as float64.
        arrays += [state["mean_"]] if np.asarray(state.get("mean_")).itemsize < 8 else []
        for array in arrays:
            if isinstance(array, np.ndarray) and array.dtype.kind == "f":
                yield array[:_KEPT_ROWS]


def _thresholds_met(fitted: Any, features: Sequence[Feature], rows: Rows) -> set[tuple[int, float]]:
    """The columns and thresholds, of the first trees in the model, that these rows reproduce."""
    estimator, scorer = conversion.first_trees(fitted, features)
    forest = scorer.head
    assert isinstance(forest, Forest)
    encoded = unguarded(scorer.encoder).encode(rows).values
    is_split = forest.left != LEAF
    columns, thresholds = forest.column[is_split], forest.threshold[is_split]
    met = set()
    for column in np.argsort(-np.bincount(columns), kind="stable")[:_COLUMNS].tolist():
        values = np.unique(encoded[np.isfinite(encoded[:, column]), column])
        found = np.intersect1d(
            thresholds[columns == column], _possible_thresholds(estimator, values)
        )
        met |= {(column, threshold) for threshold in found.tolist()}
    return met


def _possible_thresholds(estimator: Any, values: Floats) -> Floats:
    """The thresholds that the estimator's library could make from these ascending values."""
    library = library_of(estimator)
    if library == "xgboost":
        return float32_threshold(values.astype(np.float32), strict=True)
    if library == "lightgbm":
        return np.nextafter(_middles(values), np.inf)
    if structure.kind(estimator) in heads.HISTOGRAM_BOOSTERS:
        return _middles(values)
    middles = _middles(values.astype(np.float32).astype(np.float64))
    return float32_threshold(middles.astype(np.float32) if library == "catboost" else middles)


def _middles(values: Floats) -> Floats:
    """Of each value and one of the next few, since a node holds only some of the values."""
    reach = min(len(values), 2 + _PAIRS // max(len(values), 1))
    sums = [values[:-gap] + values[gap:] for gap in range(1, reach)]
    return np.concatenate([np.empty(0), *sums]) / 2
