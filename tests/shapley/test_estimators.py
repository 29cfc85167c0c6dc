import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.oracle import brute_force
from whyphi.schemas.errors import InvalidInput
from whyphi.shapley.game import Budget, Game
from whyphi.shapley.sampling import ESTIMATORS, best_estimator

every_estimator = pytest.mark.parametrize("name", ESTIMATORS)
samplers_of_coalitions = pytest.mark.parametrize("name", ["kernel", "permutation"])


class Question:
    """A smooth model with a few steps, on features that often tie."""

    def __init__(self, n_players, n_references, seed=0, *, levels=6, predict=None):
        generator = np.random.default_rng(seed)
        layer = generator.normal(size=(n_players, 4)) / np.sqrt(n_players)
        self.predict = predict or (
            lambda rows: np.tanh(rows @ layer).sum(axis=1) + (rows[:, :3] > 0).all(axis=1) / 2
        )
        values = generator.normal(size=levels)
        self.row = generator.choice(values, n_players)
        self.background = generator.choice(values, (n_references, n_players))
        self.weights = generator.exponential(size=n_references)
        self.calls = []

    def game(self):
        def evaluate(references, coalitions):
            self.calls.append(len(references))
            return self.predict(np.where(coalitions, self.row, self.background[references]))

        prediction = self.predict(self.row[None])[0]
        return Game(
            evaluate,
            self.background != self.row,
            self.weights / self.weights.sum(),
            prediction,
            self.predict(self.background),
        )

    def solve(self, name, max_evaluations, tolerance=None, seed=0):
        self.calls.clear()
        return ESTIMATORS[name].solve(self.game(), Budget(max_evaluations, tolerance, seed))

    def minimum(self, name):
        return ESTIMATORS[name].minimum(len(self.row), len(self.background))

    def truth(self):
        return brute_force(self.predict, self.row, self.background, weights=self.weights)[0]

    def total(self):
        base = np.average(self.predict(self.background), weights=self.weights)
        return self.predict(self.row[None])[0] - base


@every_estimator
def test_any_question_adds_up_within_its_cap_and_leaves_dummies_at_zero(name):
    generator = np.random.default_rng(0)
    for seed in range(120):
        n_players = int(generator.integers(1, 10 if name == "sampling" else 24))
        n_references = int(generator.choice([1, 2, 7, 25, 60, 400]))
        question = Question(n_players, n_references, seed, levels=generator.choice([2, 3, 50]))
        question.weights **= generator.choice([0, 1, 12])
        question.background[:, -1] = question.row[-1]
        cap = int(question.minimum(name) * generator.choice([1, 1.3, 4, 12]))
        solution = question.solve(name, cap, generator.choice([None, 0.0, 0.02]), seed)

        assert solution.evaluations == sum(question.calls) <= cap
        assert solution.phi.sum() == pytest.approx(question.total(), abs=1e-11)
        assert solution.phi[-1] == 0
        if solution.standard_error is not None:
            assert solution.standard_error[-1] == 0
            assert (solution.standard_error >= 0).all()


@samplers_of_coalitions
@pytest.mark.parametrize("weight", [1e-60, 1e-310])
def test_a_reference_of_almost_no_weight_does_not_break_the_cap(name, weight):
    question = Question(80, 3, levels=1000)
    question.weights[0] = weight
    solution = question.solve(name, 5000)
    assert 4500 < solution.evaluations == sum(question.calls) <= 5000
    assert solution.phi.sum() == pytest.approx(question.total(), abs=1e-11)


@every_estimator
def test_is_exact_just_when_the_budget_covers_every_hybrid(name):
    question = Question(8, 300, levels=1000)
    whole = question.solve(name, 10**30)
    assert whole.standard_error is None
    np.testing.assert_allclose(whole.phi, question.truth(), atol=1e-12)
    assert question.solve(name, whole.evaluations).standard_error is None
    for seed in range(10):
        almost = question.solve(name, whole.evaluations - 1, seed=seed)
        assert (almost.standard_error > 0).all()


@pytest.mark.parametrize(
    ("name", "n_players", "n_references", "cap"),
    [
        ("kernel", 10, 1, 400),
        ("kernel", 9, 1, 450),
        ("kernel", 10, 20, 1300),
        ("kernel", 8, 500, 2000),
        ("kernel", 12, 100, 4200),  # too few draws to stratify by size
        ("kernel", 11, 100, 3800),
        ("permutation", 10, 1, 400),
        ("permutation", 10, 20, 1300),
        ("permutation", 8, 500, 2000),
        ("sampling", 6, 500, 3000),
    ],
)
def test_the_mean_of_many_estimates_is_the_truth(name, n_players, n_references, cap):
    question = Question(n_players, n_references, levels=1000)
    phi = np.array([question.solve(name, cap, seed=seed).phi for seed in range(300)])
    assert phi.std(axis=0).min() > 0
    assert (np.abs(phi.mean(axis=0) - question.truth()) < 4 * phi.std(axis=0) / 300**0.5).all()


