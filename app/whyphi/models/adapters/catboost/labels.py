"""CatBoost's categorical features. It reads their labels as text, and knows them by hashes."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from whyphi.models.adapters.catboost.hashing import label_key
from whyphi.models.encoders import Steps
from whyphi.schemas.base import Label
from whyphi.schemas.errors import InvalidInput, invalid_field
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Floats, Integers
from whyphi.tables.rows import Rows
from whyphi.tables.spelling import spell

# CatBoost reads a boolean as 0 or 1, so a feature that knows only those takes both spellings.
_FLAGS = ("0", "1", "False", "True")
_TRIAL_ROWS = 2000


def labelled_feature(name: str, stated: Sequence[Label] | None, known: Collection[int]) -> Feature:
    """`known` are the keys of the labels that the model tells apart.

    If the model was fitted on the codes of the stated labels, the feature accepts no others.
    """
    if stated is None:
        if not known or not set(known) <= {label_key("0"), label_key("1")}:
            return Feature(name=name, type="text", accepts_missing=False)
        stated = _FLAGS
    as_labels = Feature(name=name, type="category", categories=tuple(stated), accepts_missing=False)
    as_codes = _as_codes(as_labels)
    unlisted = set(known) - listed_keys(as_labels)
    if unlisted and set(known) <= listed_keys(as_codes):
        return as_codes
    if known and len(unlisted) == len(known):
        raise _unknown_labels(name)
    return as_labels


def settled_by_prediction(
    features: Sequence[Feature],
    unsettled: Collection[int],
    used: Collection[int],
    background: Rows,
    predict: Callable[[Sequence[Feature], Rows], Floats],
) -> list[Feature]:
    """Settles whether the model knows stated labels or their codes, where its file doesn't show it.

    It knows the spelling that it tells from an unseen label. The `used` columns must have one.
    """
    random = np.random.default_rng(0)
    values = background.values[random.integers(len(background.values), size=_TRIAL_ROWS)]
    for column, feature in enumerate(features):
        if feature.categories:
            values[:, column] = random.integers(len(feature.categories), size=_TRIAL_ROWS)
    rows = Rows(values, (*background.unseen, "\N{SYMBOL FOR NULL}"))

    def is_known(spelt: list[Feature], column: int) -> bool:
        without = rows.values.copy()
        without[:, column] = -len(rows.unseen)
        return bool((predict(spelt, rows) != predict(spelt, Rows(without, rows.unseen))).any())

    settled = list(features)
    for column in unsettled:
        # A combination is known only if its other features too are spelt as in training.
        later = [other for other in unsettled if other > column]
        for coded in ([], later, [column], [column, *later]):
            spelt = [_as_codes(each) if at in coded else each for at, each in enumerate(settled)]
            if is_known(spelt, column):
                settled[column] = spelt[column]
                break
        else:
            if column in used:
                raise _unknown_labels(features[column].name)
    return settled


def _as_codes(feature: Feature) -> Feature:
    return feature.model_copy(update={"accepts_unknown": False})


def _unknown_labels(name: str) -> InvalidInput:
    return invalid_field(
        f"categories.{name}",
        "The model knows none of these labels, nor their codes. Spell them as in training.",
    )


def listed_keys(feature: Feature) -> set[int]:
    return {label_key(text) for text in listed_texts(feature)}


def listed_texts(feature: Feature) -> list[str]:
    """What the model is given for each of the feature's categories."""
    if not feature.accepts_unknown:
        return [str(code) for code in range(len(feature.categories))]
    if feature.categories == _FLAGS:
        return ["0", "1", "0", "1"]
    return [_text(label) for label in feature.categories]


def distinct_texts(codes: Floats, listed: Sequence[str], rows: Rows) -> tuple[list[str], Integers]:
    """The labels in one column as CatBoost reads them, and for each row the index of its own."""
    distinct, positions = np.unique(codes, return_inverse=True)
    texts = [
        listed[code] if code >= 0 else _text(rows.unseen[-1 - code])
        for code in map(int, distinct.tolist())
    ]
    return texts, positions


def _text(label: Label) -> str:
    return spell(int(label) if isinstance(label, bool) else label)


class LabelColumn(NamedTuple):
    column: int
    listed: list[str]
    codes: dict[int, int]  # by key, for the labels that the model knows


class Hashing(NamedTuple):
    """Recodes labels by their hashes, since the model may know ones that the signature doesn't."""

    columns: tuple[LabelColumn, ...]
    then: Steps

    @property
    def sources(self) -> Integers:
        return self.then.sources

    def encode(self, rows: Rows) -> Rows:
        values = rows.values.copy()
        for column, listed, codes in self.columns:
            texts, positions = distinct_texts(values[:, column], listed, rows)
            values[:, column] = np.take([codes.get(label_key(t), -1) for t in texts], positions)
        return self.then.encode(Rows(values, rows.unseen))
