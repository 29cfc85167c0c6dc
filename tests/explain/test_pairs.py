"""Interaction indices of real models, against their definition through the model's `predict`."""

import doctest
from pathlib import Path

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier, VotingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.svm import SVR

from tests.support.oracle import brute_force_pairs
from tests.support.own_code import add_ratios, encoded, loans
from whyphi import Explainer
from whyphi.schemas.errors import InvalidInput

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

TABLE, RISK = loans()
NUMBERS = loans(gaps=False)[0].drop(columns="home").astype(float)
NATIVE = TABLE.astype({"home": "category"})
TREES = {"n_estimators": 15, "min_child_samples": 5, "n_jobs": 1, "verbose": -1}


def scaled(*steps):
    return make_pipeline(StandardScaler(), *steps)


def off_diagonal(matrices):
    return matrices * (1 - np.eye(matrices.shape[-1]))


def assert_exact(model, table, predict, method, *, players=None, facts=None, **options):
    background, rows = table[:15], table[20:23]
    explainer = Explainer(model, background, **facts or {})
    result = explainer.explain(rows, interactions=True, **options)
    assert [each.method for each in result.stats] == [method] * 3
    assert result.exact.all()
    assert result.interactions_error is None
    np.testing.assert_array_equal(result.phi, explainer.explain(rows, **options).phi)
    np.testing.assert_allclose(result.interactions.sum(axis=2), result.phi, atol=1e-12)
    for at in range(3):
        expected = brute_force_pairs(predict, rows[at : at + 1], background, players=players)
        if expected.ndim == 3:
            expected = expected[..., result.target_index[at]]
        np.testing.assert_allclose(2 * off_diagonal(result.interactions[at]), expected, atol=1e-9)
    return result


@pytest.mark.parametrize(
    ("model", "table", "method"),
    [
        (LGBMRegressor(**TREES), NATIVE, "tree"),
        (encoded(None, LGBMRegressor(**TREES)), TABLE, "tree"),
        (scaled(SVR()), NUMBERS, "quadrature"),
        (scaled(VotingRegressor([("a", LGBMRegressor(**TREES)), ("b", Ridge())])), NUMBERS, "tree"),
        (
            scaled(VotingRegressor([("a", LGBMRegressor(**TREES)), ("b", SVR())])),
            NUMBERS,
            "quadrature",
        ),
        (scaled(MLPRegressor(hidden_layer_sizes=(8,), max_iter=20)), NUMBERS, "exact"),
        (encoded(add_ratios, LGBMRegressor(**TREES)), TABLE, "tree"),
        (encoded(add_ratios, Ridge()), TABLE, "linear"),
        (scaled(PolynomialFeatures(3), Ridge()), NUMBERS, "linear"),
        (encoded(add_ratios, SVR()), TABLE, "exact"),
    ],
)
def test_each_exact_method(model, table, method):
    assert off_diagonal(
        assert_exact(model.fit(table, RISK), table, model.predict, method).interactions
    ).any()


def test_a_linear_model_has_none():
    model = Ridge().fit(NUMBERS, RISK)
    assert not off_diagonal(
        assert_exact(model, NUMBERS, model.predict, "linear").interactions
    ).any()


@pytest.mark.parametrize(
    ("estimator", "classes", "target", "method"),
    [
        (LogisticRegression(), 2, 0, "quadrature"),
        (LGBMClassifier(**TREES), 2, None, "exact"),
        (RandomForestClassifier(5, random_state=0), 2, 0, "tree"),
        (RandomForestClassifier(5, random_state=0), 3, None, "tree"),
    ],
)
def test_probabilities_of_groups(estimator, classes, target, method):
    labels = np.digitize(RISK, np.quantile(RISK, np.arange(1, classes) / classes))
    model = encoded(None, estimator).fit(TABLE, labels)
    grouped = {
        "facts": {"groups": {"loan": ["amount", "term"]}},
        "players": [[0], [1], [2, 3], [4], [5]],
    }
    options = {"scale": "probability", "target": target}
    assert_exact(model, TABLE, model.predict_proba, method, **grouped, **options)


@pytest.mark.parametrize(("scale", "method"), [("raw", "tree"), ("response", "exact")])
def test_an_offset(scale, method):
    inputs = NUMBERS.drop(columns="term")
    model = LGBMRegressor(objective="poisson", **TREES)
    model.fit(inputs, np.abs(RISK) * NUMBERS.term / 20, init_score=np.log(NUMBERS.term))

    def predict(table):
        raw = model.predict(table[inputs.columns], raw_score=True) + np.log(table.term)
        return raw if scale == "raw" else np.exp(raw)

    facts = {"offset": {"feature": "term", "transform": "log"}}
    assert_exact(model, inputs.assign(term=NUMBERS.term), predict, method, facts=facts, scale=scale)


