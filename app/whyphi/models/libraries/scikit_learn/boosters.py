"""XGBoost, LightGBM and CatBoost at the end of a pipeline."""

from typing import Any

import numpy as np

from whyphi.models.encoders import Steps
from whyphi.models.libraries import source_for
from whyphi.models.libraries.scikit_learn.columns import Fill, Recode, Table
from whyphi.models.libraries.scikit_learn.parts import Part
from whyphi.models.libraries.scikit_learn.uses import label_of
from whyphi.models.source import Hints, NoFastPath


def convert(booster: Any, table: Table) -> Part:
    source = source_for(booster)
    signature = source.signature(booster, Hints())
    scorers = source.convert(booster, signature)
    first = next(iter(scorers.values()))
    if not isinstance(first.encoder, Steps):
        raise NoFastPath("The booster's encoding of its input has no portable form.")
    if table.is_sparse and type(booster).__module__.startswith("xgboost"):
        # A sparse matrix leaves out its zeros, and XGBoost takes what is absent for missing.
        table = table.each([Fill(0, None)] * len(table.columns))
    columns = []
    for column, feature in zip(table.separate(), signature.features, strict=True):
        if feature.type == "category":
            codes = {label_of(label): float(code) for code, label in enumerate(feature.categories)}
            column = column.then(Recode(codes | {None: np.nan}, default=-1.0))
        columns.append(column)
    links = {scale: scorer.link for scale, scorer in scorers.items() if scorer.head is first.head}
    return Part(tuple(columns), first.head, links, first.encoder.steps, first.encoder.sources)
