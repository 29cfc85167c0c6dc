"""Converts an estimator, and the preprocessing before it, to portable scorers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, cast

from whyphi.models.adapters.scikit_learn import boosters, dense, scales, structure, trees
from whyphi.models.adapters.scikit_learn.columns import Column, Table
from whyphi.models.adapters.scikit_learn.compiling import compile_columns
from whyphi.models.adapters.scikit_learn.ensembles import ENSEMBLES
from whyphi.models.adapters.scikit_learn.parts import Part
from whyphi.models.adapters.scikit_learn.prediction import silence_routine_warnings
from whyphi.models.adapters.scikit_learn.preprocessing import transform, validated
from whyphi.models.adapters.scikit_learn.uses import find_uses
from whyphi.models.encoders import Encoder, Precision
from whyphi.models.model import Head, Scorer
from whyphi.models.source import NoFastPath
from whyphi.schemas.base import Scale
from whyphi.schemas.signature import Feature, Signature
from whyphi.shapley.forest import Forest
from whyphi.tables.dtypes import NARROW_FLOATS

_HEADS: dict[str, Callable[[Any, Table], tuple[tuple[Column, ...], Head]]] = {
    **dict.fromkeys(trees.KINDS, trees.convert),
    **dict.fromkeys(dense.NETWORKS, dense.network),
    **dict.fromkeys(dense.KERNEL_MACHINES, dense.kernel_machine),
}
_REASONS = {
    "CalibratedClassifierCV": "Calibration bends the scores of the model inside it.",
    "StackingClassifier": "Stacking feeds the outputs of its members to another model.",
    "StackingRegressor": "Stacking feeds the outputs of its members to another model.",
    "KNeighborsClassifier": "Which neighbours are nearest depends on all features together.",
    "KNeighborsRegressor": "Which neighbours are nearest depends on all features together.",
    "AdaBoostRegressor": "AdaBoostRegressor takes the median of its members, not their sum.",
}


def convert(fitted: Any, signature: Signature) -> dict[Scale, Scorer]:
    silence_routine_warnings()
    features = signature.features
    part = _convert(fitted, _raw(features))
    encoder = _encoder(fitted, features, part)
    return {
        scale: Scorer(encoder, part.head, part.links[scale])
        for scale in signature.units
        if scale in part.links
    }


def first_trees(fitted: Any, features: Sequence[Feature]) -> tuple[Any, Scorer]:
    """The first model of trees at any depth, and its scores, even inside a black box."""
    waiting = [(fitted, _raw(features))]
    while waiting:
        estimator, table = waiting.pop(0)
        with suppress(NoFastPath):
            *transformers, final = structure.stages(estimator)
            for transformer in transformers:
                table = transform(transformer, table)
            if structure.is_booster(final) or structure.kind(final) in trees.KINDS:
                part = _convert(final, table)
                if isinstance(part.head, Forest):
                    return final, Scorer(_encoder(fitted, features, part), part.head)
            waiting += _members(final, table)
    raise NoFastPath("The model holds no trees behind steps that keep columns apart.")


def _encoder(fitted: Any, features: Sequence[Feature], part: Part) -> Encoder:
    steps = compile_columns(part.columns, features, find_uses(fitted, len(features)))
    return steps if part.last_encoder is None else boosters.chained(steps, part.last_encoder)


def _members(ensemble: Any, table: Table) -> list[tuple[Any, Table]]:
    return [
        (member, table if subset is None else table.take(subset))
        for member, subset in structure.members(ensemble)
    ]


def _raw(features: Sequence[Feature]) -> Table:
    return Table(tuple(map(_raw_column, range(len(features)), features))).rounded()


def _raw_column(index: int, feature: Feature) -> Column:
    column = Column(index, feature.name)
    return (
        column._replace(dtype=cast(Precision, feature.dtype))
        if feature.dtype in NARROW_FLOATS
        else column
    )


def _convert(estimator: Any, table: Table) -> Part:
    *transformers, final = structure.stages(estimator)
    for transformer in transformers:
        table = transform(transformer, table)
    name = structure.kind(final)
    if structure.is_booster(final):
        return boosters.convert(final, table)
    if name in ("RFE", "RFECV"):
        return _convert(final.estimator_, transform(final, table))
    if name in ENSEMBLES:
        return ENSEMBLES[name](final, [_convert(*member) for member in _members(final, table)])
    to_head = dense.linear if dense.is_linear(final) else _HEADS.get(name)
    if to_head is None:
        raise NoFastPath(_REASONS.get(name, f"No closed form is known for {type(final).__name__}."))
    if name not in trees.HISTOGRAM_BOOSTERS:  # which take infinite values
        table = validated(final, table)
    return Part(*to_head(final, table), scales.links(final))
