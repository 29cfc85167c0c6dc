"""Small tables, models and file edits for the tests of packages and uploads."""

import io
import json
import os
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tests.support.oracle import brute_force
from whyphi.explain.background.rows import build_background
from whyphi.explain.engine import Engine
from whyphi.schemas.explanations import Options
from whyphi.schemas.specs import BackgroundSpec, ModelSpec
from whyphi.tables.table import as_table

SPEC = ModelSpec(name="loans", background=BackgroundSpec(description="Made-up applicants"))


def numbers(n_rows=200):
    """Three numeric columns, and a label that depends on two of them together."""
    values = np.random.default_rng(0).normal(size=(n_rows, 3))
    frame = pd.DataFrame(values, columns=["age", "debt", "income"])
    return frame, (frame.age * frame.debt + frame.income > 0).astype(int)


def mixed(n_rows=200):
    """The same with a column of strings, and gaps in one of numbers."""
    frame, labels = numbers(n_rows)
    frame["home"] = np.resize(["own", "rent", "rent", "other", "own"], n_rows).astype(object)
    frame.loc[3::7, "debt"] = np.nan
    return frame, labels | (frame.home == "other")


def prepared(estimator, numeric=("age", "debt", "income")):
    columns = ColumnTransformer(
        [
            (
                "numbers",
                make_pipeline(SimpleImputer(), StandardScaler()),
                list(numeric) if isinstance(numeric, tuple) else numeric,
            ),
            ("labels", OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["home"]),
        ]
    )
    return make_pipeline(columns, estimator)


def phi_of(model, row, background, scale=None):
    """Shapley values of a one-row frame, from a `Model`."""
    engine = Engine(model, build_background(as_table(background), model.signature.features), {})
    result = engine.explain(engine.plan(Options(scale=scale)), engine.parser.parse_any(row))
    assert not result.errors
    return result.phi[0]


def assert_explains(model, predict, frame, scale=None):
    row, background = frame.iloc[[50]], frame.iloc[:10]
    expected, _ = brute_force(predict, row, background)
    assert np.abs(expected).max() > 1e-3
    tolerance = 10 * model.signature.tolerance
    np.testing.assert_allclose(phi_of(model, row, background, scale), expected, atol=tolerance)


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def with_json(data, name, edit):
    """The archive, after `edit` has changed one of its JSON members in place."""
    members = members_of(data)
    document = json.loads(members[name])
    edit(document)
    return zipped({**members, name: json.dumps(document)})


class Unruly(RegressorMixin, BaseEstimator):
    """A user's own model, which predicts its first column unless it has a fault."""

    TYPE = "tests.support.packages.Unruly"

    def __init__(self, fault=None, report_to=None):
        self.fault = fault
        self.report_to = report_to

    def fit(self, rows, labels):
        self.n_features_in_ = rows.shape[1]
        return self

    def predict(self, rows):
        if self.report_to:
            report = {"pid": os.getpid(), "environment": sorted(os.environ)}
            draft = Path(self.report_to + ".draft")
            draft.write_text(json.dumps(report))
            draft.rename(self.report_to)
        if self.fault == "hangs":
            time.sleep(600)
        elif self.fault == "crashes":
            os.abort()
        elif self.fault == "is greedy":
            np.ones(2**27)
        return np.asarray(rows)[:, 0]
