"""A linear model keeps no trace of float16, but a CSV file of its table does."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import whyphi
from tests.support.models import numbers
from whyphi.schemas.errors import InvalidInput

TABLE, SCORE = numbers()
FRAME = pd.DataFrame(np.abs(TABLE) * 5, columns=list("abcd"))


@pytest.mark.parametrize("model", [Ridge(), make_pipeline(FunctionTransformer(np.sqrt), Ridge())])
def test_a_file_of_float16_needs_its_dtype_stated(model, tmp_path):
    halves, path = FRAME.astype(np.float16), tmp_path / "rows.csv"
    model.fit(halves, SCORE)
    halves.to_csv(path, index=False)
    with pytest.raises(InvalidInput, match="may have been fitted on float16"):
        whyphi.Explainer(model, path)
    result = whyphi.Explainer(model, path, dtypes={"*": "float16"}).explain(pd.read_csv(path))
    np.testing.assert_allclose(result.prediction, model.predict(halves), atol=1e-5)


@pytest.mark.parametrize("decimals", range(6))
def test_rounded_numbers_are_not_taken_for_float16(decimals, tmp_path):
    frame, path = FRAME.round(decimals), tmp_path / "rows.csv"
    frame.to_csv(path, index=False)
    model = Ridge().fit(frame, SCORE)
    result = whyphi.Explainer(model, path).explain(frame)
    np.testing.assert_allclose(result.prediction, model.predict(frame), atol=1e-9)
