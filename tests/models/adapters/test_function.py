import numpy as np
import pandas as pd
import pytest

from tests.support.oracle import brute_force
from tests.support.packages import mixed, numbers
from whyphi import Explainer
from whyphi.schemas.errors import InvalidInput


def test_a_function_of_an_array():
    def model(rows):
        assert type(rows) is np.ndarray
        return 2 * rows[:, 0] + 3 * rows[:, 1] + 4 * rows[:, 0] * rows[:, 1]

    phi = Explainer(model, [[0, 0, 0]]).explain([1, 1, 1]).phi
    np.testing.assert_allclose(phi, [[4, 5, 0]], atol=1e-12)


def test_a_function_of_a_frame_gets_text_and_gaps():
    def model(rows):
        return rows.age * (rows.home == "own") + rows.debt.fillna(5) * rows.home.str.len()

    frame, _ = mixed()
    expected, _ = brute_force(model, frame.iloc[[10]], frame[:9])
    phi = Explainer(model, frame[:9]).explain(frame.iloc[[10]]).phi[0]
    np.testing.assert_allclose(phi, expected, atol=1e-12)


def test_a_function_may_write_to_its_argument():
    def model(rows):
        rows *= 2
        return rows[:, 0]

    np.testing.assert_allclose(Explainer(model, [[1.0, 1.0]]).explain([4, 4]).phi, [[6, 0]])


def test_several_outputs_take_the_names_of_their_columns():
    def model(rows):
        return pd.DataFrame({"low": rows.age, "high": 3 * rows.debt})

    explainer = Explainer(model, [{"age": 0, "debt": 0}])
    assert explainer.signature.targets == ("low", "high")
    np.testing.assert_allclose(explainer.explain([1, 1], target="high").phi, [[0, 3]])


@pytest.mark.parametrize("both", [True, False])
def test_classes_make_a_classifier(both):
    def model(rows):
        second = rows[:, 0] * rows[:, 1]
        return np.column_stack([1 - second, second]) if both else second

    explainer = Explainer(model, [[0, 0]], classes=["good", "bad"])
    np.testing.assert_allclose(explainer.explain([1, 0.5], target="good").phi, [[-0.25, -0.25]])


def test_a_mapping_that_lacks_a_label_takes_no_unknown_category():
    explainer = Explainer(
        lambda rows: rows.home.map({"own": 1, "rent": 2}),
        [{"home": "own"}],
        categories={"home": ["own", "rent"]},
    )
    assert not explainer.signature.features[0].accepts_unknown


@pytest.mark.parametrize(
    ("model", "facts", "words"),
    [
        (lambda rows: np.where(rows.age > 0, "yes", "no"), {}, "not labels"),
        (lambda rows: 1.0, {}, r"returned shape \(\)"),
        (lambda rows: rows.salary, {}, "AttributeError.*salary"),
        (lambda rows: np.log(rows.age), {}, "NaN or infinity"),
        (lambda rows: rows.age - rows.age.mean(), {}, "same row differently"),
        (lambda rows: np.random.default_rng().random(len(rows)), {}, "same row differently"),
        (lambda rows: rows.age, {"classes": [0, 1]}, "probabilities"),
        (lambda rows: rows.age, {"categories": {"agee": [1]}}, "Did you mean 'age'"),
        ("model.joblib", {}, "A str is not a model"),
    ],
)
def test_what_has_no_shapley_values_is_refused(model, facts, words):
    with pytest.raises(InvalidInput, match=words):
        Explainer(model, numbers()[0], **facts)
