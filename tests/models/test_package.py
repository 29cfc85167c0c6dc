import json
import subprocess
import sys
from functools import cache

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from scipy.stats import randint
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import RandomizedSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBRegressor

from tests.support.packages import (
    assert_explains,
    members_of,
    mixed,
    numbers,
    prepared,
    with_json,
    zipped,
)
from whyphi.models.model import BlackBox
from whyphi.models.package import open_package, pack, read_manifest
from whyphi.models.package.contents import from_members
from whyphi.models.policy import ModelPolicy
from whyphi.models.sums import Sum
from whyphi.schemas.errors import ModelRefused, TooLarge
from whyphi.shapley.forest import Forest
from whyphi.shapley.forms import Linear, Network, RbfMachine
from whyphi.tables.frames import to_frame
from whyphi.tables.table import as_table

POLICY = ModelPolicy()
SEARCH = RandomizedSearchCV(
    prepared(KNeighborsRegressor()),
    {"kneighborsregressor__n_neighbors": randint(2, 9)},
    n_iter=2,
    cv=2,
    scoring=lambda model, rows, labels: model.score(rows, labels),
    random_state=0,
)
# The estimator, the head of its default scale, and whether the package may hold training rows.
MODELS = {
    "linear": (prepared(Ridge()), Linear, False),
    "forest": (prepared(RandomForestRegressor(3, max_depth=4, random_state=0)), Forest, False),
    "network": (
        prepared(MLPRegressor(hidden_layer_sizes=(4,), tol=1, random_state=0)),
        Network,
        False,
    ),
    "machine": (prepared(SVR()), RbfMachine, True),
    "neighbours": (prepared(KNeighborsRegressor(), numbers()[0].columns), BlackBox, True),
    "search": (SEARCH, BlackBox, True),
    "calibrated": (
        prepared(CalibratedClassifierCV(DecisionTreeClassifier(max_depth=3), cv=2)),
        Sum,
        False,
    ),
    "xgboost": (prepared(XGBRegressor(n_estimators=3)), Forest, False),
    "linear leaves": (LGBMRegressor(n_estimators=3, linear_tree=True, verbose=-1), BlackBox, False),
    "catboost": (
        CatBoostRegressor(5, cat_features=["home"], verbose=0, allow_writing_files=False),
        Forest,
        False,
    ),
}


@cache
def packed(name):
    frame, labels = numbers() if name == "linear leaves" else mixed()
    fitted = MODELS[name][0].fit(frame, labels)
    return fitted, frame, pack(fitted, as_table(frame[:30]))


def probes_in(package):
    signature = read_manifest(package).signature
    return to_frame(from_members(members_of(package), signature).probes, signature.features)


@pytest.mark.parametrize("name", MODELS)
def test_an_opened_package_gives_the_models_own_values(name):
    fitted, frame, package = packed(name)
    _, head, embeds_rows = MODELS[name]
    model = open_package(package, POLICY)
    assert isinstance(model.scorers[model.signature.default_scale].head, head)
    assert read_manifest(package).embeds_training_rows == embeds_rows
    if name == "calibrated":
        assert_explains(model, lambda rows: fitted.predict_proba(rows)[:, 1], frame)
    else:
        assert_explains(model, fitted.predict, frame)


@pytest.mark.parametrize("name", MODELS)
def test_packing_again_gives_the_same_bytes(name):
    fitted, frame, package = packed(name)
    fitted.predict(frame)
    assert pack(fitted, as_table(frame[:30])) == package


def test_packing_leaves_the_users_model_alone():
    assert isinstance(packed("neighbours")[0][0].transformers_[0][2], pd.Index)
    assert packed("search")[0].param_distributions


def test_scales_still_share_their_head():
    frame, labels = mixed()
    fitted = prepared(HistGradientBoostingClassifier(max_iter=3)).fit(frame, labels)
    raw, probability = open_package(pack(fitted, as_table(frame)), POLICY).scorers.values()
    assert raw.head is probability.head
    assert raw.encoder is probability.encoder


def test_the_manifest_describes_the_model():
    manifest = read_manifest(packed("xgboost")[2])
    assert manifest.source == "scikit-learn Pipeline ending in XGBRegressor"
    assert manifest.library_versions.keys() >= {"scikit-learn", "xgboost"}
    assert manifest.signature.features[3].categories == ("other", "own", "rent")


