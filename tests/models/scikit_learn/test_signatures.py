import numpy as np
import pytest
from sklearn import preprocessing as pre
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge, RidgeClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

import whyphi
from tests.support.models import assert_matches, fit, mixed, numbers, outcome
from whyphi.models.adapters.scikit_learn import signature
from whyphi.models.source import Hints
from whyphi.schemas.errors import InvalidInput, ModelRefused


@pytest.mark.parametrize(
    ("model", "kind", "units"),
    [
        (Ridge(), "value", [("raw", "prediction")]),
        (
            PoissonRegressor(),
            "positive",
            [("raw", "log of the prediction"), ("response", "prediction")],
        ),
        (LogisticRegression(), "binary", [("raw", "log-odds"), ("probability", "probability")]),
        (
            GradientBoostingClassifier(loss="exponential", n_estimators=2),
            "binary",
            [("raw", "margin"), ("probability", "probability")],
        ),
        (SVC(), "binary", [("raw", "margin")]),
        (RandomForestClassifier(2), "multiclass", [("probability", "probability")]),
    ],
)
def test_scales_and_their_order(model, kind, units):
    table, score = numbers()
    model = fit(model, table, outcome(score, kind))
    assert list(signature(model, Hints()).units.items()) == units


def test_each_column_accepts_what_the_model_accepts():
    frame, score = mixed(gaps=False)
    frame = frame.assign(job=frame.home, town=frame.home, note=frame.home)
    to_nan = pre.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    steps = make_column_transformer(
        (SimpleImputer(), ["age"]),
        (pre.StandardScaler(), ["income"]),
        (pre.OneHotEncoder(handle_unknown="ignore"), ["home"]),
        (pre.OneHotEncoder(), ["grade"]),
        (make_pipeline(SimpleImputer(strategy="most_frequent"), pre.OneHotEncoder()), ["job"]),
        (to_nan, ["town"]),
    )
    model = fit(make_pipeline(steps, Ridge()), frame, score)
    features = whyphi.Explainer(model, frame).signature.features
    assert {f.name: (f.type, f.accepts_missing, f.accepts_unknown) for f in features} == {
        "age": ("number", True, True),
        "home": ("category", True, True),
        "income": ("number", False, True),
        "grade": ("category", False, False),
        "job": ("category", True, False),
        "town": ("category", False, False),
        "note": ("text", True, True),
    }
    assert features[1].categories == ("007", "NA", "boat", "own", "rent")
    assert features[3].categories == (-2, 3, 10, 40)


@pytest.mark.parametrize(
    "model", [Ridge(), HistGradientBoostingRegressor(categorical_features=["home"], max_iter=5)]
)
def test_stated_labels_stand_for_the_codes_of_training(model):
    frame, score = mixed(gaps=False)
    labels = ["rent", "boat", "own", "NA", "007"]

    def coded(rows):
        return rows.assign(home=rows.home.map(labels.index).astype(int))

    fit(model, coded(frame), score)
    with pytest.raises(InvalidInput, match="home"):
        whyphi.Explainer(model, frame).explain(frame[:1].assign(home="x"), explainer="linear")
    explainer = whyphi.Explainer(model, frame[:20], categories={"home": labels})
    result = assert_matches(explainer, frame[:20], frame[20:24], lambda r: model.predict(coded(r)))
    assert result.explainer in ("linear", "tree")
    with pytest.raises(InvalidInput, match="castle"):
        explainer.explain(frame[:1].assign(home="castle"))


@pytest.mark.parametrize(
    ("categories", "words"), [({"hom": ["a"]}, "Did you mean 'home'"), ({"home": ["a"]}, "knows")]
)
def test_stated_labels_must_fit_the_model(categories, words):
    frame, score = mixed(gaps=False)
    model = make_pipeline(make_column_transformer((pre.OneHotEncoder(), ["home"])), Ridge())
    with pytest.raises(InvalidInput, match=words):
        whyphi.Explainer(fit(model, frame, score), frame, categories=categories)


@pytest.mark.parametrize(
    "model", [RandomForestClassifier(2), MLPClassifier(3, max_iter=2), RidgeClassifier()]
)
def test_several_labels_are_outputs_and_not_classes(model):
    table, _ = numbers()
    found = signature(fit(model, table, (table[:, :2] > 0).astype(int)), Hints())
    assert (found.task, found.targets) == ("regression", (0, 1))


@pytest.mark.parametrize(
    ("model", "words"),
    [(KMeans(2), "no score to explain"), (make_pipeline(pre.StandardScaler()), "can't predict")],
)
def test_what_is_not_a_predictor_is_refused(model, words):
    with pytest.raises(ModelRefused, match=words):
        signature(fit(model, *numbers()), Hints())


def test_an_unfitted_model_is_refused():
    with pytest.raises(ModelRefused, match="not been fitted"):
        signature(make_pipeline(pre.StandardScaler(), Ridge()), Hints())
