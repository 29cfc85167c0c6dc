"""Seeded incidents: is the broken feature named first, and how often is a quiet period alarming?

python -m benchmarks.incidents [--no-peers]   the quality, in process
python -m benchmarks.incidents --speed        two cohorts of 1,000 over HTTP, beside SWIFT

A window is drawn with replacement from rows that the model was not trained on, so two healthy
windows differ only by chance. Each such row is explained once, healthy and in each incident.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import whyphi
from benchmarks import data
from benchmarks.output import figure, heading, line, ratio
from benchmarks.serving import KEY, whyphi_server
from whyphi.cohorts.columns import table_of
from whyphi.cohorts.comparison import compare

TABLES = ("credit_data", "lending_club", "mlc_churn")
INCIDENTS = ("all null", "partial outage", "stuck value", "changed unit", "renamed category")
SIZES = (200, 1000)
QUIET = {200: 40, 200_000: 2}  # comparisons of healthy windows, for each table and model

_POOL = 1000
_SAMPLED_POOL = 400


def _prepare(name):
    features, target = data.load(name)
    labels = [column for column in features if not pd.api.types.is_numeric_dtype(features[column])]
    features = features.astype({c: object if c in labels else float for c in features})
    order = np.random.default_rng(0).permutation(len(features))
    features, target = features.iloc[order], pd.factorize(target, sort=True)[0][order]
    return features[_POOL:], target[_POOL:], features[:_POOL].reset_index(drop=True), labels


def _boosted(train, target, labels):
    """With categories as ordinal codes, since SWIFT reads only splits on numbers."""
    codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    front = make_column_transformer(
        (codes, labels), remainder="passthrough", verbose_feature_names_out=False
    )
    head = lightgbm.LGBMClassifier(n_estimators=60, num_leaves=12, verbose=-1, n_jobs=1)
    return make_pipeline(front.set_output(transform="pandas"), head).fit(train, target)


def _models(train, target, labels):
    """Each kind's name, fitted model, background and options."""

    def pipeline(head):
        numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
        hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        front = make_column_transformer((hot, labels), remainder=numbers)
        return make_pipeline(front, head).fit(train, target)

    network = MLPClassifier((12,), alpha=0.5, tol=1e-2, random_state=0)
    sampled = {"explainer": "permutation", "max_evaluations": 80 * (train.shape[1] + 1)}
    yield "LightGBM", _boosted(train, target, labels), train[:50], {}
    yield "logistic", pipeline(LogisticRegression(max_iter=1000)), train[:50], {}
    yield "network, sampled", pipeline(network), train[:10], sampled


def _incidents(pool, labels, ranked):
    """Those of the two numbers and the one category that matter most: kind, feature, rows."""
    for name in [each for each in ranked if each not in labels][:2]:
        yield "all null", name, pool.assign(**{name: np.nan})
        yield "stuck value", name, pool.assign(**{name: pool[name].median()})
        yield "changed unit", name, pool.assign(**{name: pool[name] / 4})
    name = next(each for each in ranked if each in labels)
    column, commonest = pool[name], pool[name].mode()[0]
    renamed = column.replace(commonest, f"{commonest} (new)")
    yield "renamed category", name, pool.assign(**{name: renamed})


class Swift:
    """SWIFT with its default test, which takes trees only."""

    def __init__(self, model, reference):
        from swift import SWIFTMonitor

        self._coded = model[0].transform
        with warnings.catch_warnings(action="ignore"):  # shap warns for each of its buckets
            self._monitor = SWIFTMonitor(model[-1].booster_).fit(self._coded(reference))

    def first(self, baseline, current):
        found = self._monitor.test(self._coded(baseline), self._coded(current)).feature_results
        drifted = [each for each in found if each.is_drifted]
        return max(drifted, key=lambda each: each.swift_score).feature_name if drifted else None


def _window(table, rows):
    return table.take(rows).set_column(0, "position", [np.arange(len(rows))])


