import numpy as np
import pytest

from tests.support.forests import predict, random_forest, random_rows
from tests.support.oracle import brute_force
from whyphi.shapley import tree
from whyphi.shapley.game import References


@pytest.mark.parametrize("seed", range(20))
def test_values_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    forest = random_forest(rng, 7, 4, 6)
    background, rows = random_rows(rng, 9, 7), random_rows(rng, 2, 7)
    weights = rng.dirichlet(np.ones(9))
    references = References(background, weights, np.array([0, 1, 2, 2, 3, 4, 0]), 5)
    players = [[0, 6], [1], [2, 3], [4], [5]]
    phi = tree.shapley_values(tree.prepare(forest, 0, 1.0, references, 2**28), rows)
    for row, values in zip(rows, phi, strict=True):
        expected, _ = brute_force(
            lambda hybrids: predict(forest, hybrids)[:, 0],
            row,
            background,
            weights=weights,
            players=players,
        )
        np.testing.assert_allclose(values, expected, atol=1e-12)
