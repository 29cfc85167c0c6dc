from functools import partial

import numpy as np
import pytest
import skops.io
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    StackingClassifier,
)
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, SplineTransformer
from xgboost import Booster, XGBClassifier

from tests.support.packages import Unruly, numbers
from whyphi.models.formats import UnreviewedTypes
from whyphi.models.package.contents import LibraryFile, load_library_file
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.errors import ModelRefused

FRAME, LABELS = numbers(80)
FRAME["age"] = FRAME.age.abs().round()


def loaded(fitted):
    return load_library_file(LibraryFile("skops", skops.io.dumps(fitted)), ModelPolicy())


@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestClassifier(2),
        GradientBoostingClassifier(n_estimators=2),
        HistGradientBoostingClassifier(max_iter=2, categorical_features=["age"]),
        CalibratedClassifierCV(cv=2),
        GridSearchCV(LogisticRegression(), {"tol": [0.1, 0.01]}, cv=KFold(2), scoring="roc_auc"),
        StackingClassifier([("near", KNeighborsClassifier(algorithm="ball_tree"))], cv=2),
        make_pipeline(SplineTransformer(), SelectKBest(k=3), KNeighborsClassifier()),
        MLPClassifier((2,), tol=1),
        GaussianProcessClassifier(),
        XGBClassifier(n_estimators=2),
        LGBMClassifier(n_estimators=2, verbose=-1),
        CatBoostClassifier(2, verbose=0, allow_writing_files=False),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_ordinary_models_need_no_added_trust(estimator):
    expected = estimator.fit(FRAME, LABELS).predict_proba(FRAME)
    np.testing.assert_allclose(loaded(estimator).predict_proba(FRAME), expected)


def test_the_server_loads_no_type_of_a_users():
    with pytest.raises(UnreviewedTypes, match=Unruly.TYPE):
        loaded(Unruly())


def test_a_partial_is_trusted_only_around_what_was_reviewed():
    with pytest.raises(UnreviewedTypes, match=r"functools\.partial"):
        loaded(FunctionTransformer(partial(np.add, 1)))


def test_a_reviewed_class_is_not_trusted_as_a_function():
    with pytest.raises(UnreviewedTypes, match=r"xgboost\.core\.Booster"):
        loaded(FunctionTransformer(Booster))


def test_a_vectorizer_may_not_read_files():
    with pytest.raises(ModelRefused, match="name of a file"):
        loaded(make_pipeline(CountVectorizer(input="filename"), LogisticRegression()))


def test_a_step_may_not_hand_a_booster_the_name_of_a_file():
    with pytest.raises(ModelRefused, match="calls `str`"):
        loaded(make_pipeline(FunctionTransformer(str), LGBMClassifier()))


def test_a_method_of_a_reviewed_type_is_not_trusted():
    booster = XGBClassifier(n_estimators=1).fit(FRAME, LABELS).get_booster()
    with pytest.raises(UnreviewedTypes, match=r"Booster\.load_model"):
        loaded(FunctionTransformer(booster.load_model))


@pytest.mark.parametrize(
    ("field", "value"), [("left_child", 10**9), ("right_child", 0), ("feature", 3), ("feature", -9)]
)
@pytest.mark.parametrize("kind", [RandomForestClassifier, GradientBoostingClassifier])
def test_a_trees_indices_are_checked(kind, field, value):
    fitted = kind(n_estimators=2, random_state=0).fit(FRAME, LABELS)
    tree = np.ravel(fitted.estimators_)[1].tree_
    state = tree.__getstate__()
    state["nodes"] = state["nodes"].copy()
    state["nodes"][field][0] = value
    tree.__setstate__(state)
    with pytest.raises(ModelRefused, match="a tree"):
        loaded(make_pipeline(fitted))


@pytest.mark.parametrize(
    "changes", [{"left": 999}, {"feature_idx": 3}, {"is_categorical": 1, "bitset_idx": 7}]
)
def test_a_histogram_boosters_indices_are_checked(changes):
    fitted = HistGradientBoostingClassifier(max_iter=2).fit(FRAME, LABELS)
    for field, value in changes.items():
        fitted._predictors[1][0].nodes[field][0] = value
    with pytest.raises(ModelRefused, match="a tree"):
        loaded(fitted)


def test_a_neighbour_trees_indices_are_checked():
    fitted = KNeighborsClassifier(algorithm="kd_tree").fit(FRAME, LABELS)
    fitted._tree.get_arrays()[1][0] = 10**9
    with pytest.raises(ModelRefused, match="neighbour index"):
        loaded(fitted)


def test_a_loaded_model_starts_no_pool():
    assert loaded(RandomForestClassifier(2).fit(FRAME, LABELS).set_params(n_jobs=-1)).n_jobs == 1
