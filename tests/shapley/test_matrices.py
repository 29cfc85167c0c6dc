import numpy as np
import pytest

from whyphi.shapley.native.matrices import (
    add_product,
    dot_rows,
    invert,
    padded_zeros,
    quadratic_forms,
    weighted_gram,
)


def padded(values):
    matrix = padded_zeros(*values.shape)
    matrix[:, : values.shape[1]] = values
    return matrix


@pytest.mark.parametrize("n_rows", [1, 7, 8, 9, 20])
@pytest.mark.parametrize(("depth", "width"), [(1, 1), (64, 8), (150, 19)])
def test_a_product_is_added_to_the_target_and_to_nothing_beyond_its_padding(n_rows, depth, width):
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(n_rows, depth + 3)), rng.normal(size=(depth, width))
    target = padded(np.ones((n_rows + 11, width)))
    add_product(target[:n_rows], padded(left), padded(right))
    expected = np.vstack([left[:, :depth] @ right, np.zeros((11, width))]) + 1
    np.testing.assert_allclose(target, padded(expected), atol=1e-12)


@pytest.mark.parametrize(("n_rows", "width"), [(1, 1), (8, 8), (65, 9), (150, 43)])
def test_symmetric_products_match_numpy(n_rows, width):
    rng = np.random.default_rng(0)
    matrix, weights = padded(rng.normal(size=(n_rows, width))), rng.random(n_rows)
    gram, forms = padded_zeros(matrix.shape[1], width), np.empty(n_rows)
    weighted_gram(gram, matrix, weights)
    np.testing.assert_allclose(gram, matrix.T * weights @ matrix, atol=1e-12)
    quadratic_forms(matrix, gram, padded_zeros(8, width), forms)
    np.testing.assert_allclose(forms, (matrix @ gram * matrix).sum(axis=1))
    assert dot_rows(matrix, n_rows - 1, gram, 0) == pytest.approx(matrix[-1] @ gram[0])


@pytest.mark.parametrize("size", [1, 7, 8, 60])
def test_inverting_also_solves(size):
    rng = np.random.default_rng(0)
    terms, targets = rng.normal(size=(size, 2 * size)), rng.normal(size=(size, 1))
    gram = terms @ terms.T
    system = padded(np.hstack([gram, targets]))
    invert(system)
    expected = np.linalg.solve(gram, np.hstack([np.eye(size), targets]))
    np.testing.assert_allclose(system, padded(expected), atol=1e-10)
