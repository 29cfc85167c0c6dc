"""Where a pipeline can be cut into a front and a rest, and what its steps are known to read."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.feature_selection import SelectorMixin
from sklearn.pipeline import Pipeline

from whyphi.models.adapters import front_calls
from whyphi.models.adapters.scikit_learn import conversion, scales, structure
from whyphi.models.adapters.scikit_learn.preprocessing import COLUMN_WISE
from whyphi.models.cuts import Bound, Cut
from whyphi.models.encoders import unchanged
from whyphi.models.model import Model, Scorer
from whyphi.schemas.signature import Feature, Signature
from whyphi.shapley.forms import Linear

# Other libraries' steps that make each column from one other, by the start of their full name.
_COLUMN_WISE_ELSEWHERE = (
    *(f"category_encoders.{name}." for name in ("one_hot", "ordinal", "count", "woe", "binary")),
    *(f"category_encoders.{name}." for name in ("target_encoder", "m_estimate", "james_stein")),
    *(f"category_encoders.{name}." for name in ("cat_boost", "leave_one_out", "basen", "glmm")),
    *(f"feature_engine.{name}." for name in ("encoding", "discretisation", "transformation")),
    *(f"feature_engine.{name}." for name in ("selection", "scaling", "outliers.winsorizer")),
    *(f"feature_engine.imputation.{name}." for name in ("mean_median", "arbitrary_number")),
    *(f"feature_engine.imputation.{name}." for name in ("categorical", "end_tail")),
    "feature_engine.imputation.missing_indicator.",
    "optbinning.binning.binning_process.",
    f"{front_calls.__name__}.ScorecardBins",
)


def cuts(fitted: Any, signature: Signature) -> Iterator[Cut]:
    """The shortest front first: the more steps we compute ourselves, the faster a request is."""
    stages = structure.stages(fitted)
    n_features = len(signature.features)
    if len(stages) == 1 and structure.is_ebm(stages[0]):
        yield _ebm_cut(stages[0], signature)
    if not conversion.may_have_head(stages[-1]):
        return
    bound = Bound(np.eye(n_features, dtype=np.bool_), np.ones(n_features, np.bool_))
    for count in range(1, len(stages)):
        bound, rest = _bound_after(stages[count - 1], bound), stages[count:]
        if not any(map(structure.has_user_code, rest)):
            is_xgboost = len(rest) == 1 and type(rest[0]).__module__.startswith("xgboost")
            code = partial(front_calls.through_steps, stages[:count], is_xgboost)
            yield Cut(code, Pipeline([(str(at), step) for at, step in enumerate(rest)]), bound)


def _ebm_cut(ebm: Any, signature: Signature) -> Cut:
    """Its scores are the plain sum of its terms, each of which reads the features that it lists."""
    intercept = np.atleast_1d(ebm.intercept_).astype(np.float64)
    n_scores, terms = len(intercept), ebm.term_features_
    head = Linear(np.tile(np.eye(n_scores), (len(terms), 1)), intercept)
    may_read = np.array([np.isin(range(len(signature.features)), term) for term in terms])
    may_read = may_read.repeat(n_scores, axis=0)
    columns = tuple(Feature(name=f"term {place}") for place in range(len(may_read)))
    encoder = unchanged(len(columns))
    rest = Model(
        signature.model_copy(update={"features": columns}),
        {scale: Scorer(encoder, head, link) for scale, link in scales.links(ebm).items()},
    )
    return Cut(
        partial(front_calls.ebm_terms, ebm), rest, Bound(may_read, may_read.sum(axis=1) == 1)
    )


def _bound_after(transformer: Any, bound: Bound) -> Bound:
    for step in structure.stages(transformer):
        name = structure.kind(step)
        if name == "ColumnTransformer":
            bound = _side_by_side(step, bound)
        elif name == "PolynomialFeatures" and len(bound.may_read) == step.n_features_in_:
            may_read = np.asarray((step.powers_ > 0) @ bound.may_read)
            bound = Bound(may_read, may_read.sum(axis=1) <= 1)
        elif not structure.is_identity(step):
            may_read = np.atleast_2d(bound.may_read.any(axis=0))
            reads_one = (_is_column_wise(step) and bound.reads_one.all()) or may_read.sum() <= 1
            bound = Bound(may_read, np.array([reads_one]))
    return bound


def _side_by_side(step: Any, bound: Bound) -> Bound:
    width = max(place.stop for place in step.output_indices_.values())
    made = Bound(np.zeros((width, bound.may_read.shape[1]), np.bool_), np.ones(width, np.bool_))
    for name, part, positions in structure.branches(step, step.n_features_in_):
        place = step.output_indices_[name]
        made.may_read[place], made.reads_one[place] = _bound_after(part, _take(bound, positions))
    return made


def _take(bound: Bound, positions: Sequence[int]) -> Bound:
    if len(bound.may_read) == 1:
        return bound
    return Bound(bound.may_read[list(positions)], bound.reads_one[list(positions)])


def _is_column_wise(step: Any) -> bool:
    """By its exact class, since a subclass may do anything."""
    name = structure.kind(step)
    if name == "FunctionTransformer":
        return isinstance(step.func, np.ufunc)
    if name:
        return name in COLUMN_WISE or isinstance(step, SelectorMixin)
    return f"{type(step).__module__}.{type(step).__name__}".startswith(_COLUMN_WISE_ELSEWHERE)
