"""Random heads of every kind, and settings around them, for testing methods without a library."""

import numpy as np

from tests.support.forests import random_tree
from tests.support.oracle import brute_force
from whyphi.explain.methods import RECIPES
from whyphi.explain.methods.recipe import SolverContext
from whyphi.models.encoders import unchanged
from whyphi.models.links import Link
from whyphi.models.model import BlackBox, Scorer
from whyphi.models.trees import build_forest
from whyphi.shapley.forms import Layer, Linear, Network, RbfMachine
from whyphi.shapley.game import Budget, EncodedBackground
from whyphi.tables.rows import Rows

AMPLE = Budget(max_evaluations=100_000, tolerance=None, seed=0)


def linear(rng, n_columns, n_scores):
    return Linear(rng.normal(size=(n_columns, n_scores)) / 2, rng.normal(size=n_scores))


def network(rng, n_columns, n_scores, activations=("relu", "tanh")):
    widths = [n_columns, *(7 for _ in activations), n_scores]
    return Network(
        tuple(
            Layer(rng.normal(size=(inputs, outputs)) / 2, rng.normal(size=outputs), activation)
            for inputs, outputs, activation in zip(
                widths, widths[1:], [*activations, "identity"], strict=False
            )
        )
    )


def machine(rng, n_columns, n_scores, n_vectors=150):
    support = rng.normal(1, size=(n_vectors, n_columns))
    coefficients = rng.normal(size=(n_vectors, n_scores))
    return RbfMachine(support, coefficients, rng.normal(size=n_scores), 0.5 / n_columns)


def boosted(rng, n_columns, n_scores):
    """Each tree adds to one score."""
    trees = [random_tree(rng, n_columns, 5, first_output=index % n_scores) for index in range(12)]
    return build_forest(trees, rng.normal(size=n_scores))


def bagged(rng, n_columns, n_scores):
    """Each tree adds to every score."""
    trees = [random_tree(rng, n_columns, 7, width=n_scores) for _ in range(3)]
    return build_forest(trees, np.zeros(n_scores))


def black_box(rng, n_columns, n_scores):
    weights = rng.normal(size=(n_columns, n_scores))
    return BlackBox(lambda rows: np.sin(np.nan_to_num(rows.values) @ weights), "It is opaque.")


def tied_rows(rng, n_rows, n_columns):
    return rng.choice([0, 0.5, 1, 2, 3], (n_rows, n_columns))


class Question:
    """A head, a link and a background."""

    def __init__(self, head, background, link=None, target=0, weights=None, players=None):
        n_rows, n_columns = background.shape
        weights = np.ones(n_rows) if weights is None else np.asarray(weights, float)
        players = np.arange(n_columns) if players is None else np.asarray(players)
        self.scorer, self.target = Scorer(unchanged(n_columns), head, link or Link()), target
        self.references = EncodedBackground(
            background, weights / weights.sum(), players, int(players.max()) + 1
        )
        self.setting = SolverContext(
            self.scorer, target, self.references, self.predict(background), 0
        )

    def predict(self, rows):
        return self.scorer.predict(Rows(np.atleast_2d(rows)))[:, self.target]

    def solve(self, method, row, budget=AMPLE):
        assert RECIPES[method].objection(self.setting) is None
        solver = RECIPES[method].prepare(self.setting)
        return solver.solve(Rows(row[None]), self.predict(row)[0], budget)

    def game(self, row):
        return RECIPES["exact"].prepare(self.setting).game(Rows(row[None]), self.predict(row)[0])

    def truth(self, row):
        rows, weights, players, count = self.references
        columns = [np.flatnonzero(players == player) for player in range(count)]
        return brute_force(self.predict, row, rows, weights=weights, players=columns)[0]

    def assert_close(self, phi, expected, row):
        """To 1e-9 of the output's scale."""
        scale = np.abs([*self.setting.reference_outputs, *self.predict(row)]).max()
        np.testing.assert_allclose(phi, expected, rtol=0, atol=1e-9 * scale)
