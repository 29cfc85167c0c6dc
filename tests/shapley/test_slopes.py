"""`deep` and `gradient`, against plain implementations that share no code with them."""

import numpy as np
import pytest

from tests.support import heads
from tests.support.heads import AMPLE, Question, tied_rows
from whyphi.explain.methods import RECIPES
from whyphi.models.links import Link
from whyphi.shapley.forms import Layer, Network

CURVES = {
    "identity": lambda value: value,
    "relu": lambda value: np.maximum(value, 0),
    "tanh": np.tanh,
    "logistic": lambda value: 1 / (1 + np.exp(-value)),
    "exp": np.exp,
}
LINKS = [
    (Link(), 2, 1),
    (Link("margin"), 1, 0),
    (Link("logistic", 2.0), 1, 0),
    (Link("sigmoid"), 2, 1),
    (Link("exp", 0.5), 1, 0),
    (Link("softmax", 1.5), 3, 2),
    (Link("one_vs_rest"), 3, 1),
]
PLAYERS = [0, 1, 1, 2, 3]


def ask(link, n_scores, target, activations=("relu", "tanh", "logistic")):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(5, 5))
    rows[:, 4] = 1
    head = heads.network(rng, 5, n_scores, activations)
    return Question(head, rows[1:], link, target, [1, 2, 3, 10], PLAYERS), rows[0]


def rescale(layers, row, reference):
    """Carries each input's share of every unit's change forwards: (inputs, outputs)."""
    shares = np.diag(row - reference)
    for weights, bias, curve in layers:
        own, other = row @ weights + bias, reference @ weights + bias
        row, reference = CURVES[curve](own), CURVES[curve](other)
        shares = shares @ weights * (row - reference) / (own - other)
    return shares


def integrated_gradients(question, row, steps=4000):
    """By the midpoint rule and central differences, through `predict` alone."""
    by_column = np.zeros(len(row))
    for reference, weight in zip(*question.references[:2], strict=True):
        path = reference + (np.arange(steps)[:, None] + 0.5) / steps * (row - reference)
        for column, nudge in enumerate(np.diag(row - reference) * 1e-6):
            change = question.predict(path + nudge) - question.predict(path - nudge)
            by_column[column] += weight * change.mean() / 2e-6
    return np.bincount(PLAYERS, by_column)


@pytest.mark.parametrize(
    ("link", "n_scores", "target", "last"),
    [
        (Link(), 2, 1, ([[0], [1]], 0, "identity")),
        (Link("margin"), 1, 0, ([[-1]], 0, "identity")),
        (Link("logistic", 2.0), 1, 0, ([[-2]], 0, "logistic")),
        (Link("exp", 0.5), 1, 0, ([[0.5]], 0, "exp")),
        (Link("softmax"), 2, 1, ([[-1], [1]], 0, "logistic")),
    ],
)
def test_deep_is_the_rescale_rule(link, n_scores, target, last):
    question, row = ask(link, n_scores, target)
    layers = [*question.scorer.head.layers, last]
    expected = sum(
        weight * rescale(layers, row, reference)[:, 0]
        for reference, weight in zip(*question.references[:2], strict=True)
    )
    question.assert_close(question.solve("deep", row).phi, np.bincount(PLAYERS, expected), row)


@pytest.mark.parametrize(("link", "n_scores", "target"), LINKS)
@pytest.mark.parametrize("size", [1e-7, 1, 30])
def test_deep_adds_up_through_every_link(link, n_scores, target, size):
    rng = np.random.default_rng(0)
    rows = size * tied_rows(rng, 9000, 5)  # more than one block, and some equal to the row
    question = Question(heads.network(rng, 5, n_scores, ("relu", "relu")), rows, link, target)
    gap = question.predict(rows[0])[0] - question.predict(rows).mean()
    question.assert_close(question.solve("deep", rows[0]).phi.sum(), gap, rows[0])


@pytest.mark.parametrize("method", ["deep", "gradient"])
def test_a_linear_network_gets_its_shapley_values(method):
    question, row = ask(Link(), 1, 0, activations=("identity",))
    question.assert_close(question.solve(method, row).phi, question.truth(row), row)


def test_deep_differs_from_the_shapley_values_where_inputs_interact():
    head = Network((Layer(np.array([[3.0], [1.0]]), np.array([-3.0]), "relu"),))
    question = Question(head, np.zeros((1, 2)))
    assert question.solve("deep", np.ones(2)).phi.tolist() == [0.75, 0.25]
    assert question.truth(np.ones(2)).tolist() == [0.5, 0.5]
    assert RECIPES["deep"].kind == RECIPES["gradient"].kind == "approximate"


@pytest.mark.parametrize(("link", "n_scores", "target"), LINKS)
def test_gradient_approaches_integrated_gradients(link, n_scores, target):
    question, row = ask(link, n_scores, target)
    solution = question.solve("gradient", row, AMPLE._replace(max_evaluations=20_000))
    expected = integrated_gradients(question, row)
    assert (np.abs(solution.phi - expected) <= 5 * solution.standard_error).all()
    assert solution.standard_error.max() < 0.01 * np.abs(expected).max()
    assert solution.phi[3] == 0


def test_gradients_intervals_cover():
    question, row = ask(Link("softmax"), 3, 0)
    expected, covered = integrated_gradients(question, row), []
    for seed in range(150):
        budget = AMPLE._replace(max_evaluations=320, seed=seed)
        solution = question.solve("gradient", row, budget)
        covered += list(np.abs(solution.phi - expected)[:3] <= 1.96 * solution.standard_error[:3])
    assert 0.91 <= np.mean(covered) <= 0.98


def test_gradient_honours_its_budget():
    question, row = ask(Link(), 1, 0)
    for cap in (32, 63, 1000, 17_000):
        solution = question.solve("gradient", row, AMPLE._replace(max_evaluations=cap))
        assert cap / 2 < solution.evaluations <= cap

    loose = question.solve("gradient", row, AMPLE._replace(tolerance=0.01))
    assert loose.converged
    assert loose.standard_error.max() <= 0.01
    assert loose.evaluations < AMPLE.max_evaluations / 2

    budget = AMPLE._replace(max_evaluations=500, tolerance=1e-9)
    tight = question.solve("gradient", row, budget)
    assert not tight.converged
    assert tight.phi.tolist() == question.solve("gradient", row, budget).phi.tolist()
