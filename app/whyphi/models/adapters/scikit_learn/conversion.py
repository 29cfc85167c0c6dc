"""Converts an estimator, and the preprocessing before it, to portable scorers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from whyphi.models.adapters import source_for
from whyphi.models.adapters.scikit_learn import heads, scales, structure
from whyphi.models.adapters.scikit_learn.columns import (
    AsText,
    Column,
    ColumnSet,
    Fill,
    Recode,
    compile_columns,
)
from whyphi.models.adapters.scikit_learn.ensembles import ENSEMBLES, Part, isolation_forest, stack
from whyphi.models.adapters.scikit_learn.preprocessing import checked, transform, validated
from whyphi.models.adapters.scikit_learn.structure import find_uses, label_of
from whyphi.models.encoders import Encoder, Precision, Steps
from whyphi.models.links import Link
from whyphi.models.model import Head, Scorer
from whyphi.models.source import Hints, NoFastPath, quietly
from whyphi.schemas.base import Scale
from whyphi.schemas.signature import Feature, Signature
from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.forest import Forest
from whyphi.tables.dtypes import NARROW_FLOATS
from whyphi.tables.rows import Rows

_HEADS: dict[str, Callable[[Any, ColumnSet], tuple[tuple[Column, ...], Head]]] = {
    **dict.fromkeys(heads.TREES, heads.forest),
    **dict.fromkeys(heads.NETWORKS, heads.network),
    **dict.fromkeys(heads.KERNEL_MACHINES, heads.kernel_machine),
}
_STACKS = ("StackingClassifier", "StackingRegressor")
_REASONS = {
    "ClassifierChain": "Each model in a chain reads the labels that those before it predict.",
    "KNeighborsClassifier": "Which neighbours are nearest depends on all features together.",
    "KNeighborsRegressor": "Which neighbours are nearest depends on all features together.",
    "AdaBoostRegressor": "AdaBoostRegressor takes the median of its members, not their sum.",
}


@quietly()
def convert(fitted: Any, signature: Signature) -> dict[Scale, Scorer]:
    features = signature.features
    part = _convert(fitted, _raw(features)._replace(is_sparse=signature.container == "sparse"))
    encoder = _encoder(fitted, features, part)
    return {
        scale: Scorer(encoder, part.head_for(scale), part.links[scale])
        for scale in signature.units
        if scale in part.links
    }


def may_have_head(final: Any) -> bool:
    """Whether a pipeline's last step is of a kind that has a closed form."""
    is_known = structure.kind(final) in (
        *_HEADS,
        *ENSEMBLES,
        *_STACKS,
        "RFE",
        "RFECV",
        "IsolationForest",
    )
    return is_known or structure.is_booster(final) or heads.is_linear(final)


def convert_steps(fitted: Any, steps: Sequence[Any], signature: Signature) -> Steps:
    """A pipeline's first steps alone, which make the signature's engineered columns."""
    if any(column.type != "number" for column in signature.engineered):
        raise NoFastPath("Portable steps make only numbers.")
    table = _raw(signature.features)
    for step in steps:
        table = transform(step, table)
    columns = [
        checked(table.take([place]), allows_missing=column.accepts_missing).separate()[0]
        for place, column in enumerate(signature.engineered)
    ]
    return compile_columns(columns, signature.features, find_uses(fitted, len(signature.features)))


def first_trees(fitted: Any, features: Sequence[Feature]) -> tuple[Any, Scorer]:
    """The first model of trees at any depth, and its scores, even inside a black box."""
    waiting = [(fitted, _raw(features))]
    while waiting:
        estimator, table = waiting.pop(0)
        with suppress(NoFastPath):
            *transformers, final = structure.stages(estimator)
            for transformer in transformers:
                table = transform(transformer, table)
            if structure.is_booster(final) or structure.kind(final) in heads.TREES:
                part = _convert(final, table)
                if isinstance(part.head, Forest):
                    return final, Scorer(_encoder(fitted, features, part), part.head)
            waiting += _members(final, table)
    raise NoFastPath("The model holds no trees behind steps that keep columns apart.")


def _encoder(fitted: Any, features: Sequence[Feature], part: Part) -> Encoder:
    steps = compile_columns(part.columns, features, find_uses(fitted, len(features)))
    if (last := part.last_encoder) is None:
        return steps
    return steps.then(last) if isinstance(last, Steps) else _ChainedEncoder(steps, last)


def _members(ensemble: Any, table: ColumnSet) -> list[tuple[Any, ColumnSet]]:
    return [
        (member, table if subset is None else table.take(subset))
        for member, subset in structure.members(ensemble)
    ]


def _raw(features: Sequence[Feature]) -> ColumnSet:
    columns = []
    for index, feature in enumerate(features):
        dtype = feature.dtype if feature.dtype in NARROW_FLOATS else "float64"
        columns.append(Column(index, feature.name, dtype=cast(Precision, dtype)))
    return ColumnSet(tuple(columns)).rounded()


def _convert(estimator: Any, table: ColumnSet) -> Part:
    *transformers, final = structure.stages(estimator)
    for transformer in transformers:
        table = transform(transformer, table)
    name = structure.kind(final)
    if structure.is_booster(final):
        return _booster_part(final, table)
    if name in ("RFE", "RFECV"):
        return _convert(final.estimator_, transform(final, table))
    if name in ENSEMBLES:
        return ENSEMBLES[name](final, [_convert(*member) for member in _members(final, table)])
    if name in _STACKS:
        parts = [_convert(*member) for member in _members(final, table)]
        return stack(final, parts, partial(_passed_through, table))
    if name == "IsolationForest":
        return isolation_forest(final, table.separate())
    to_head = heads.linear if heads.is_linear(final) else _HEADS.get(name)
    if to_head is None:
        raise NoFastPath(_REASONS.get(name, f"No closed form is known for {type(final).__name__}."))
    if name not in heads.HISTOGRAM_BOOSTERS:  # which take infinite values
        table = validated(final, table)
    return Part(*to_head(final, table), scales.links(final))


def _passed_through(table: ColumnSet, coefficients: Floats) -> Part:
    table = checked(table, allows_missing=False)
    return Part(*heads.folded(table, coefficients, 0.0), {"raw": Link()})


def _booster_part(booster: Any, table: ColumnSet) -> Part:
    source = source_for(booster)
    signature = source.signature(booster, Hints())
    scorers = source.convert(booster, signature)
    first = next(iter(scorers.values()))
    if table.is_sparse and type(booster).__module__.startswith("xgboost"):
        # A sparse matrix leaves out its zeros, and XGBoost takes what is absent for missing.
        table = table.each([Fill(0, None)] * len(table.columns))
    columns = []
    for column, feature in zip(table.separate(), signature.features, strict=True):
        if feature.type == "category":
            codes = {label_of(label): float(code) for code, label in enumerate(feature.categories)}
            column = column.then(Recode(codes | {None: np.nan}, default=-1.0))
        elif feature.type == "text":
            column = column.then(AsText())
        columns.append(column)
    links = {scale: scorer.link for scale, scorer in scorers.items() if scorer.head is first.head}
    is_plain = isinstance(first.encoder, Steps) and not first.encoder.steps
    return Part(tuple(columns), first.head, links, None if is_plain else first.encoder)


class _ChainedEncoder(NamedTuple):
    first: Steps
    second: Encoder

    @property
    def sources(self) -> Integers:
        return self.first.sources[self.second.sources]

    def encode(self, rows: Rows) -> Rows:
        return self.second.encode(self.first.encode(rows))