def test_a_portable_package_needs_no_library(tmp_path):
    for name in ("linear", "xgboost", "network", "machine"):
        (tmp_path / name).write_bytes(packed(name)[2])
    script = """
import pathlib, sys
from whyphi.models.package import open_package
from whyphi.models.policy import ModelPolicy
for path in pathlib.Path(sys.argv[1]).iterdir():
    open_package(path.read_bytes(), ModelPolicy())
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    assert "whyphi.models.package" in modules
    assert {"sklearn", "skops", "xgboost", "pandas"}.isdisjoint(modules)


@pytest.mark.parametrize("n_rows", [1, 2, 200])
@pytest.mark.parametrize("columns", [["age"], ["age", "debt", "income"]])
@pytest.mark.parametrize("decimals", [0, 12])
def test_no_probe_is_a_real_row(n_rows, columns, decimals):
    frame, labels = numbers()
    frame = (frame[columns] * 100).round(decimals)
    probes = probes_in(pack(Ridge().fit(frame, labels), as_table(frame[:n_rows])))
    assert len(probes) >= 10
    assert probes.merge(frame[:n_rows]).empty


def test_probes_keep_common_words_but_no_names():
    frame, labels = numbers(60)
    frame["note"] = [
        f"person{row} pays {('late', 'early')[label]}" for row, label in labels.items()
    ]
    words = ColumnTransformer([("words", CountVectorizer(min_df=2), "note")])
    package = pack(make_pipeline(words, Ridge()).fit(frame, labels), as_table(frame))
    assert {"late pays", "early pays"} <= set(probes_in(package).note)
    assert not any(b"person1" in content for content in members_of(package).values())


def test_only_a_model_with_code_is_pickled_and_has_the_later_format():
    frame, labels = numbers()
    fitted = make_pipeline(FunctionTransformer(lambda rows: rows**3), Ridge()).fit(frame, labels)
    package = pack(fitted, as_table(frame))
    manifest = read_manifest(package)
    assert (manifest.format, manifest.embeds_training_rows) == (2, True)
    assert "scikit-learn" in manifest.requirements.versions
    with pytest.raises(ModelRefused, match="WHYPHI_MODEL_CODE forbids"):
        open_package(package, ModelPolicy(model_code="forbidden"))
    for name in MODELS:
        assert read_manifest(packed(name)[2]).format == 1
        open_package(packed(name)[2], ModelPolicy(model_code="forbidden"))


def with_array(package, find, edit):
    members = members_of(package)
    stored = find(json.loads(members["model.json"]))
    array = np.frombuffer(members[stored["file"]], stored["dtype"]).copy()
    edit(array)
    return zipped({**members, stored["file"]: array.tobytes()})


@pytest.mark.parametrize(
    ("field", "position", "value", "words"),
    [
        ("left", 0, 10**9, "child index"),
        ("left", 0, 0, "child index"),
        ("right", 0, -5, "child index"),
        ("right", 0, 1, "two parents"),
        ("roots", 1, 10**9, "root"),
        ("roots", 1, 2, "reaches into another"),
        ("column", 0, 6, "column that is absent"),
        ("column", 0, -1, "column that is absent"),
        ("first_output", 0, 1, "score that is absent"),
        ("category_start", -1, 9, "category set"),
        ("offset", 0, 0.5, "doesn't predict what it did"),
    ],
)
def test_a_damaged_forest_is_refused(field, position, value, words):
    package = with_array(
        packed("forest")[2],
        lambda layout: layout["heads"][0]["fields"][field],
        lambda array: array.put(position, value),
    )
    with pytest.raises(ModelRefused, match=words):
        open_package(package, POLICY)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda head: head["fields"]["intercept"].update(shape=[10**12]), "doesn't fit"),
        (lambda head: head["fields"]["intercept"].update(dtype="|O"), "holds"),
        (lambda head: head["fields"]["coefficients"]["shape"].reverse(), "don't fit"),
        (lambda head: head["fields"].pop("intercept"), "intercept"),
        (lambda head: head.update(form="Link"), "out of place"),
        (lambda head: head.update(form="Transformer"), "later release"),
    ],
)
def test_a_damaged_layout_is_refused(edit, words):
    package = with_json(packed("linear")[2], "model.json", lambda layout: edit(layout["heads"][0]))
    with pytest.raises(ModelRefused, match=words):
        open_package(package, POLICY)


@pytest.mark.parametrize("name", ["linear", "forest", "network", "machine"])
def test_any_index_out_of_range_is_refused_and_any_absent_member(name):
    package = packed(name)[2]
    members = members_of(package)
    waiting, indices = [json.loads(members["model.json"])], []
    while waiting:
        each = waiting.pop()
        if isinstance(each, dict) and each.get("dtype") in ("<i4", "<i8") and all(each["shape"]):
            indices.append(each)
        elif isinstance(each, dict | list):
            waiting += each.values() if isinstance(each, dict) else each
    assert indices
    damaged = [
        with_array(package, lambda _, stored=stored: stored, lambda array, to=to: array.put(-1, to))
        for stored in indices
        for to in (2**30, -(2**30))
    ]
    damaged += [zipped({k: v for k, v in members.items() if k != absent}) for absent in members]
    for data in damaged:
        with pytest.raises(ModelRefused):
            open_package(data, POLICY)


def test_a_model_that_predicts_otherwise_now_names_the_version_that_changed():
    package = with_array(
        packed("calibrated")[2],
        lambda layout: layout["expected"]["probability"],
        lambda array: array.put(0, array[0] + 1e-6),
    )
    package = with_json(
        package,
        "whyphi.json",
        lambda each: each["library_versions"].update({"scikit-learn": "0.9"}),
    )
    with pytest.raises(ModelRefused, match=r"1 of \d+ probe rows differ.*scikit-learn 0\.9"):
        open_package(package, POLICY)


def test_a_later_format_is_refused_but_its_manifest_is_read():
    package = with_json(packed("linear")[2], "whyphi.json", lambda each: each.update(format=3, x=1))
    assert read_manifest(package).format == 3
    with pytest.raises(ModelRefused, match="Upgrade whyphi"):
        open_package(package, POLICY)


def test_unpacked_size_is_capped():
    package = zipped({**members_of(packed("linear")[2]), "padding": bytes(2**21)})
    with pytest.raises(TooLarge, match="WHYPHI_MAX_UNPACKED_MB"):
        open_package(package, ModelPolicy(max_unpacked_mb=1))


def test_damaged_bytes_are_refused_or_harmless():
    frame, labels = numbers()
    package = pack(LogisticRegression().fit(frame, labels), as_table(frame))
    intact = open_package(package, POLICY).scorers["raw"].head
    random = np.random.default_rng(0)
    for position in random.integers(len(package), size=400):
        with pytest.raises(ModelRefused):
            open_package(package[:position], POLICY)
        damaged = bytearray(package)
        damaged[-1 - position // 8] ^= random.integers(1, 256)  # the end holds the directory
        try:
            head = open_package(bytes(damaged), POLICY).scorers["raw"].head
        except (ModelRefused, TooLarge):
            continue
        np.testing.assert_array_equal(head.coefficients, intact.coefficients)
