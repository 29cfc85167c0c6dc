"""Standard errors where most players seldom change the output, so that a sample can miss them."""

import numpy as np
import pytest
from lightgbm import LGBMRegressor
from sklearn.neural_network import MLPRegressor

from whyphi import Explainer


@pytest.fixture(scope="module")
def wide():
    """Six rows, their true values, and an explainer of the same trees as a black box.

    Of 300 columns, the first 30 are informative, and the last is the same in every row.
    """
    generator = np.random.default_rng(0)
    table = generator.normal(size=(1000, 300))
    table[:, -1] = 1
    target = table[:, :30] @ generator.normal(size=30) + generator.normal(size=1000)
    model = LGBMRegressor(n_estimators=60, max_bin=31, n_jobs=1, verbose=-1).fit(table, target)
    rows, background = table[:6], table[-100:]
    truth = Explainer(model, background).explain(rows, explainer="tree").phi
    return rows, truth, Explainer(lambda rows: model.predict(rows), background, threads=1)


def test_intervals_hold_for_players_that_matter_and_for_those_that_hardly_do(wide):
    rows, truth, explainer = wide
    result = explainer.explain(rows, seed=0)
    miss, error = np.abs(result.phi - truth), result.sampling_error
    for players in (slice(30), slice(30, None)):
        held = (miss <= 1.96 * error)[:, players][truth[:, players] != 0]
        assert 0.92 <= held.mean() <= 0.985
    assert (miss > 4 * error).mean() < 0.005
    assert (error[:, :-1] > 0).all()
    assert not error[:, -1].any()
    # The errors are no wider than the misses call for.
    assert np.sqrt((error**2).sum() / (miss**2).sum()) < 1.3


def test_a_run_that_converges_is_as_close_as_its_errors_say(wide):
    rows, truth, explainer = wide
    result = explainer.explain(rows[:2], tolerance=0.4, max_evaluations=200_000, seed=0)
    assert result.converged.all()
    assert result.sampling_error.max() <= 0.4
    assert (np.abs(result.phi - truth[:2]) > 4 * result.sampling_error).mean() < 0.005


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_gradient_has_an_error_for_players_in_rows_that_it_did_not_draw():
    generator = np.random.default_rng(0)
    background = np.eye(200, 201)  # each player differs in one row, and the last in none
    model = MLPRegressor(hidden_layer_sizes=(4,), activation="identity", max_iter=1, random_state=0)
    model.fit(generator.normal(size=(50, 201)), generator.normal(size=50))
    row = np.zeros((1, 201))
    truth = (model.predict(row) - model.predict(background)) / 200  # the model is linear
    result = Explainer(model, background).explain(row, explainer="gradient", max_evaluations=64)
    miss, error = np.abs(result.phi[0, :-1] - truth), result.sampling_error[0]
    assert (miss <= 1.96 * error[:-1]).mean() >= 0.93
    assert error[-1] == 0
