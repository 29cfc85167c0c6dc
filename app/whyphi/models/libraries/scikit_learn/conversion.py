"""Converts an estimator, and the preprocessing before it, to portable scorers."""

from collections.abc import Callable
from typing import Any

from whyphi.models.libraries.scikit_learn import boosters, dense, scales, structure, trees
from whyphi.models.libraries.scikit_learn.columns import Column, Table
from whyphi.models.libraries.scikit_learn.compiling import compile_columns
from whyphi.models.libraries.scikit_learn.ensembles import ENSEMBLES
from whyphi.models.libraries.scikit_learn.parts import Part
from whyphi.models.libraries.scikit_learn.prediction import silence_routine_warnings
from whyphi.models.libraries.scikit_learn.preprocessing import transform, validated
from whyphi.models.libraries.scikit_learn.uses import find_uses
from whyphi.models.model import Head, Scorer
from whyphi.models.source import NoFastPath
from whyphi.schemas.base import Scale
from whyphi.schemas.signature import Signature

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
    raw = Table(tuple(Column(index, feature.name) for index, feature in enumerate(features)))
    part = _convert(fitted, raw)
    steps = compile_columns(part.columns, features, find_uses(fitted, len(features)))
    encoder = steps if part.last_encoder is None else boosters.chained(steps, part.last_encoder)
    return {
        scale: Scorer(encoder, part.head, part.links[scale])
        for scale in signature.units
        if scale in part.links
    }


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
        parts = [
            _convert(member, table if subset is None else table.take(subset))
            for member, subset in structure.members(final)
        ]
        return ENSEMBLES[name](final, parts)
    to_head = dense.linear if dense.is_linear(final) else _HEADS.get(name)
    if to_head is None:
        raise NoFastPath(_REASONS.get(name, f"No closed form is known for {type(final).__name__}."))
    if name not in trees.HISTOGRAM_BOOSTERS:  # which take infinite values
        table = validated(final, table)
    return Part(*to_head(final, table), scales.links(final))
