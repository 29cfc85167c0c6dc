import numpy as np
import pytest
from scipy.special import expit

from tests.support import heads
from tests.support.heads import Question, tied_rows
from whyphi.explain.methods import RECIPES
from whyphi.explain.methods.recipe import OutOfReach
from whyphi.models.links import Link
from whyphi.shapley import quadrature
from whyphi.shapley.forms import Linear, RbfMachine

CASES = [
    (heads.machine, Link(), 2, 1),
    (heads.machine, Link("margin"), 1, 0),
    (heads.linear, Link("logistic"), 1, 1),
    (heads.linear, Link("logistic", 8.0), 1, 0),
    (heads.linear, Link("sigmoid"), 2, 1),
]


@pytest.mark.parametrize(("make", "link", "n_scores", "target"), CASES)
@pytest.mark.parametrize("n_players", [1, 2, 5, 10])
def test_matches_brute_force_with_weights_and_groups(make, link, n_scores, target, n_players):
    rng = np.random.default_rng(n_players)
    players = rng.permutation([*range(n_players), 0, n_players // 2])
    rows = tied_rows(rng, 7, len(players)) - 1
    head = make(rng, len(players), n_scores)
    question = Question(head, rows[1:], link, target, rng.random(6), players)
    for row in rows[:2]:
        question.assert_close(question.solve("quadrature", row).phi, question.truth(row), row)


def test_similarities_that_underflow_to_zero():
    rng = np.random.default_rng(0)
    rows = tied_rows(rng, 4, 5)
    rows[0, 2] = rows[1, 3] = 1e6
    question = Question(heads.machine(rng, 5, 1), rows[1:])
    question.assert_close(
        question.solve("quadrature", rows[0]).phi, question.truth(rows[0]), rows[0]
    )


@pytest.mark.parametrize("size", [0.01, 1, 10, 60])
def test_the_sigmoids_error_is_within_its_bound(size):
    rng = np.random.default_rng(0)
    for _ in range(20):
        origin, shifts = size * rng.normal(size=1), size * rng.normal(size=(1, 8))
        truth = Question(Linear(shifts.T, origin), np.zeros((1, 8)), Link("sigmoid")).truth(
            1 + np.zeros(8)
        )
        error = np.abs(quadrature.sigmoid_values(origin, shifts, np.ones(1)) - truth).max()
        assert error <= quadrature.sigmoid_error(quadrature.reach(origin, shifts)[0])


@pytest.mark.parametrize("kind", ["machine", "sigmoid"])
def test_axioms_far_past_enumeration(kind):
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(size=(4, 120)), rng.normal(size=(120, 5)) / 4
    rows[:, 1], weights[1] = rows[:, 0], weights[0]
    rows[:, 2] = 7
    if kind == "machine":
        question = Question(RbfMachine(weights.T, np.ones((5, 1)), np.ones(1), 0.005), rows[1:])
    else:
        question = Question(Linear(weights[:, :1], np.ones(1)), rows[1:], Link("logistic"), 1)
    phi = question.solve("quadrature", rows[0]).phi
    gap = question.predict(rows[0])[0] - question.predict(rows[1:]).mean()
    assert phi.sum() == pytest.approx(gap, abs=1e-12)
    assert phi[0] == pytest.approx(phi[1], abs=1e-14)
    assert phi[2] == 0


def test_machines_add():
    rng = np.random.default_rng(0)
    rows, machine = tied_rows(rng, 4, 30), heads.machine(rng, 30, 2)
    first, second = (
        Question(machine, rows[1:], target=target).solve("quadrature", rows[0]).phi
        for target in (0, 1)
    )
    summed = machine._replace(
        coefficients=machine.coefficients.sum(axis=1, keepdims=True), intercept=np.zeros(1)
    )
    both = Question(summed, rows[1:]).solve("quadrature", rows[0]).phi
    np.testing.assert_allclose(both, first + second, atol=1e-12)


def test_equal_players_share_a_sigmoid_equally():
    question = Question(
        Linear(np.full((201, 1), 0.03), -np.ones(1)), np.zeros((1, 201)), Link("sigmoid")
    )
    phi = question.solve("quadrature", np.ones(201)).phi
    np.testing.assert_allclose(phi, (expit(5.03) - expit(-1)) / 201, rtol=1e-11)


@pytest.mark.parametrize(
    ("intercept", "value", "cause"), [(0.0, 1e9, "log-odds"), (-30.0, 1.0, "close to 0")]
)
def test_refuses_a_row_that_it_cannot_get_right(intercept, value, cause):
    head = Linear(np.ones((2, 1)), np.array([intercept]))
    with pytest.raises(OutOfReach, match=cause):
        Question(head, np.zeros((1, 2)), Link("logistic"), 1).solve("quadrature", np.full(2, value))


@pytest.mark.parametrize(
    ("make", "link"),
    [(heads.machine, "sigmoid"), (heads.linear, "softmax"), (heads.network, "sigmoid")],
)
def test_objects_to_other_models(make, link):
    question = Question(make(np.random.default_rng(0), 2, 3), np.zeros((1, 2)), Link(link))
    assert "only" in RECIPES["quadrature"].objection(question.setting)
