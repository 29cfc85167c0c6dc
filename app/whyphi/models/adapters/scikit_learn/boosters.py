"""XGBoost, LightGBM and CatBoost at the end of a pipeline."""

from typing import Any, NamedTuple

import numpy as np

from whyphi.models.adapters import source_for
from whyphi.models.adapters.scikit_learn.columns import AsText, Fill, Recode, Table
from whyphi.models.adapters.scikit_learn.parts import Part
from whyphi.models.adapters.scikit_learn.uses import label_of
from whyphi.models.encoders import Encoder, Steps
from whyphi.models.source import Hints
from whyphi.shapley.arrays import Integers
from whyphi.tables.rows import Rows


def convert(booster: Any, table: Table) -> Part:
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


class _Chain(NamedTuple):
    first: Steps
    second: Encoder

    @property
    def sources(self) -> Integers:
        return self.first.sources[self.second.sources]

    def encode(self, rows: Rows) -> Rows:
        return self.second.encode(self.first.encode(rows))


def chained(first: Steps, second: Encoder) -> Encoder:
    """One encoder after another; portable if both are."""
    chain = _Chain(first, second)
    return Steps(chain.sources, first.steps + second.steps) if isinstance(second, Steps) else chain
