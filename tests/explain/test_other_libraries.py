"""Models and steps from the libraries of credit scoring are exact, by their own `predict`."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from tests.support.own_code import add_ratios, assert_matches, encoded, loans
from whyphi import Explainer
from whyphi.schemas.errors import InvalidInput

TABLE, RISK = loans()
IS_BAD = (np.median(RISK) < RISK).astype(int)
BACKGROUND, ROWS = TABLE[:20], TABLE[20:22].assign(debt=[np.nan, 70.0])
WHOLE = loans(gaps=False)[0]
FORMULA = (
    "np.log(income) + I(debt / income) + C(term) + home * age"
    " + bs(amount, df=4, lower_bound=0, upper_bound=3000)"
)


def check(model, structure, method="linear"):
    """A binary classifier's log-odds and its probability."""
    explainer = Explainer(model, BACKGROUND)
    result = explainer.explain(ROWS)
    assert (result.explainer, result.unit, result.structure) == (
        method,
        "log-odds",
        [structure] * 2,
    )
    assert_matches(result, model.decision_function, ROWS, BACKGROUND)
    result = explainer.explain(ROWS, scale="probability")
    assert_matches(result, lambda rows: model.predict_proba(rows)[:, 1], ROWS, BACKGROUND)


def formula_model(name):
    import statsmodels.api as sm
    import statsmodels.formula.api as smf

    counts = np.random.default_rng(0).poisson(np.exp(RISK / 4))
    data = WHOLE.assign(risk=RISK, bad=IS_BAD, claims=counts)
    families = sm.families
    return {
        "ols": lambda: smf.ols(f"risk ~ {FORMULA}", data).fit(),
        "logit": lambda: smf.logit(f"bad ~ {FORMULA}", data).fit(disp=False),
        "probit": lambda: smf.probit(f"bad ~ {FORMULA}", data).fit(disp=False),
        "binomial": lambda: smf.glm(f"bad ~ {FORMULA}", data, family=families.Binomial()).fit(),
        "poisson": lambda: smf.glm(f"claims ~ {FORMULA}", data, family=families.Poisson()).fit(),
        "negative": lambda: smf.negativebinomial(f"claims ~ {FORMULA}", data).fit(disp=False),
    }[name]()


@pytest.mark.filterwarnings("ignore:.*(converge|Inverting hessian|overflow|invalid value)")
@pytest.mark.parametrize("name", ["ols", "logit", "probit", "binomial", "poisson", "negative"])
def test_statsmodels_formulas(name):
    fitted = formula_model(name)
    background = WHOLE[:20].assign(**{fitted.model.endog_names: 0})  # which is no feature
    explainer, rows = Explainer(fitted, background), WHOLE[20:22]
    assert explainer.players == tuple(WHOLE.columns)
    result = explainer.explain(rows)
    assert (result.explainer, result.structure) == ("linear", ["known"] * 2)
    options = {} if name == "ols" else {"which": "linear"}
    assert_matches(result, lambda table: fitted.predict(table, **options), rows, WHOLE[:20])
    result = explainer.explain(rows, scale=list(explainer.signature.units)[-1])
    assert_matches(result, fitted.predict, rows, WHOLE[:20])
    with pytest.raises(InvalidInput, match="home"):
        explainer.explain(rows.assign(home="boat"))


def test_statsmodels_without_a_formula_and_with_several_classes():
    import statsmodels.api as sm

    table = sm.add_constant(WHOLE.drop(columns="home"))
    fitted = sm.MNLogit(pd.qcut(RISK, 3, labels=False), table).fit(disp=False)
    explainer, rows = Explainer(fitted, table[:20]), table[20:22]
    result = explainer.explain(rows, target=2)
    assert (result.explainer, result.structure) == ("linear", ["known"] * 2)
    assert_matches(result, lambda t: fitted.predict(t, which="linear")[2], rows, table[:20])
    result = explainer.explain(rows, scale="probability", target=1)
    assert_matches(result, lambda t: fitted.predict(t)[1], rows, table[:20])