def test_the_largest_few_are_the_first_of_all():
    explainer = Explainer(LGBMRegressor(**TREES).fit(NATIVE, RISK), NATIVE[:15])
    few, every = (explainer.explain(NATIVE[20:40], interactions=count) for count in (3, 99))
    assert few.interactions is None
    assert few.pairs == [pairs[:3] for pairs in every.pairs]
    sizes = [abs(pair["value"]) for pair in every.pairs[0]]
    assert (len(sizes), sizes) == (15, sorted(sizes, reverse=True))
    first, second = map(explainer.players.index, few.pairs[0][0]["players"])
    assert few.pairs[0][0]["value"] == 2 * every.interactions[0, first, second]
    assert explainer.explain(NATIVE[:1]).pairs is None


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning:shap")
def test_pairs_pass_through_indexing_and_to_shap():
    explainer = Explainer(LGBMRegressor(**TREES).fit(NATIVE, RISK), NATIVE[:15], threads=1)
    result = explainer(NATIVE[20:26], interactions=True, progress=True)  # which joins blocks
    matrices = explainer(NATIVE[20:26], interactions=True).interactions
    np.testing.assert_allclose(result.to_shap(interactions=True).values, matrices, atol=1e-12)
    np.testing.assert_allclose(result[[4, 1]].interactions, matrices[[4, 1]], atol=1e-12)
    np.testing.assert_allclose(result[3].to_shap(interactions=True).values, matrices[3], atol=1e-12)
    np.testing.assert_array_equal(result.to_shap().values, result.phi)
    with pytest.raises(InvalidInput, match="interactions=15"):
        explainer(NATIVE[:2], interactions=3).to_shap(interactions=True)


def test_one_player_has_no_pairs():
    for model in (
        LGBMRegressor(**TREES).fit(NUMBERS[["age"]], RISK),
        lambda rows: rows["age"] ** 2,
    ):
        result = Explainer(model, NUMBERS[["age"]][:9]).explain(
            NUMBERS[["age"]][:2], interactions=True
        )
        assert (result.pairs, result.interactions[:, 0].tolist()) == ([[], []], result.phi.tolist())


def bumpy(rows):
    steps = (rows[:, 0] > 0) * (rows[:, 1] > 0.3) * (1 + (rows[:, 2] < 0))
    return expit(rows @ np.linspace(-1, 1, 11) + steps + rows[:, 3] * rows[:, 4])


@pytest.mark.parametrize(
    ("method", "references", "budget"),
    [
        ("kernel", 20, 4000),
        ("kernel", 150, 2000),
        ("permutation", 20, 2000),
        ("sampling", 40, 50_000),
    ],
)
def test_estimates_cover_the_truth_and_leave_phi_alone(method, references, budget):
    rng = np.random.default_rng(0)
    background, rows = rng.normal(size=(references, 11)), rng.normal(size=(20, 11))
    background[0, 3:] = rows[0, 3:]  # so near that it is enumerated
    explainer = Explainer(bumpy, background, weights=rng.uniform(1, 3, references), threads=1)
    truth = explainer.explain(rows, explainer="exact", interactions=True).interactions
    options = {"explainer": method, "max_evaluations": budget}
    result, plain = (
        explainer.explain(rows, interactions=True, **options),
        explainer.explain(rows, **options),
    )
    np.testing.assert_array_equal(result.phi, plain.phi)
    np.testing.assert_array_equal(result.sampling_error, plain.sampling_error)
    assert (result.evaluations <= 2 * plain.evaluations).all()
    upper = (slice(None), *np.triu_indices(11, 1))
    misses = (result.interactions - truth)[upper]
    assert 0.93 <= np.mean(np.abs(misses) <= 1.96 * result.interactions_error[upper]) <= 0.98
    alone = explainer.explain(rows[7], interactions=True, **options)
    np.testing.assert_allclose(alone.interactions[0], result.interactions[7], atol=1e-12)


@pytest.mark.parametrize("tolerance", [None, 1e-9])
def test_an_estimator_that_can_afford_every_hybrid_is_exact(tolerance):
    model = scaled(SVR()).fit(NUMBERS, RISK)
    assert_exact(model, NUMBERS, model.predict, "kernel", explainer="kernel", tolerance=tolerance)


def test_what_cannot_be_answered_says_why():
    network = MLPRegressor(hidden_layer_sizes=(2,), max_iter=1).fit(NUMBERS, RISK)
    explainer = Explainer(network, NUMBERS[:5])
    with pytest.raises(InvalidInput, match="'deep' gives no pairs"):
        explainer.explain(NUMBERS[:1], explainer="deep", interactions=2)
    for wrong in (0, 1.5, "all"):
        with pytest.raises(InvalidInput, match="True for all pairs"):
            explainer.explain(NUMBERS[:1], interactions=wrong)
    wide = np.random.default_rng(0).normal(size=(300, 1001))
    with pytest.raises(InvalidInput, match="up to 1,000 features"):
        Explainer(lambda rows: rows.sum(axis=1), wide[:2]).explain(wide[2], interactions=1)
    with pytest.raises(InvalidInput, match="Ask for the largest few"):
        Explainer(Ridge().fit(wide, wide[:, 0]), wide[:2]).explain(wide, interactions=True)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning:shap")
def test_the_page_prints_what_it_shows():
    page = (Path(__file__).parents[2] / "docs" / "pairs.md").read_text(encoding="utf-8")
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(page, {}, "", None, 0))
    assert (result.failed, result.attempted) == (0, page.count(">>> "))
