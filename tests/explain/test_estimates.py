import numpy as np
import pytest

import whyphi
from tests.support.oracle import brute_force
from whyphi.schemas.errors import InvalidInput

every_estimator = pytest.mark.parametrize("name", ["kernel", "permutation", "sampling"])


def predict(rows):
    rows = np.nan_to_num(np.asarray(rows, float), nan=2.0)
    return np.tanh(rows.sum(axis=1) / 3) + rows[:, 0] * rows[:, 4] * (rows[:, 7] > 0)


def table(n_rows, n_columns):
    generator = np.random.default_rng(0)
    shape = (n_rows, n_columns)
    return np.where(generator.random(shape) < 0.1, np.nan, generator.normal(size=shape))


@every_estimator
def test_estimates_with_groups_weights_and_gaps_in_any_batch_position(name):
    rows, background, weights = table(104, 10)[:4], table(104, 10)[4:], np.arange(1, 101)
    names = list("abcdefghij")
    explainer = whyphi.Explainer(
        predict, background, {"abc": names[:3]}, weights=weights, features=names, threads=2
    )
    result = explainer.explain(rows, explainer=name, max_evaluations=9000)
    players = [[names.index(letter) for letter in player] for player in explainer.players]
    for index, row in enumerate(rows):
        truth, _ = brute_force(predict, row, background, weights=weights, players=players)
        assert (np.abs(result.phi[index] - truth) < 4 * result.sampling_error[index]).all()
        alone = explainer.explain(row[None], explainer=name, max_evaluations=9000)
        np.testing.assert_array_equal(alone.phi[0], result.phi[index])
    assert not result.exact.any()
    assert (result.evaluations <= 9000).all()


@every_estimator
def test_the_minimum_that_a_refusal_names_is_enough(name):
    explainer = whyphi.Explainer(predict, table(100, 10))
    row = np.ones((1, 10))
    with pytest.raises(InvalidInput, match="at least") as refusal:
        explainer.explain(row, explainer=name, max_evaluations=10)
    minimum = next(int(word) for word in refusal.value.detail.split() if word.isdigit())
    assert explainer.explain(row, explainer=name, max_evaluations=minimum).evaluations[0] <= minimum


@pytest.mark.parametrize(("name", "limit"), [("kernel", 200), ("sampling", 20)])
def test_too_many_features_are_refused(name, limit):
    background = table(3, limit + 1)
    with pytest.raises(InvalidInput, match=f"up to {limit} features"):
        whyphi.Explainer(predict, background).explain(background[:1], explainer=name)


@pytest.mark.parametrize(
    ("share_set", "cap", "expected"),
    [(1.0, 30_000, "permutation"), (1.0, 50_000, "kernel"), (0.1, 15_000, "kernel")],
)
def test_auto_takes_kernel_if_it_can_afford_every_background_row(share_set, cap, expected):
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(201, 40)) * (generator.random((201, 40)) < share_set)
    explainer = whyphi.Explainer(predict, rows[1:])
    result = explainer.explain(rows[:1], max_evaluations=cap)
    assert result.explainer == result.stats[0].method == expected
    by_name = explainer.explain(rows[:1], explainer=expected, max_evaluations=cap)
    np.testing.assert_array_equal(result.phi, by_name.phi)


@pytest.mark.parametrize(("method", "n_calls"), [("kernel", 3), ("permutation", 2), ("exact", 2)])
def test_a_lone_row_takes_few_calls_and_is_explained_as_in_a_batch(method, n_calls):
    calls = []

    def predict(rows):
        calls.append(len(rows))
        return np.tanh(rows.sum(axis=1))

    rows = np.random.default_rng(0).normal(size=(7, 10))
    explainer = whyphi.Explainer(predict, rows[2:])
    batch = explainer.explain(rows[:2], explainer=method, max_evaluations=1000)
    calls.clear()
    alone = explainer.explain(rows[0], explainer=method, max_evaluations=1000)
    assert len(calls) == n_calls
    assert alone.prediction[0] == pytest.approx(predict(rows)[0], abs=1e-15)
    np.testing.assert_allclose(alone.phi[0], batch.phi[0], atol=1e-14)
