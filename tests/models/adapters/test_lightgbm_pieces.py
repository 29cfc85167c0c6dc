"""A large LightGBM model is read a few rounds at a time."""

import lightgbm
import numpy as np
import pytest

from whyphi.models.adapters.lightgbm import document
from whyphi.models.trees import forest_from


@pytest.mark.parametrize("best_iteration", [0, 1, 6])
def test_the_pieces_make_up_the_rounds_that_predict(best_iteration, monkeypatch):
    monkeypatch.setattr(document, "_PIECE_BYTES", 5000)
    rows = np.random.default_rng(0).normal(size=(200, 3))
    options = {"objective": "multiclass", "num_class": 3, "num_leaves": 4, "verbose": -1}
    booster = lightgbm.train(options, lightgbm.Dataset(rows, rows.argmax(axis=1)), 11)
    booster.best_iteration = best_iteration
    forest = forest_from(document.Document.of(booster).trees(), np.zeros(3))
    np.testing.assert_allclose(forest.scores(rows), booster.predict(rows, raw_score=True))
