"""`explain_after`: requests send raw columns, and a step's output columns are the players."""

import json
import re
import zipfile
from functools import partial
from io import BytesIO

import httpx
import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    PolynomialFeatures,
    StandardScaler,
)

from tests.operations.support import whyphi as command
from tests.support.console import follow_link
from tests.support.oracle import brute_force
from tests.support.server import ADMIN_KEY, Server
from whyphi import Client, Explainer
from whyphi.models.package import open_package, pack
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.specs import ModelFacts
from whyphi.tables.table import as_table

RANDOM = np.random.default_rng(0)
LOANS = pd.DataFrame(
    {
        "debt": RANDOM.uniform(1, 9, 200).round(2),
        "income": RANDOM.uniform(5, 20, 200).round(2),
        "age": RANDOM.integers(20, 70, 200),
        "home": RANDOM.choice(["rent", "own"], 200),
    }
)
RISK = 6 * LOANS.debt / LOANS.income - LOANS.age / 20 + (LOANS.home == "rent")
BAD = np.where(RISK + RANDOM.normal(0, 0.3, 200) > 1, "bad", "good")
NUMBERS = LOANS.drop(columns="home")
ROW = {"debt": 8.0, "income": 10.0, "age": 30, "home": "boat"}


def trees():
    return GradientBoostingClassifier(n_estimators=8, random_state=0)


def one_hot():
    encoder = OneHotEncoder(handle_unknown="ignore")
    return make_column_transformer((encoder, ["home"]), remainder="passthrough")


def with_ratio():
    step = FunctionTransformer(lambda t: t.assign(ratio=t.debt / t.income).drop(columns="debt"))
    return Pipeline([("made", step), ("codes", one_hot()), ("trees", trees())]).fit(LOANS, BAD)


def expected(model, rows, background, output="decision_function", players=None):
    """Brute force over the first step's columns, through the rest of the pipeline."""
    made, rest = model[0].transform, getattr(model[1:], output)
    return brute_force(rest, made(rows), made(background), players=players)[0]


def pipeline(step, last):
    return Pipeline([("made", step), ("last", last)])


@pytest.mark.parametrize(
    ("model", "players", "method", "files"),
    [
        (pipeline(StandardScaler(), trees()), ["debt", "income", "age"], "tree", []),
        (
            pipeline(PolynomialFeatures(interaction_only=True, include_bias=False), trees()),
            ["debt", "income", "age", "debt income", "debt age", "income age"],
            "tree",
            ["skops"],
        ),
        (
            pipeline(FunctionTransformer(lambda t: t.to_numpy()[:, :2] / 9), LogisticRegression()),
            ["made_0", "made_1"],
            "linear",
            ["pickle"],
        ),
    ],
    ids=["portable", "library", "own code"],
)
def test_each_kind_of_step_matches_brute_force_and_is_stored(model, players, method, files):
    model.fit(NUMBERS, BAD)
    background, row = NUMBERS[:15], NUMBERS[50:51]
    result = Explainer(model, background, explain_after="made").explain(row)
    assert (list(result.players), result.explainer) == (players, method)
    np.testing.assert_allclose(result.phi[0], expected(model, row, background), atol=1e-10)
    assert result.values == row.to_numpy().tolist()
    np.testing.assert_allclose([*result[0].engineered.values()], model[0].transform(row)[0])

    package = pack(model, as_table(background), ModelFacts(explain_after="made"))
    names = zipfile.ZipFile(BytesIO(package)).namelist()
    assert [each for each in ("skops", "pickle") if any(each in name for name in names)] == files
    opened = open_package(package, ModelPolicy())
    assert opened.has_workers == (files == ["pickle"])
    assert opened.scorers["raw"].predict(result.rows)[0, 1] == pytest.approx(
        model.decision_function(row)[0]
    )


def test_the_rest_may_be_a_black_box_inside_a_search():
    inner = Pipeline([("fill", SimpleImputer()), ("scale", StandardScaler())])
    search = GridSearchCV(pipeline(inner, KNeighborsClassifier()), {}, cv=2).fit(NUMBERS, BAD)
    explainer = Explainer(search, NUMBERS[:15], explain_after="made__scale")
    phi = expected(search.best_estimator_, NUMBERS[50:51], NUMBERS[:15], "predict_proba")
    np.testing.assert_allclose(explainer.explain(NUMBERS[50:51]).phi[0], phi[:, 1], atol=1e-12)


