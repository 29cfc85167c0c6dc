"""What a user can get wrong in process."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.linear_model import Ridge

import whyphi
from whyphi.schemas.errors import InvalidInput

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=list("abc"))
MODEL = Ridge().fit(FRAME, FRAME.a)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": None}, "not a model"),
        ({"model": Ridge()}, "not been fitted"),
        ({"model": xgboost.Booster()}, "not a fitted model"),
        ({"model": lightgbm.Dataset(FRAME)}, "not a fitted model"),
        ({"background": None}, "not a table"),
        ({"background": "absent.csv"}, "can't be read"),
        ({"groups": ["a"]}, "groups:"),
        ({"groups": {"both": "ab"}}, "groups.both:"),
        ({"summary": "kmeans"}, "summary:"),
        ({"summary": {"method": "kmeans"}}, "needs a `size`"),
        ({"features": "abc"}, "features:"),
        ({"categories": {"a": [None]}}, "categories.a"),
        ({"classes": ["no", "yes"]}, "regressor"),
        ({"missing": -999}, "only for an XGBoost"),
        ({"threads": 0}, "threads:"),
        ({"memory_budget": "lots"}, "memory_budget:"),
    ],
)
def test_a_bad_argument(arguments, message):
    with pytest.raises(InvalidInput, match=message):
        whyphi.Explainer(**{"model": MODEL, "background": FRAME, **arguments})


@pytest.mark.parametrize(
    "options",
    [
        {"explainer": "Tree"},
        {"scale": ["raw"]},
        {"target": [1]},
        {"seed": -1},
        {"max_evaluations": 0},
        {"tolerance": "small"},
    ],
    ids=str,
)
def test_a_bad_option(options):
    with pytest.raises(InvalidInput, match=f"^{next(iter(options))}:"):
        whyphi.Explainer(MODEL, FRAME).explain(FRAME, **options)


def test_arguments_may_be_numpy_and_pandas_objects():
    explainer = whyphi.Explainer(MODEL, FRAME, {"both": FRAME.columns[:2]}, features=FRAME.columns)
    assert explainer.players == ("both", "c")
    assert explainer.explain(FRAME, seed=np.int64(1)).phi.shape == (20, 2)


def test_options_are_checked_again_when_they_change():
    explainer = whyphi.Explainer(MODEL, FRAME)
    for method in ("exact", "linear", "linear", "exact"):
        assert explainer.explain(FRAME[:1], explainer=method).explainer == method
    with pytest.raises(InvalidInput, match=r"^seed:"):
        explainer.explain(FRAME[:1], explainer="exact", seed=-1)
