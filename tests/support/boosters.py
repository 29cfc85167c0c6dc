"""Compares a booster, and the file that its library saves, with brute force."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import whyphi
from tests.support.models import assert_matches, assert_predicts, mixed, take
from whyphi.models.adapters import source_for

CATEGORICAL = ["home", "grade"]


def categorical(seed=0, gaps=True):
    frame, score = mixed(seed, gaps=gaps)
    return frame.astype(dict.fromkeys(CATEGORICAL, "category")), score


def as_codes(frame):
    """The frame with codes for categories, and the labels that they stand for."""
    codes = {name: frame[name].cat.codes.replace(-1, np.nan) for name in CATEGORICAL}
    labels = {name: frame[name].cat.categories.tolist() for name in CATEGORICAL}
    return frame.assign(**codes).astype(float), labels


def awkward(rng, rows=250):
    """Ties, zeros, gaps, a constant and extreme sizes. The last 30 rows have gaps everywhere."""
    kinds = [
        lambda: rng.normal(size=rows).round(1),
        lambda: rng.normal(size=rows) * (rng.random(rows) < 0.5),
        lambda: rng.integers(-2, 3, rows).astype(float),
        lambda: 1e6 + rng.normal(size=rows) / 10,
        lambda: rng.normal(size=rows) * 1e-20,
        lambda: rng.lognormal(0, 8, rows),
    ]
    table = np.column_stack([kinds[kind]() for kind in rng.choice(len(kinds), 4, replace=False)])
    ranks = table.argsort(axis=0).argsort(axis=0) / rows
    score = 3 * ranks[:, 0] + 2 * ranks[:, 1] * (ranks[:, 2] > 0.5) + np.sin(6 * ranks[:, 3])
    has_gaps = (rng.random(4) < 0.5) | (np.arange(rows)[:, None] >= rows - 30)
    table[has_gaps & (rng.random(table.shape) < 0.15)] = np.nan
    return table, score


def generators():
    return [np.random.default_rng(seed) for seed in range(12)]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def saved(model, name="model.json"):
    """The file that the library's own `save_model` writes."""
    with TemporaryDirectory() as directory:
        getattr(model, "booster_", model).save_model(f"{directory}/{name}")
        return Path(directory, name).read_bytes()


def assert_explained(model, table, outputs, method="tree", *, file=None, rows=None, **facts):
    """`outputs` gives the library's own function for each scale, the default first.

    Checks the fitted object and its file. Rows come from the end of the table.
    """
    background = take(table, slice(-12, None))
    rows = take(table, slice(-15, -12)) if rows is None else rows
    source = source_for(model)
    for fitted in (model, source.load(file or source.dump(model))):
        explainer = whyphi.Explainer(fitted, background, threads=1, **facts)
        assert list(explainer.signature.units) == list(outputs)
        for scale, output in outputs.items():
            result = assert_matches(explainer, background, rows, output, scale=scale)
            if scale == explainer.signature.default_scale:
                assert result.explainer == method, explainer.why()
            assert "differed" not in explainer.why(scale)
        if method != "exact" and explainer.signature.task == "regression":
            assert_predicts(explainer, table, outputs["raw"])
    return explainer


def assert_row_alone_equals_batch(model, frame):
    explainer = whyphi.Explainer(model, frame[:20], threads=1)
    batch = explainer.explain(frame[20:40])
    for index, record in enumerate(frame[20:40].astype(object).to_dict("records")):
        row = {name: None if pd.isna(cell) else cell for name, cell in reversed(record.items())}
        np.testing.assert_allclose(explainer.explain(row).phi[0], batch.phi[index], atol=1e-12)