@pytest.mark.parametrize(
    ("name", "n_players", "n_references", "cap", "tolerance"),
    [
        *[
            (name, *rest)
            for name in ("kernel", "permutation")
            for rest in [(11, 1, 600, None), (10, 100, 7000, None), (10, 100, 40_000, 0.01)]
        ],
        ("kernel", 10, 100, 3500, None),
        ("kernel", 6, 10_000, 4000, None),
        ("permutation", 6, 10_000, 2000, None),
        ("sampling", 8, 100, 7000, None),
        ("sampling", 6, 10_000, 4000, None),
        ("sampling", 6, 10_000, 100_000, 0.05),
    ],
)
def test_95_percent_intervals_hold(name, n_players, n_references, cap, tolerance):
    covered = []
    for question_seed in range(4):
        question = Question(n_players, n_references, question_seed, levels=1000)
        truth = question.truth()
        for seed in range(500 // n_players + 1):
            solution = question.solve(name, cap, tolerance, 1000 * question_seed + seed)
            covered.extend(np.abs(solution.phi - truth) <= 1.96 * solution.standard_error)
    assert len(covered) >= 2000
    assert 0.93 <= np.mean(covered) <= 0.98


def test_a_cheap_game_keeps_the_triples_only_if_they_cut_its_error():
    def smooth(rows):
        return rows[:, :3].prod(axis=1) + np.tanh(rows.sum(axis=1)) / 10

    def rough(rows):
        return np.sin(50 * rows.sum(axis=1))

    for predict, keeps in [(smooth, True), (rough, False)]:
        question = Question(11, 30, levels=1000, predict=predict)
        game, truth = question.game(), question.truth()
        budgets = [Budget(12_000, None, seed) for seed in range(60)]
        cheap = [ESTIMATORS["kernel"].solve(game._replace(is_cheap=True), each) for each in budgets]
        assert (cheap[0].phi == ESTIMATORS["kernel"].solve(game, budgets[0]).phi).all() == keeps
        covered = [np.abs(each.phi - truth) <= 1.96 * each.standard_error for each in cheap]
        assert 0.93 <= np.mean(covered) <= 0.98


@every_estimator
def test_stops_at_a_tolerance_or_says_that_it_did_not(name):
    question = Question(8, 3000)
    loose, tight = (question.solve(name, 300_000, tolerance) for tolerance in (0.08, 0.02))
    assert loose.converged
    assert tight.converged
    assert loose.standard_error.max() <= 0.08
    assert tight.standard_error.max() <= 0.02
    assert loose.evaluations < tight.evaluations < 200_000

    hopeless = question.solve(name, 30_000, 1e-9)
    assert not hopeless.converged
    assert 25_000 < hopeless.evaluations <= 30_000


@every_estimator
def test_an_unreachable_tolerance_ends_in_enumeration_if_that_fits(name):
    question = Question(9, 100)
    solution = question.solve(name, question.solve(name, 10**9).evaluations + 3000, 0.0)
    assert solution.converged
    assert solution.standard_error is None


@every_estimator
def test_the_answer_depends_on_the_seed_and_not_on_other_threads(name):
    question = Question(9, 100)
    seeds = [0, 1] * 4
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: question.solve(name, 13_000, seed=seed), seeds))
    for seed, solution in zip(seeds, together, strict=True):
        np.testing.assert_array_equal(solution.phi, question.solve(name, 13_000, seed=seed).phi)
    assert (together[0].phi != together[1].phi).all()


@every_estimator
def test_asks_the_model_in_few_calls(name):
    question = Question(10, 100)
    question.solve(name, 25_000)
    assert 0 < len(question.calls) <= 3


@pytest.mark.parametrize(("cap", "tolerance"), [(3000, None), (100_000, 10.0)])
def test_kernel_is_not_permutation_when_it_cannot_afford_every_reference(cap, tolerance):
    question = Question(10, 500, levels=1000)
    fitted, walks = (question.solve(name, cap, tolerance) for name in ("kernel", "permutation"))
    assert (fitted.phi != walks.phi).all()


@every_estimator
def test_refuses_too_small_a_budget_and_too_many_players(name):
    question = Question(12, 100, levels=10_000)
    with pytest.raises(InvalidInput, match=f"at least {question.minimum(name)} "):
        question.solve(name, question.minimum(name) - 1)
    with pytest.raises(InvalidInput, match="up to"):
        Question(ESTIMATORS[name].max_players + 20, 1, levels=10_000).solve(name, 10**6)


