"""Awkward tables, and the comparison of an explanation with brute force."""

import warnings

import numpy as np
import pandas as pd
import pytest
import sklearn
from packaging.version import Version

import whyphi
from tests.support.oracle import brute_force

NUMBERS = ["age", "income"]
LABELS = ["home", "grade"]


def needs_version(version):
    too_old = Version(sklearn.__version__) < Version(version)
    return pytest.mark.skipif(too_old, reason=f"came with scikit-learn {version}")


def numbers(seed=0, rows=300, gaps=False):
    """Four columns (continuous, rounded, counts, skewed) and a score in which they interact."""
    rng = np.random.default_rng(seed)
    table = np.column_stack(
        [
            rng.normal(size=rows),
            rng.normal(size=rows).round(1),
            rng.poisson(1.5, rows),
            rng.lognormal(0, 0.7, rows),
        ]
    )
    a, b, c, d = table.T
    score = a + b * (c > 1) + np.sin(2 * d) + 0.3 * c + rng.normal(0, 0.2, rows)
    if gaps:
        table[:, :3][rng.random((rows, 3)) < 0.15] = np.nan
    return table, score


def mixed(seed=0, rows=300, gaps=True):
    """Positive numbers, rare and awkward labels, and categories that are integers."""
    rng = np.random.default_rng(seed)
    homes = ["rent", "own", "NA", "007", "boat"]
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 70, rows).astype(float),
            "home": pd.Series(rng.choice(homes, rows, p=[0.4, 0.3, 0.2, 0.06, 0.04]), dtype=object),
            "income": rng.lognormal(3, 0.6, rows).round(1),
            "grade": rng.choice([10, 3, -2, 40], rows),
        }
    )
    score = (
        frame.age / 20
        + np.log(frame.income) * frame.home.isin(["rent", "007"]) / 2
        + (frame.grade == 3) * (frame.age > 40)
        + rng.normal(0, 0.2, rows)
    ).to_numpy()
    if gaps:
        for name in ("age", "home", "income"):
            frame.loc[rng.random(rows) < 0.12, name] = np.nan
    return frame, score


def outcome(score, kind):
    if kind in ("binary", "multiclass"):
        names = np.array(["bad", "good"] if kind == "binary" else ["high", "low", "mid"])
        return names[outcome(score, len(names))]
    if isinstance(kind, int):
        return score.argsort().argsort() * kind // len(score)
    return {
        "value": score,
        "positive": np.exp(score / 3),
        "several": np.column_stack([score, np.abs(score - score.mean()), -3 * score]),
    }[kind]


def quietly(function, *arguments, **options):
    """For the library's side of a test: small fits don't converge, and it says so."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*arguments, **options)


def fit(model, table, target):
    return quietly(model.fit, table, target)


def own_output(model, scale, has_link):
    """The output on a scale, as a user of the library would compute it."""
    if scale == "probability":
        return model.predict_proba
    if folds := getattr(model, "calibrated_classifiers_", None):
        inner = "raw" if hasattr(folds[0].estimator, "decision_function") else "probability"
        outputs = [own_output(fold.estimator, inner, False) for fold in folds]
        return lambda rows: np.mean([output(rows) for output in outputs], axis=0)
    if hasattr(model, "decision_function"):
        return model.decision_function
    if scale == "raw" and has_link:
        return lambda rows: np.log(model.predict(rows))
    return model.predict


def take(table, positions):
    return table.iloc[positions] if isinstance(table, pd.DataFrame) else table[positions]


def assert_matches(explainer, background, rows, output, *, scale=None, players=None):
    """Explain the rows, compare each with brute force through `output`, and return the result."""
    signature = explainer.signature
    result = explainer.explain(rows, scale=scale)
    for index in range(len(rows)):
        phi, base = quietly(brute_force, output, take(rows, [index]), background, players=players)
        target = result.target_index[index]
        if phi.ndim == 2:
            phi, base = phi[:, target], base[target]
        elif signature.task == "classification" and target == 0:
            phi, base = -phi, -base
        tolerance = signature.tolerance * max(np.abs(phi).sum(), abs(base), 1e-3)
        np.testing.assert_allclose(result.phi[index], phi, rtol=0, atol=tolerance)
        np.testing.assert_allclose(result.base_value[index], base, rtol=0, atol=tolerance)
    return result


def assert_predicts(explainer, table, output):
    """On every row, which finds the rare one that a converted model routes wrongly."""
    result = explainer.explain(table)
    expected = np.reshape(quietly(output, table), (len(table), -1))
    expected = expected[np.arange(len(table)), result.target_index % expected.shape[1]]
    tolerance = explainer.signature.tolerance * np.abs(expected).max()
    np.testing.assert_allclose(result.prediction, expected, rtol=0, atol=tolerance)


def assert_explained(model, table, method, *, rows=None, output=None, **facts):
    """Every scale is right, and `method` explains the default one. Returns the explainer."""
    background = take(table, slice(0, 20))
    rows = take(table, slice(20, 23)) if rows is None else rows
    explainer = whyphi.Explainer(model, background, **facts)
    units = explainer.signature.units
    for scale in units:
        is_default = scale == explainer.signature.default_scale
        own = output if output and is_default else own_output(model, scale, "response" in units)
        result = assert_matches(explainer, background, rows, own, scale=scale)
        if is_default:
            assert result.explainer == method, explainer.why()
            if method in ("tree", "linear"):
                assert_predicts(explainer, table, own)
    return explainer