@pytest.mark.parametrize("name", ["WOEEncoder", "TargetEncoder", "OneHotEncoder", "BinaryEncoder"])
def test_category_encoders(name):
    import category_encoders

    trees = LGBMClassifier(n_estimators=15, n_jobs=1, verbose=-1)
    model = make_pipeline(getattr(category_encoders, name)(cols=["home", "term"]), trees)
    # The background lacks one home, so nothing shows which feature that one's column comes from.
    check(model.fit(TABLE, IS_BAD), "observed" if name == "OneHotEncoder" else "known", "tree")


@pytest.mark.parametrize("has_ratio", [False, True])
def test_feature_engine(has_ratio):
    from feature_engine import creation, encoding, imputation, outliers, pipeline

    steps = [
        imputation.MeanMedianImputer(),
        *[creation.RelativeFeatures(["debt", "amount"], ["income"], ["div"])] * has_ratio,
        outliers.Winsorizer(),
        encoding.WoEEncoder(),
        LogisticRegression(solver="newton-cholesky"),
    ]
    check(
        pipeline.make_pipeline(*steps).fit(TABLE, pd.Series(IS_BAD)),
        "observed" if has_ratio else "known",
    )


def test_imbalanced_learn_samplers_take_no_part():
    pytest.importorskip("imblearn")  # a test dependency only before Python 3.12
    from imblearn.pipeline import make_pipeline
    from imblearn.under_sampling import RandomUnderSampler

    front = FunctionTransformer(lambda table: add_ratios(table).drop(columns="home"))
    trees = LGBMClassifier(n_estimators=15, n_jobs=1, verbose=-1)
    model = make_pipeline(front, RandomUnderSampler(random_state=0), trees)
    check(model.fit(TABLE, RISK > 1), "observed", "tree")


@pytest.mark.parametrize("name", ["BalancedRandomForest", "BalancedBagging", "RUSBoost"])
def test_imbalanced_learn_ensembles(name):
    ensemble = pytest.importorskip("imblearn.ensemble")

    trees = getattr(ensemble, f"{name}Classifier")(n_estimators=5, random_state=0)
    model = encoded(add_ratios, trees).fit(TABLE, RISK > 1)
    result = Explainer(model, BACKGROUND).explain(ROWS)
    assert result.explainer == "tree"
    if name == "RUSBoost":
        assert_matches(result, model.decision_function, ROWS, BACKGROUND)
    else:
        assert_matches(result, lambda rows: model.predict_proba(rows)[:, 1], ROWS, BACKGROUND)


@pytest.mark.soak
@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:optbinning", "ignore::FutureWarning:optbinning"
)
@pytest.mark.parametrize("is_scorecard", [False, True])
def test_optbinning(is_scorecard):
    import optbinning

    bins = optbinning.BinningProcess(list(TABLE), categorical_variables=["home"])
    model = make_pipeline(bins, LogisticRegression())
    if is_scorecard:
        model = optbinning.Scorecard(bins, LogisticRegression())
    check(model.fit(TABLE, IS_BAD), "known")


@pytest.mark.soak
@pytest.mark.filterwarnings(
    "ignore:(Missing values detected|Interactions with 3|For multiclass|Detected multiclass)"
)
@pytest.mark.parametrize("task", ["binary", "classes", "value", "log"])
def test_explainable_boosting_machines(task):
    from interpret import glassbox

    options = {
        "interactions": [(0, 1), (2, 3), (0, 2, 5)],
        "outer_bags": 1,
        "max_rounds": 60,
        "n_jobs": 1,
    }
    if task == "binary":
        return check(glassbox.ExplainableBoostingClassifier(**options).fit(TABLE, IS_BAD), "known")
    if task == "classes":
        model = glassbox.ExplainableBoostingClassifier(**options)
        model.fit(TABLE, pd.qcut(RISK, 3, labels=False))
        result = Explainer(model, BACKGROUND).explain(ROWS, target=2)
        predict = lambda rows: model.decision_function(rows)[:, 2]  # noqa: E731
    else:
        objective = "rmse" if task == "value" else "poisson_deviance"
        model = glassbox.ExplainableBoostingRegressor(objective=objective, **options)
        result = Explainer(model.fit(TABLE, np.exp(RISK / 4)), BACKGROUND).explain(ROWS)
        predict = model.predict if task == "value" else lambda rows: np.log(model.predict(rows))
    assert (result.explainer, result.structure) == ("linear", ["known"] * 2)
    return assert_matches(result, predict, ROWS, BACKGROUND)