def _first(baseline, current):
    found = compare([baseline], [current])
    return found.players[0].player if found.alert else None


def _run(table, with_peers, scores):
    train, target, whole_pool, labels = _prepare(table)
    rng = np.random.default_rng(1)
    for kind, model, background, options in _models(train, target, labels):
        pool = whole_pool[: _SAMPLED_POOL if options else _POOL]
        explainer, size = whyphi.Explainer(model, background, threads=1), len(pool)
        swift = Swift(model, train[:1000]) if with_peers and kind == "LightGBM" else None
        result = explainer.explain(pool, **options)
        assert result.exact.all() != bool(options)
        healthy = table_of(result)
        ranked = [result.players[at] for at in np.argsort(-np.abs(result.phi).mean(axis=0))]
        for incident, feature, rows in _incidents(pool, labels, ranked):
            both = pa.concat_tables([healthy, table_of(explainer.explain(rows, **options))])
            frames = pd.concat([pool, rows])
            shares = {incident: 1.0} | ({"partial outage": 0.2} if incident == "all null" else {})
            for name, share in shares.items():
                for count in SIZES:
                    before, after = rng.integers(size, size=(2, count))
                    after += size * (rng.random(count) < share)
                    first = _first(_window(both, before), _window(both, after))
                    scores[kind, name, count].append(first == feature)
                    if swift:
                        first = swift.first(frames.iloc[before], frames.iloc[after])
                        scores["SWIFT", name, count].append(first == feature)
        for count, turns in QUIET.items():
            for turn in range(turns):
                before, after = rng.integers(size, size=(2, count))
                first = _first(_window(healthy, before), _window(healthy, after))
                scores[kind, "quiet", count].append(first is not None)
                if swift and count == 200 and turn < 5:
                    first = swift.first(pool.iloc[before], pool.iloc[after])
                    scores["SWIFT", "quiet", count].append(first is not None)


def quality(with_peers):
    scores = defaultdict(list)
    for table in TABLES:
        _run(table, with_peers, scores)
    kinds = sorted(dict.fromkeys(kind for kind, _, _ in scores), key=lambda kind: kind == "SWIFT")

    def show(label, names, count):
        found = [[x for name in names for x in scores[kind, name, count]] for kind in kinds]
        line(
            label, f"{count:,}", *(f"{sum(each)} of {len(each)}" if each else "" for each in found)
        )

    heading("Named first", "Rows", *kinds)
    for count in SIZES:
        for name in INCIDENTS:
            show(name.capitalize(), [name], count)
        show("**All**", INCIDENTS, count)
    for count in QUIET:
        show("False alarms", ["quiet"], count)


def speed():
    """SWIFT's preparation and our explaining are both left out: each is done before the alert."""
    train, target, pool, labels = _prepare("lending_club")
    model, broken = _boosted(train, target, labels), pool.assign(int_rate=np.nan)
    swift = Swift(model, train[:1000])
    with tempfile.TemporaryDirectory() as folder, whyphi_server(Path(folder)) as server:
        client = whyphi.Client(str(server.base_url), KEY)
        client.register("loans", model, train[:100], description="Training rows")
        cohorts = [{"batch": client.explain_batch("loans", rows).id} for rows in (pool, broken)]
        calls = {
            "whyphi, over HTTP": lambda: client.compare("loans", *cohorts).players[0].player,
            "SWIFT": lambda: swift.first(pool, broken),
        }
        seconds = {name: [] for name in calls}
        for _ in range(7):
            for name, call in calls.items():
                started = time.perf_counter()
                assert call() == "int_rate"
                seconds[name].append(time.perf_counter() - started)
    ours, theirs = map(statistics.median, seconds.values())
    heading(*(f"{name}, ms" for name in calls), "Ratio", text=())
    line(figure(1000 * ours), figure(1000 * theirs), ratio(theirs / ours))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--speed", action="store_true")
    arguments = parser.parse_args()
    speed() if arguments.speed else quality(not arguments.no_peers)