def test_labels_that_the_model_does_not_list_are_mixed_as_they_are():
    """The rest reads the text itself, so a row's codes must agree with the background's."""
    lengths = FunctionTransformer(lambda t: t.assign(home=t.home.str.len()))
    upper = FunctionTransformer(lambda t: t.assign(home=t.home.str.upper()))
    last = HistGradientBoostingClassifier(max_iter=8)
    model = Pipeline([("made", upper), ("count", lengths), ("last", last)]).fit(LOANS, BAD)
    rows = LOANS[50:53].assign(home=["hut", "rent", "houseboat"])
    result = Explainer(model, LOANS[:15], explain_after="made").explain(rows)
    assert [each["home"] for each in result.engineered] == ["HUT", "RENT", "HOUSEBOAT"]
    for place in range(3):
        phi = expected(model, rows[place : place + 1], LOANS[:15])
        np.testing.assert_allclose(result.phi[place], phi, atol=1e-10)


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (with_ratio, {"explain_after": "mad"}, "These do: made, codes. Did you mean"),
        (with_ratio, {"explain_after": "trees"}, "before its last"),
        (lambda: lambda rows: rows.age, {"explain_after": "made"}, "step of a pipeline"),
        (with_ratio, {"explain_after": "made", "groups": {"g": ["debt"]}}, "no feature 'debt'"),
    ],
)
def test_a_wrong_name_is_refused(model, options, words):
    with pytest.raises(InvalidInput, match=words):
        Explainer(model(), LOANS[:15], **options)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Server(
        tmp_path_factory.mktemp("after") / "data", job_workers=1, max_inline_rows=4
    ) as server:
        yield server


@pytest.fixture(scope="module")
def client(served):
    texts = {"ratio": "Debt-to-income too high", "income": "Income", "person": "Age and home"}
    codes = {name: {"code": name.upper(), "text": text} for name, text in texts.items()}
    with Client(served.url, ADMIN_KEY) as client:
        client.register(
            "loans",
            with_ratio(),
            LOANS[:15],
            description="Applicants",
            explain_after="made",
            groups={"person": ["age", "home"]},
            reasons={"adverse_class": "bad", "codes": codes},
            decision={"adverse_class": "bad", "cutoff": 0.5},
        )
        yield client


def test_a_server_explains_the_ratio_and_replays_it(client):
    answer = client.explain("loans", ROW, reasons=2)
    phi = expected(with_ratio(), pd.DataFrame([ROW]), LOANS[:15], players=[[0], [1, 2], [3]])
    assert list(answer.phi) == ["income", "person", "ratio"]
    np.testing.assert_allclose(list(answer.phi.values()), -phi, atol=1e-10)
    assert (answer.explainer.type, answer.outcome) == ("tree", "adverse")
    assert answer.reasons[0].text == "Debt-to-income too high"
    record = client.record(answer.id)
    assert record.values == ROW
    assert record.engineered == {"income": 10, "age": 30, "home": "boat", "ratio": 0.8}
    assert client.replay(answer.id).outcome == "match"


@pytest.mark.parametrize("as_job", [False, True])
def test_a_row_without_a_ratio_costs_only_itself(client, as_job):
    rows = [ROW, ROW | {"income": 0}, ROW | {"debt": 2.0}]
    # A batch that is too long to answer at once becomes a job.
    batch = client.explain_batch("loans", rows + [ROW] * 3 * as_job)
    assert len(client.jobs().items) == as_job
    assert list(batch.failures) == [1]
    assert "ratio" in batch.failures[1].error.detail
    assert [batch.results[at].engineered["ratio"] for at in (0, 2)] == [0.8, 0.2]
    assert (batch[2].values["debt"], batch[2].explained["ratio"]) == (2, 0.2)
    assert batch.dependence("ratio")
    assert batch.results[0].phi == pytest.approx(client.explain("loans", ROW).phi)


def test_the_console_shows_engineered_values(client, served):
    answer = client.explain("loans", ROW)

    typical = (LOANS.debt / LOANS.income)[:15].median()
    with httpx.Client(base_url=served.url, trust_env=False) as browser:
        follow_link(browser, client.sign_in_link().url)

        def page(path):
            return browser.get(f"/console/{path}", follow_redirects=True).raise_for_status().text

        record = " ".join(page(f"explanations/{answer.id}").split())
        record = re.sub("</?span[^>]*>", "", record)
        cells = f'<td class="detail">0.8 <td class="quiet detail typical">{typical:.6g}'
        assert f"ratio {cells}" in record
        assert "<td>debt<td>8" in record
        assert "0.8" in page(f"explanations/{answer.id}/waterfall.svg")
        assert "Debt-to-income too high" in page("models/loans/1")
        assert "ratio" in page("models/loans/1/bars.svg")
        assert "ratio" in page("models/loans/1/beeswarm.svg")
        assert "ratio" in page("models/loans/1/dependence.svg?feature=ratio")


def test_the_command_line_registers_and_shows_it(served, tmp_path):
    joblib.dump(pipeline(StandardScaler(), trees()).fit(NUMBERS, BAD), tmp_path / "scaled.joblib")
    NUMBERS[:15].to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "row.json").write_text(json.dumps({"debt": 8, "income": 10, "age": 30}))
    run = partial(command, WHYPHI_URL=served.url, WHYPHI_KEY=ADMIN_KEY)
    options = ["--background", tmp_path / "rows.csv", "--description", "All"]
    said = run("register", tmp_path / "scaled.joblib", *options, "--explain-after", "made")
    assert "Explained after the step made" in said.stdout, said.stderr
    scaled = (8 - NUMBERS.debt.mean()) / NUMBERS.debt.std(ddof=0)
    assert f"{scaled:.6g}" in run("explain", "scaled", tmp_path / "row.json").stdout
