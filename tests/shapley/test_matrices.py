import numpy as np
import pytest

from whyphi.shapley.native.matrices import add_product, invert, padded_zeros


def padded(values):
    matrix = padded_zeros(*values.shape)
    matrix[:, : values.shape[1]] = values
    return matrix


@pytest.mark.parametrize("n_rows", [1, 2, 3, 4, 9])
@pytest.mark.parametrize(("depth", "width"), [(1, 1), (64, 8), (150, 19)])
def test_a_product_is_added_to_the_target_and_to_nothing_beyond_it(n_rows, depth, width):
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(n_rows + 2, depth + 3)), rng.normal(size=(depth, width))
    target = padded(np.ones((n_rows + 3, width)))
    add_product(target[:n_rows], left, padded(right))
    expected = np.vstack([left[:n_rows, :depth] @ right, np.zeros((3, width))]) + 1
    np.testing.assert_allclose(target, padded(expected), atol=1e-12)


@pytest.mark.parametrize("size", [1, 7, 8, 60])
def test_inverting_also_solves(size):
    rng = np.random.default_rng(0)
    terms, targets = rng.normal(size=(size, 2 * size)), rng.normal(size=(size, 1))
    gram = terms @ terms.T
    system = padded(np.hstack([gram, targets]))
    invert(system)
    expected = np.linalg.solve(gram, np.hstack([np.eye(size), targets]))
    np.testing.assert_allclose(system, padded(expected), atol=1e-10)
