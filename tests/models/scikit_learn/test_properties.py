"""Pipelines drawn at random from the options that affect prediction."""

import numpy as np
import pytest
from sklearn import ensemble, linear_model, svm, tree
from sklearn import preprocessing as pre
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from tests.support.models import LABELS, NUMBERS, assert_explained, fit, mixed, outcome


class Draw:
    def __init__(self, seed):
        self._rng = np.random.default_rng(seed)

    def __call__(self, *options):
        return options[self._rng.integers(len(options))]

    def flag(self):
        return self(True, False)


def numeric_steps(draw):
    imputer = SimpleImputer(
        strategy=draw("mean", "median", "most_frequent", "constant"), add_indicator=draw.flag()
    )
    scaler = draw(
        pre.StandardScaler(with_mean=draw.flag(), with_std=draw.flag()),
        pre.RobustScaler(with_centering=draw.flag(), with_scaling=draw.flag()),
        pre.MinMaxScaler(clip=draw.flag()),
        pre.MaxAbsScaler(),
        pre.FunctionTransformer(draw(np.log1p, np.sqrt, np.cbrt, np.arcsinh)),
        pre.QuantileTransformer(
            n_quantiles=draw(7, 100), output_distribution=draw("uniform", "normal")
        ),
        None,
    )
    shaper = draw(
        pre.KBinsDiscretizer(
            draw(3, 8),
            encode=draw("ordinal", "onehot-dense"),
            strategy=draw("uniform", "quantile"),
        ),
        pre.SplineTransformer(
            degree=draw(2, 3),
            extrapolation=draw("constant", "linear", "periodic", "continue"),
            include_bias=draw.flag(),
        ),
        pre.Binarizer(threshold=0.5),
        None,
        None,
    )
    return make_pipeline(*draw((imputer, scaler), (scaler, imputer)), shaper or "passthrough")


def label_steps(draw):
    rarity = draw({}, {"min_frequency": 20}, {"max_categories": 3})
    encoder = draw(
        pre.OneHotEncoder(
            handle_unknown=draw("ignore", "infrequent_if_exist"),
            drop=draw(None, "first", "if_binary"),
            sparse_output=False,
            **rarity,
        ),
        pre.OrdinalEncoder(
            handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2, **rarity
        ),
        pre.TargetEncoder(smooth=draw("auto", 10.0)),
    )
    imputer = SimpleImputer(strategy="most_frequent", add_indicator=draw.flag())
    return make_pipeline(draw(imputer, "passthrough"), encoder)


def estimator(draw):
    """The model, the kind of its target, and the explainer that must serve it."""
    classes, values = draw("binary", "multiclass"), draw("value", "positive")
    shape = draw({}, {"max_depth": 3}, {"max_leaf_nodes": 12}, {"ccp_alpha": 0.002})
    few = {"n_estimators": 3, "random_state": 0}
    weighted = {"class_weight": draw(None, "balanced")}
    rounds = {"max_iter": 4, "max_bins": draw(8, 255), "learning_rate": draw(0.1, 0.7)}
    intercept = {"fit_intercept": draw.flag()}
    return draw(
        (linear_model.Ridge(**intercept), values, "linear"),
        (linear_model.TweedieRegressor(power=draw(0, 1, 1.5, 2)), "positive", "linear"),
        (linear_model.LogisticRegression(max_iter=20, **intercept, **weighted), classes, "linear"),
        (svm.LinearSVC(intercept_scaling=draw(1, 5), **intercept), classes, "linear"),
        (tree.DecisionTreeRegressor(splitter=draw("best", "random"), **shape), values, "tree"),
        (ensemble.RandomForestClassifier(**few, **shape, **weighted), classes, "tree"),
        (ensemble.ExtraTreesRegressor(bootstrap=draw.flag(), **few, **shape), values, "tree"),
        (ensemble.GradientBoostingClassifier(init=draw(None, "zero"), **few), classes, "tree"),
        (
            ensemble.GradientBoostingRegressor(loss=draw("huber", "quantile"), **few, **shape),
            values,
            "tree",
        ),
        (ensemble.HistGradientBoostingClassifier(**rounds, **weighted), classes, "tree"),
        (
            ensemble.HistGradientBoostingRegressor(draw("poisson", "absolute_error"), **rounds),
            "positive",
            "tree",
        ),
        (ensemble.BaggingRegressor(max_features=draw(0.5, 1.0), **few), values, "tree"),
        (ensemble.AdaBoostClassifier(**few), classes, "tree"),
    )


@pytest.mark.parametrize(
    "seed", [*range(20), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(20, 300))]
)
def test_a_drawn_pipeline_matches_brute_force(seed):
    draw = Draw(seed)
    frame, score = mixed(seed, rows=200)
    frame["income"] = draw(frame.income, frame.income * 1e-4, frame.income.round(-1))
    final, kind, method = estimator(draw)
    steps = ColumnTransformer(
        [("n", numeric_steps(draw), NUMBERS), ("c", label_steps(draw), LABELS)],
        transformer_weights=draw(None, {"c": 0.3}),
    )
    model = clone(make_pipeline(steps, draw(VarianceThreshold(), "passthrough"), final))
    model.set_params(**{name: seed for name in model.get_params() if name.endswith("random_state")})
    model.set_output(transform=draw("default", "pandas"))
    rows = frame[20:23].copy()
    rows.loc[20, ["home", "grade", "age"]] = ["castle", 7, 80.0]
    rows.loc[21, ["home", "income"]] = np.nan
    assert_explained(fit(model, frame, outcome(score, kind)), frame, method, rows=rows)
