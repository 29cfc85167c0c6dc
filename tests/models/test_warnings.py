"""A library's warnings about our rows reach nobody, and everyone else's are left alone."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from whyphi.models.building import build_model
from whyphi.models.source import quietly
from whyphi.tables.parser import RowParser
from whyphi.tables.table import as_table

FRAME = pd.DataFrame({"home": ["own", "rent", "other"] * 10, "age": np.arange(30.0)})
UNSEEN = FRAME[:1].assign(home="boat")


def warns_of_unseen_labels(n_jobs=None):
    encoder = OneHotEncoder(drop="first", handle_unknown="ignore")
    steps = make_column_transformer((encoder, ["home"]), remainder="passthrough")
    fitted = make_pipeline(steps, KNeighborsRegressor())
    return fitted.fit(FRAME, FRAME["age"]).set_params(columntransformer__n_jobs=n_jobs)


def test_only_the_quiet_thread_is_silenced():
    with ThreadPoolExecutor(1) as pool, quietly():
        warnings.warn("ours", stacklevel=1)
        with pytest.raises(UserWarning, match="theirs"):
            pool.submit(warnings.warn, "theirs").result()
    with pytest.raises(UserWarning, match="later"):
        warnings.warn("later", stacklevel=1)


@pytest.mark.parametrize("n_jobs", [None, 2])
@pytest.mark.parametrize("action", ["error", "always"])
def test_a_warning_is_neither_shown_nor_taken_for_a_refusal(action, n_jobs):
    with warnings.catch_warnings(record=True, action=action) as shown:
        model = build_model(warns_of_unseen_labels(n_jobs), as_table(FRAME))
        rows = RowParser(model.signature.features).parse_whole(as_table(UNSEEN))
        outputs = model.scorers["raw"].predict(rows)
    assert not shown
    assert model.signature.features[0].accepts_unknown
    with pytest.warns(UserWarning, match="unknown categories"):
        assert outputs[0] == warns_of_unseen_labels().predict(UNSEEN)


def test_the_users_own_calls_still_warn_afterwards():
    fitted = warns_of_unseen_labels()
    build_model(fitted, as_table(FRAME))
    with pytest.raises(UserWarning, match="unknown categories"):
        fitted.predict(UNSEEN)