@every_estimator
def test_has_no_values_if_the_model_has_none_for_a_hybrid(name):
    question = Question(9, 100, predict=lambda rows: np.where(np.ptp(rows[:, :2], 1), np.inf, 1.0))
    question.background[:, 1], question.row[1] = question.background[:, 0], question.row[0]
    assert np.isnan(question.solve(name, 13_000).phi).all()


@every_estimator
def test_a_player_that_rarely_differs_is_never_a_sure_zero(name):
    question = Question(6, 5000, levels=1000)
    question.background[3:, 0] = question.row[0]
    for seed in range(20):
        assert question.solve(name, 2000, seed=seed).standard_error[0] > 0


@every_estimator
def test_adds_up_when_nearly_every_reference_has_the_same_output(name):
    question = Question(6, 5000, levels=1000, predict=lambda rows: (rows.sum(axis=1) > 7) * 1.0)
    for seed in range(20):
        phi = question.solve(name, 2000, seed=seed).phi
        assert phi.sum() == pytest.approx(question.total(), abs=1e-12)
        assert np.abs(phi).max() < 0.1


@samplers_of_coalitions
def test_features_that_the_model_ignores_get_exactly_zero(name):
    def predict(rows):
        return 2 * rows[:, 0] + rows[:, 1] + 3 * rows[:, 0] * rows[:, 2]

    question = Question(30, 1, predict=predict)
    question.row[:], question.background[:] = 1, 0
    solution = question.solve(name, 3000)
    np.testing.assert_allclose(solution.phi[:3], [3.5, 1, 1.5], atol=1e-12)
    assert not solution.phi[3:].any()
    assert solution.standard_error is not None


@pytest.mark.parametrize("cap", [800, 4000])
def test_kernel_keeps_a_feature_that_matters_only_in_few_coalitions(cap):
    def predict(rows):
        return rows[:, 1:].sum(axis=1) + rows[:, :3].prod(axis=1) * (1 - rows[:, 3:5]).prod(axis=1)

    question = Question(13, 1, predict=predict)
    question.row[:], question.background[:] = 1, 0
    phi = [question.solve("kernel", cap, seed=seed).phi[0] for seed in range(30)]
    assert all(phi)
    assert np.mean(phi) == pytest.approx(1 / 30, rel=0.15)


@pytest.mark.parametrize(
    ("name", "n_players", "n_references", "cap"),
    [("permutation", 2000, 1, 80_000), ("kernel", 200, 2, 80_000), ("kernel", 24, 1, 10**6)],
)
def test_wide_and_long_runs_are_right_in_bounded_memory(name, n_players, n_references, cap):
    # For a product of three features, each gets a third. The others add their own change.
    question = Question(n_players, n_references, predict=lambda r: r.sum(1) + r[:, :3].prod(1))
    question.row[:], question.background[:] = 1, 0
    Question(12, 1).solve(name, 480)  # so that compiling is not counted
    tracemalloc.start()
    solution = question.solve(name, cap)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    truth = 1 + (np.arange(n_players) < 3) / 3
    assert (np.abs(solution.phi - truth) <= 4.5 * solution.standard_error + 1e-9).all()
    assert solution.standard_error.max() < 0.1
    assert peak < 300e6


@pytest.mark.parametrize(
    ("n_players", "n_references", "cap"),
    [(11, 1, 800), (11, 50, 15_000), (9, 100, 3300), (8, 2000, 7000)],
)
def test_the_best_estimator_has_the_smallest_error(n_players, n_references, cap):
    question = Question(n_players, n_references, levels=1000)
    truth = question.truth()
    errors = {
        name: np.mean([(question.solve(name, cap, seed=s).phi - truth) ** 2 for s in range(20)])
        for name in ESTIMATORS
        if question.minimum(name) <= cap and not (name == "sampling" and n_references == 1)
    }
    assert errors[best_estimator(n_players, n_players, n_references, cap)] == min(errors.values())


def test_the_best_estimator_fits_the_players_and_the_budget():
    assert best_estimator(200, 200, 10, 10**6) == "kernel"
    assert best_estimator(201, 5, 10, 10**6) == "permutation"
    for n_players in (3, 8, 20):
        for n_references in (1, 5, 1000):
            minimums = {n: e.minimum(n_players, n_references) for n, e in ESTIMATORS.items()}
            best = best_estimator(n_players, n_players, n_references, 1)
            assert minimums[best] == min(minimums.values())
