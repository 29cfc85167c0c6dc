"""The models that the real servers run. Each environment builds its own, and all are equal."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

NAMES = ("plain", "named", "mixed")
CLASSES = ["bad", "fair", "good"]


def build(name):
    """A classifier and its rows. `plain` takes a matrix; the others select columns by name."""
    steps = np.arange(60.0)
    frame = pd.DataFrame({"a": np.sin(steps), "b": steps % 7, "c": np.cos(3 * steps)})
    frame.loc[3, "a"] = np.nan
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    parts = [(numbers, [0, 1, 2] if name == "plain" else ["c", "a", "b"])]
    if name == "mixed":
        frame["home"] = ["rent", "own", "007", "rent"] * 15
        parts.append((OneHotEncoder(), ["home"]))
    model = make_pipeline(make_column_transformer(*parts), LogisticRegression())
    model.fit(frame.to_numpy() if name == "plain" else frame, CLASSES * 20)
    # What a solver finds differs between versions of scikit-learn.
    shape = model[-1].coef_.shape
    model[-1].coef_ = np.sin(np.arange(np.prod(shape))).reshape(shape)
    model[-1].intercept_ = np.zeros(len(CLASSES))
    return model, frame
