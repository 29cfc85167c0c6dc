"""An offset: a column that training got as `base_margin`, `init_score` or `baseline`.

No booster records it. The booster is therefore built and verified alone, and the column is then
added to its raw score, before the link.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from whyphi.models.adapters import library_of, source_for
from whyphi.models.adapters.objectives import LOG_VALUE, Objective
from whyphi.models.encoders import Branch, Branches, Encoder, OffsetTerm, Select, Steps
from whyphi.models.model import BlackBox, Front, Head, OffsetForest, Scorer
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import InvalidInput, invalid_field
from whyphi.schemas.signature import Feature, Offset, Signature
from whyphi.schemas.specs import ModelFacts
from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.forest import Forest
from whyphi.shapley.forms import Linear
from whyphi.tables.rows import Rows
from whyphi.tables.table import Table

BOOSTERS = ("xgboost", "lightgbm", "catboost")


def final_booster(fitted: Any) -> Any:
    """The booster that gives the model's output. Any other model can't have an offset."""
    if library_of(fitted) == "scikit_learn":
        from whyphi.models.adapters.scikit_learn.structure import is_booster, stages

        if is_booster(final := next(reversed(stages(fitted)), None)):
            return final
    if library_of(fitted) not in BOOSTERS:
        raise not_a_booster()
    return fitted


def not_a_booster() -> InvalidInput:
    message = "This is only for XGBoost, LightGBM and CatBoost, alone or at the end of a pipeline."
    return invalid_field("offset", message)


def may_lack_offset(signature: Signature, libraries: Collection[str]) -> bool:
    """Whether it is a booster with a log link, as is often trained with an exposure, and none."""
    has_log_link = signature.units == LOG_VALUE.units
    return has_log_link and signature.offset is None and any(b in libraries for b in BOOSTERS)


def without_column(
    background: Table, facts: ModelFacts, name: str
) -> tuple[Table, ModelFacts, int]:
    """The background and the facts without the offset's column, and the place that it had."""
    names = facts.features or background.columns or ()
    place = names.index(name) if name in names else len(names) or background.n_columns - 1
    rest = {
        "features": facts.features and [each for each in facts.features if each != name],
        "dtypes": {each: dtype for each, dtype in facts.dtypes.items() if each != name},
    }
    if background.columns is not None:
        return background.without(name), facts.model_copy(update=rest), place
    kept = [at for at in range(background.n_columns) if at != place]
    dtypes = (background.dtypes.get(str(at)) for at in kept)
    table = replace(
        background,
        data=tuple(background.data[at] for at in kept),
        dtypes={str(at): dtype for at, dtype in enumerate(dtypes) if dtype},
        original=None,
    )
    return table, facts.model_copy(update=rest), place


def signature_with(own: Signature, offset: Offset, place: int) -> Signature:
    """The booster's signature, with the offset's column at `place` unless it has that already."""
    features, names = list(own.features), [feature.name for feature in own.features]
    is_input = offset.feature in names
    if is_input:
        place = names.index(offset.feature)
    column = features.pop(place) if is_input else Feature(name=offset.feature)
    if column.type != "number":
        raise invalid_field("offset.feature", f"The model takes {column.name!r} as a label.")
    features.insert(place, column.model_copy(update={"accepts_missing": False}))
    added = {"features": tuple(features), "offset": offset, "offset_is_input": is_input}
    return own.model_copy(update=added)


def signature_without(signature: Signature) -> Signature:
    """The signature without the offset's feature, which is what the booster itself takes."""
    features = tuple(signature.features[column] for column in _own_columns(signature))
    return signature.model_copy(update={"features": features, "offset": None})


def rows_without(rows: Rows, signature: Signature) -> Rows:
    return Rows(np.ascontiguousarray(rows.values[:, _own_columns(signature)]), rows.unseen)


def scorers_with(fitted: Any, signature: Signature, raw: Scorer) -> dict[Scale, Scorer]:
    """Every scale with its offset, from the booster's own scorer for the scale `raw`."""
    booster = final_booster(fitted)
    source: Any = source_for(booster)
    rule: tuple[Objective, float] = source.offset_rule(booster, signature)
    objective, replaced_base = rule
    if len(signature.targets) > (2 if signature.task == "classification" else 1):
        raise invalid_field("offset", "The model has several scores, and one column offsets one.")
    if len(objective.units) > 1 and objective.link is None:
        raise invalid_field("offset", "The model's objective has a link that takes no offset here.")
    if objective.is_classifier and objective.link and objective.link.kind != "logistic":
        raise invalid_field("offset", "The model has a score for each class. Fit it as binary.")
    head = _head_with(raw.head, len(raw.encoder.sources), replaced_base)
    return objective.scorers(encoder_with(raw.encoder, signature), head, 1)


def _own_columns(signature: Signature) -> Integers:
    extra = None if signature.offset_is_input else signature.offset and signature.offset.feature
    return np.flatnonzero([feature.name != extra for feature in signature.features])


def _head_with(head: Head, column: int, replaced_base: float) -> Head:
    """The same head, reading the offset from one more column."""
    if isinstance(head, Forest):
        return OffsetForest(head._replace(offset=head.offset - replaced_base))
    if isinstance(head, Linear):
        return Linear(np.vstack([head.coefficients, [1.0]]), head.intercept - replaced_base)
    assert isinstance(head, BlackBox)

    def predict(rows: Rows) -> Floats:
        own = Rows(np.ascontiguousarray(rows.values[:, :column]), rows.unseen)
        # A classifier's last column is the margin of its second class.
        return head.predict(own)[:, -1:] - replaced_base + rows.values[:, column:]

    return head._replace(predict=predict)


def encoder_with(encoder: Encoder, signature: Signature) -> Encoder:
    """An encoder that gives the same columns, and then the transformed offset."""
    assert signature.offset is not None
    own, offset = _own_columns(signature), signature.offset
    place = [feature.name for feature in signature.features].index(offset.feature)
    sources = np.append(own[encoder.sources], place)
    term = Steps(sources[-1:], (Select(sources[-1:]), OffsetTerm(offset.feature, offset.transform)))
    if isinstance(encoder, Front):
        joined = _Joined(sources, signature, encoder, term)
        reads = np.zeros((len(sources), len(signature.features)), np.bool_)
        reads[:-1, own], reads[-1, place] = encoder.reads, True
        return encoder._replace(transform=lambda rows: joined.encode(rows).values, reads=reads)
    if not isinstance(encoder, Steps):
        return _Joined(sources, signature, encoder, term)
    positions = np.arange(len(sources))
    branches = (
        Branch((Select(own), *encoder.steps), positions[:-1]),
        Branch(term.steps, positions[-1:]),
    )
    return Steps(sources, (Branches(branches),))


class _Joined(NamedTuple):
    """An encoder that has no portable form, with the offset beside it."""

    sources: Integers
    signature: Signature
    own: Encoder
    term: Steps

    def encode(self, rows: Rows) -> Rows:
        own = self.own.encode(rows_without(rows, self.signature))
        return Rows(np.hstack([own.values, self.term.encode(rows).values]), own.unseen)
