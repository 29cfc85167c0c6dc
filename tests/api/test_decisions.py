"""Decision rules, outcomes, tags, repeats, search by content, and reasons that are true."""

import io
import json
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from hashlib import sha256

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import whyphi
from tests.support.console import Session, fresh
from tests.support.examples import APPLICANT, CATALOGUE, credit
from tests.support.oracle import brute_force
from tests.support.server import ADMIN_KEY, Server, new_store, ok, problem
from whyphi.audit.bundle_check import verify_bundle
from whyphi.explain.background.rows import build_background
from whyphi.explain.decision import check_rule, with_model_threshold
from whyphi.explain.engine import Engine
from whyphi.models.building import build_model
from whyphi.models.policy import ModelPolicy
from whyphi.records.appending import insert_marking_repeats
from whyphi.records.record import Record, insert_records
from whyphi.records.search import MOST_RECORDS_READ
from whyphi.registry.changing import content_hash
from whyphi.schemas.decisions import DecisionRule
from whyphi.schemas.errors import Conflict, InvalidInput
from whyphi.schemas.explanations import Options
from whyphi.schemas.specs import ReasonCatalogue
from whyphi.store.database import Database
from whyphi.store.ids import new_id
from whyphi.store.upgrade import upgrade
from whyphi.tables.table import as_table

RULE = {"adverse_class": "bad", "cutoff": 0.35}
ASYNC = {"Prefer": "respond-async"}
PARQUET = "application/vnd.apache.parquet"

_rng = np.random.default_rng(0)
X = pd.DataFrame(_rng.normal(size=(300, 3)), columns=["a", "b", "c"])
Y = np.where(X.a - X.b + _rng.normal(size=300) > 0, "bad", "good")


def engine_of(fitted):
    table = as_table(X[:10])
    model = build_model(fitted, table)
    return Engine(model, build_background(table, model.signature.features), {})


def outcomes_of(engine, rule, **options):
    check_rule(rule, engine.signature)
    plan = engine.plan(Options(**options), rule=rule)
    return engine.explain(plan, engine.parser.parse_any(X)).outcomes


def client_of(server, key=ADMIN_KEY):
    return whyphi.Client(server.url, key)


def register(server, name=None, **spec):
    name, example = name or fresh("ruled"), credit()
    with client_of(server) as client:
        return client.register(name, example.model, example.background, description="All", **spec)


@pytest.fixture(scope="module")
def _ruled():
    return {}


@pytest.fixture
def ruled(server, _ruled):
    """The name of a model that has a rule and a catalogue."""
    if server.url not in _ruled:
        _ruled[server.url] = register(server, reasons=CATALOGUE, decision=RULE).name
    return _ruled[server.url]


def finished(server, response):
    job = ok(response, 202)["id"]
    assert ok(server.http.get(f"/jobs/{job}?wait=60"))["status"] == "succeeded"
    return server.http.get(f"/jobs/{job}/result")


def found(http, **query):
    return ok(http.get("/explanations", params={"limit": 1000, **query}))["items"]


THRESHOLDS = {
    "fixed": FixedThresholdClassifier(LogisticRegression(), threshold=0.35),
    "pos_label": FixedThresholdClassifier(LogisticRegression(), threshold=0.2, pos_label="bad"),
    "log-odds": FixedThresholdClassifier(
        LogisticRegression(), threshold=0.7, pos_label="bad", response_method="decision_function"
    ),
    "margin": FixedThresholdClassifier(LinearSVC(), threshold=0.3),
    "auto": FixedThresholdClassifier(LinearSVC(), pos_label="bad"),
    "booster": FixedThresholdClassifier(LGBMClassifier(n_estimators=5, verbose=-1), threshold=0.45),
    "ties": FixedThresholdClassifier(RandomForestClassifier(10, random_state=0), threshold=0.3),
    "tuned": make_pipeline(
        StandardScaler(), TunedThresholdClassifierCV(LogisticRegression(), cv=2, thresholds=9)
    ),
}


@pytest.mark.parametrize("name", THRESHOLDS)
def test_a_threshold_classifiers_rule_gives_its_own_predictions(name):
    fitted = THRESHOLDS[name].fit(X, Y)
    engine = engine_of(FrozenEstimator(fitted) if name == "fixed" else fitted)
    for adverse in ("bad", "good"):
        rule = with_model_threshold(DecisionRule(adverse_class=adverse), engine.model)
        outcomes = outcomes_of(engine, rule)
        assert (np.array(outcomes.names) == "adverse").tolist() == list(
            fitted.predict(X) == adverse
        )
        if name == "ties":
            assert np.isclose(outcomes.scores, outcomes.cutoff).any()


@pytest.mark.parametrize("direction", ["higher", "lower"])
def test_a_regressors_cutoff_is_in_the_units_of_its_predict(direction):
    fitted = PoissonRegressor().fit(X, np.exp(X.a).round())
    rule = DecisionRule(adverse_direction=direction, cutoff=1.5)
    outcomes = outcomes_of(engine_of(fitted), rule, scale="raw")
    assert outcomes.scores == pytest.approx(fitted.predict(X))
    is_adverse = (fitted.predict(X) > 1.5) == (direction == "higher")
    assert (np.array(outcomes.names) == "adverse").tolist() == is_adverse.tolist()


def test_a_rule_read_from_the_model_follows_the_catalogue_and_classes_take_names(any_server):
    fitted = FixedThresholdClassifier(LogisticRegression(), threshold=0.35).fit(
        X, (Y == "good") * 1
    )
    codes = {name: {"code": name, "text": name} for name in X}
    with client_of(any_server) as client:
        made = client.register(fresh("t"), fitted, X[:9], description="All", classes=["no", "yes"])
        assert (made.rule.adverse_class, made.rule.cutoff) == ("yes", 0.35)
        assert "decision_from_model" in [each.code for each in made.warnings]
        client.set_reasons(made.name, {"adverse_class": "no", "codes": codes})
        results = client.explain_batch(made.name, X).results
    assert [each.outcome == "adverse" for each in results] == list(fitted.predict(X) == 0)
    assert (results[0].cutoff, results[0].decision_revision) == (0.65, 2)


def test_a_rule_is_revised_inherited_and_not_lost(any_server, tmp_path):
    name = register(any_server, reasons=CATALOGUE).name
    example = credit()
    risk = example.model.predict_proba(example.frame(APPLICANT))[0, 0]
    with client_of(any_server) as client:
        bare = client.explain(name, APPLICANT)
        assert (bare.outcome, bare.cutoff, bare.decided_at) == (None, None, bare.created_at)
        client.set_decision(name, {"cutoff": risk - 0.01, "changeable": {"debt": {}}})
        first = client.explain(name, APPLICANT, target="good")
        client.set_decision(name, {**RULE, "cutoff": risk + 0.01, "changeable": {"debt": {}}})
        second = client.explain(name, APPLICANT)
        stated = client.explain(name, APPLICANT, outcome="adverse")
        assert (first.outcome, first.decision_revision) == ("adverse", 1)
        assert first.decision_score == pytest.approx(risk)
        assert (second.outcome, second.decision_revision) == ("favourable", 2)
        assert (stated.outcome, stated.warnings[-1].code) == ("adverse", "outcome_overridden")
        assert {client.replay(each.id).outcome for each in (bare, first, second, stated)} == {
            "match"
        }
        client.export(tmp_path / "b.zip", model=name, since="2020-01-01")
        keys = json.loads(zipfile.ZipFile(tmp_path / "b.zip").read("manifest.json"))["public_keys"]
        checked = verify_bundle(tmp_path / "b.zip", [*map(bytes.fromhex, keys)], ModelPolicy())
        assert checked.replayed == {"match": 4}

        for rule, field in [
            ({"adverse_class": "good", "cutoff": 0.5}, "adverse_class"),
            ({"adverse_class": "bad"}, "cutoff"),
            ({**RULE, "cutoff": 35}, "cutoff"),
            ({**RULE, "changeable": {"dept": {}}}, "changeable.dept"),
        ]:
            with pytest.raises(InvalidInput, match=f"decision.{field}"):
                client.set_decision(name, rule)
        turned = {**CATALOGUE, "adverse_class": "good"}
        with pytest.raises(InvalidInput, match="wrong outcome"):
            client.set_reasons(name, turned)

        heir = register(any_server, name)
        assert heir.decision.sha256 == client.version(name, 1).decision.sha256
        assert "decision_inherited" in [each.code for each in heir.warnings]
        other = register(any_server, name, reasons=turned)
        assert "decision_not_inherited" in [each.code for each in other.warnings]
        with pytest.raises(Conflict, match="drop_decision"):
            client.set_alias(name, "default", other.version)
        client.set_alias(name, "default", other.version, drop_decision=True)


def test_protected_values_reach_only_auditors_and_admins(server, ruled):
    secret, decision = fresh("secret"), fresh("d")
    facts = {"tags": {"decision_id": decision}, "protected": {"group": secret}}
    body = {"model": ruled, "row": APPLICANT, "decision_id": decision, **facts}
    backend = server.client_as("explainer")
    seen = [backend.post("/explain", json=body, headers={"Idempotency-Key": "k"}) for _ in "12"]
    seen.append(finished(server, backend.post("/explain", json=body, headers=ASYNC)))
    record = ok(seen[0])["id"]
    for http in (backend, server.client_as("investigator")):
        seen += [http.get(f"/explanations/{record}{part}") for part in ("", "/report")]
        for accept in ("application/json", "text/csv"):
            seen.append(http.get(f"/explanations?model={ruled}", headers={"Accept": accept}))
        problem(http.get("/explanations", params={"protected": f"group:{secret}"}), 403)
    seen += [Session(server).get(f"/console/explanations/{record}")]
    seen += [server.http.get(f"/explanations/{record}/report")]
    for response in seen:
        assert decision in response.text
        assert secret not in response.text
    auditor = server.client_as("auditor")
    records = found(auditor, protected=f"group:{secret}")
    assert [each["protected"] for each in records] == [facts["protected"]] * 2
    assert ok(auditor.get("/audit/verify"))["ok"]
    ok(server.http.post("/erasures", json={"decision_id": decision}))
    assert not found(auditor, protected=f"group:{secret}")
    for file in server.data_dir.rglob("*"):
        assert not file.is_file() or secret.encode() not in file.read_bytes()


@pytest.mark.parametrize(
    "facts",
    [
        {"outcome": "declined"},
        {"decided_at": 20250131},
        {"decided_at": "0001-01-01T00:00:00+05:00"},
        {"tags": {f"t{n}": "" for n in range(21)}},
        {"protected": {"a": "x" * 201}},
        {"tags": {"a": {"b": "c"}}},
    ],
)
def test_bad_facts_are_refused_by_name(any_server, facts):
    response = any_server.http.post("/explain", json={"model": "credit", "row": APPLICANT, **facts})
    assert problem(response, 422)["errors"][0]["field"].startswith(next(iter(facts)))


@pytest.mark.parametrize("as_job", [False, True])
def test_a_file_says_what_was_decided(server, ruled, as_job):
    example = credit()
    rows = example.rows[:5].assign(
        result=["Adverse", None, "maybe", None, None],
        at=["2025-03-01T01:30:00+02:00", "2025-03-01", None, None, None],
        channel=["web", None, "web", "web", "web"],
        sex="f",
        score=example.model.predict_proba(example.rows[:5])[:, 0] + [0, np.nan, 0, 0.1, 0],
    )
    query = {
        "model": ruled,
        "outcome_column": "result",
        "decided_at_column": "at",
        "tag_columns": ["channel", "home"],
        "protected_columns": "sex",
        "expected_prediction_column": "score",
        "expected_prediction_scale": "probability",
    }
    send = {
        "content": rows.to_csv(index=False, sep=";", decimal=","),
        "headers": ASYNC if as_job else {},
    }
    response = server.http.post("/explain/batch", params=query, **send)
    results = ok(finished(server, response) if as_job else response)["results"]
    assert [each.get("error", {}).get("code") for each in results[3:]] == [
        "prediction_mismatch",
        None,
    ]
    assert results[2]["error"]["errors"][0]["field"] == "outcome"
    assert (results[0]["outcome"], results[0]["decided_at"]) == (
        "adverse",
        "2025-02-28T23:30:00.000Z",
    )
    assert results[1]["tags"] == {"home": rows.home.iloc[1]}
    assert ok(server.http.get(f"/explanations/{results[0]['id']}"))["protected"] == {"sex": "f"}
    for column in ("Debt", "at", "result", "score"):
        exposed = server.http.post(
            "/explain/batch", params={**query, "protected_columns": column}, **send
        )
        assert "other roles" in problem(exposed, 422)["detail"]


def test_the_client_sends_facts_as_lists_or_columns(any_server):
    rows = credit().rows[:2].assign(shop=[7, 8], at=pd.to_datetime(["2025-01-01", "2025-01-02"]))
    with client_of(any_server) as client:
        for more in ({"decided_at_column": "at"}, {"decided_at": rows["at"]}):
            frame = client.explain_batch("credit", rows, tag_columns=["shop"], **more).to_frame()
            assert frame.tags.tolist() == ['{"shop":"7"}', '{"shop":"8"}']
            assert frame.decided_at.dt.day.tolist() == [1, 2]


def test_repeats_are_marked_in_rows_batches_and_jobs(server, ruled):
    one, two, other = fresh("d"), fresh("d"), {**APPLICANT, "debt": 0}
    first = server.explain(ruled, APPLICANT, decision_id=one)
    assert server.explain("credit", APPLICANT, decision_id=one)["repeat_of"] is None
    assert server.explain(ruled, other, derived_from=first["id"])["repeat_of"] is None
    same = server.explain(ruled, APPLICANT, decision_id=one, scale="probability", target="good")
    assert (same["repeat_of"], same["warnings"]) == (first["id"], first["warnings"])

    def differs(result):
        return "repeat_score_differs" in [each["code"] for each in result["warnings"]]

    for size, headers in ((3, {}), (3, ASYNC), (502, {})):
        ids = [two := fresh("d"), *[None] * (size - 3), two, one]
        body = {"model": ruled, "rows": [APPLICANT] * (size - 1) + [other], "decision_id": ids}
        response = server.http.post("/explain/batch", json=body, headers=headers)
        batch = ok(finished(server, response) if headers else response)
        new, *_, again, changed = batch["results"]
        assert [each["repeat_of"] for each in (new, again, changed)] == [
            None,
            new["id"],
            first["id"],
        ]
        assert (differs(again), differs(changed)) == (False, True)
        assert ok(server.http.get(f"/batches/{batch['id']}")) == batch
    assert ok(server.http.get("/audit/verify"))["ok"]
    page = Session(server).text("/console/records", decision_id=two)
    assert (page.count("As issued"), page.count(">Repeat<")) == (1, 1)


def test_exactly_one_record_is_the_first_across_replicas(server, ruled):
    with Server(server.data_dir, database_url=server.settings["database_url"]) as replica:
        decision = fresh("d")
        with ThreadPoolExecutor(8) as pool:
            answers = list(
                pool.map(
                    lambda each: each.explain(ruled, APPLICANT, decision_id=decision),
                    [server, replica] * 8,
                )
            )
    [first] = [each["id"] for each in answers if each["repeat_of"] is None]
    assert {each["repeat_of"] for each in answers} == {None, first}


def test_postgresql_finds_repeats_without_reading_other_records(tmp_path):
    def lookup():
        return [
            Record(new_id(), "explanation", "c", "m", 1, None, b"", b"", b"", os.urandom(16))
            for _ in range(16)
        ]

    rows_read = (
        "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables"
        " WHERE relname = 'records'"
    )
    with new_store("postgresql") as url, closing(Database(tmp_path, url)) as database:
        upgrade(database)
        with database.write() as connection:
            for _ in range(15):  # the statement is now prepared, with a plan for a tiny table
                insert_marking_repeats(connection, lookup())
            insert_records(connection, [each for _ in range(200) for each in lookup()])
            before = connection.exec_driver_sql(rows_read).scalar()
            insert_marking_repeats(connection, lookup())
            assert connection.exec_driver_sql(rows_read).scalar() == before


def test_search_by_content_in_every_format(server, ruled, tmp_path):
    example, run = credit(), fresh("run")
    rows = example.rows[:60]
    with client_of(server) as client:
        tags = [{"run": run, "half": n % 2} for n in range(60)]
        results = client.explain_batch(ruled, rows, tags=tags, reasons=1).results
        adverse = example.model.predict_proba(rows)[:, 0] >= 0.35
        for filters, wanted in [
            ({"outcome": "adverse"}, adverse),
            ({"outcome": "favourable", "version": "default"}, ~adverse),
            ({"reason": "R02"}, [any(r.code == "R02" for r in each.reasons) for each in results]),
            ({"warning": "outside_background_range"}, [bool(each.warnings) for each in results]),
            ({"tags": {"run": run, "half": 1}, "version": 1}, np.arange(60) % 2),
        ]:
            ids = [each.id for each, fits in zip(results, wanted, strict=True) if fits][::-1]
            assert 0 < len(ids) < 60
            filters = {"model": ruled, "tags": {"run": run}, **filters}
            page = client.search(limit=len(ids) - 1, **filters)
            rest = client.search(cursor=page.next_cursor, **filters)
            assert [each.id for each in page.items + rest.items] == ids
            for name, read in (("a.csv", pd.read_csv), ("a.parquet", pd.read_parquet)):
                client.save_records(tmp_path / name, **filters)
                assert read(tmp_path / name).id.tolist() == ids
        client.save_records(tmp_path / "a.csv", model=ruled, version=2)
        assert pd.read_csv(tmp_path / "a.csv").empty
    response = server.http.get(f"/explanations?tag=run:{run}&limit=1", headers={"Accept": PARQUET})
    [line] = pd.read_parquet(io.BytesIO(response.content)).to_dict("records")
    assert line["phi_debt"] == results[-1].phi["debt"]
    assert response.headers["Next-Cursor"] == line["id"] == results[-1].id


def test_each_line_of_a_search_has_its_own_records_labels(server, ruled):
    run, inline = fresh("run"), {"description": "One", "rows": [APPLICANT]}
    asked = [{}, {"scale": "probability"}, {"background": inline}]
    answers = [server.explain(ruled, APPLICANT, tags={"run": run}, **each) for each in asked]
    response = server.http.get(f"/explanations?tag=run:{run}", headers={"Accept": PARQUET})
    lines = pd.read_parquet(io.BytesIO(response.content))[::-1]
    labels = [(each["output"]["scale"], each["background"]["rows"]) for each in answers]
    assert len(set(labels)) == 3
    assert list(zip(lines.scale, lines.background_rows, strict=True)) == labels
    assert [*map(json.loads, lines["values"])] == [each["values"] for each in answers]


def test_a_page_reads_a_bounded_number_of_records(any_server, tmp_path):
    name = register(any_server).name
    wanted = any_server.explain(name, APPLICANT, outcome="adverse")["id"]
    with client_of(any_server) as client:
        for _ in range(2):
            client.explain_batch(name, [APPLICANT] * (MOST_RECORDS_READ // 2 + 1))
        page = client.search(model=name, outcome="adverse")
        assert not page.items
        assert page.next_cursor
        assert [each.id for each in client.records(model=name, outcome="adverse")] == [wanted]
        client.save_records(tmp_path / "a.csv", model=name, outcome="adverse")
    assert pd.read_csv(tmp_path / "a.csv").id.tolist() == [wanted]


def test_reasons_are_true_of_the_row():
    example = credit()

    def entry(code, **variants):
        return {"code": code, "text": code, **variants}

    codes = {
        "salary": entry("S", above=entry("S+"), below=entry("S-"), missing=entry("S?")),
        "bonus": entry("B"),
        "debt": entry("D", above={"code": "D", "text": "D, above"}),
        "home": entry("H", categories={"rent": entry("RENT")}),
    }
    table = as_table(example.background)
    model = build_model(example.model, table)
    engine = Engine(model, build_background(table, model.signature.features), {})
    rows = example.rows[:40].copy()
    rows.iloc[::5, 0] = np.nan
    typical = dict(zip(rows, engine.background.typical, strict=True))
    seen, always = set(), ["RENT", "B", "S?"]
    for adverse, sign in (("good", 1), ("bad", -1)):
        catalogue = ReasonCatalogue(adverse_class=adverse, codes=codes, always_list=always)
        plan = engine.plan(Options(reasons=1), catalogue)
        listed = engine.explain(plan, engine.parser.parse_any(rows)).reasons
        for at, row in enumerate(rows.itertuples()):
            phi, _ = brute_force(
                example.model.decision_function, rows[at : at + 1], example.background
            )
            salary = (
                "S?" if np.isnan(row.salary) else "S+" if row.salary > typical["salary"] else "S-"
            )
            home = "RENT" if row.home == "rent" else "H"
            true = [
                (salary, salary),
                ("B", "No value was provided for bonus" if np.isnan(row.bonus) else "B"),
                ("D", "D, above" if row.debt > typical["debt"] else "D"),
                (home, home),
            ]
            ranked = [true[i] for i in np.argsort(-sign * phi) if sign * phi[i] > 1e-9]
            expected = ranked[:1] + [each for each in ranked[1:] if each[0] in always]
            assert [(each["code"], each["text"]) for each in listed[at]] == expected
            seen |= {text for _, text in expected}
    assert seen >= {"S?", "S+", "S-", "RENT", "D, above", "No value was provided for bonus"}


@pytest.mark.parametrize(
    ("player", "variant"),
    [
        ("home", {"above": {"code": "X", "text": "x"}}),
        ("home", {"categories": {"rnet": {"code": "X", "text": "x"}}}),
        ("debt", {"missing": {"code": "R01", "text": "x"}}),
    ],
)
def test_a_variant_that_cannot_be_true_is_refused(any_server, player, variant):
    codes = {**CATALOGUE["codes"], player: {**CATALOGUE["codes"][player], **variant}}
    response = any_server.http.put(
        "/models/coded/versions/1/reasons", json={**CATALOGUE, "codes": codes}
    )
    assert player in problem(response, 422)["errors"][0]["field"]


def test_a_catalogue_without_variants_keeps_its_hash():
    text = json.dumps(CATALOGUE, sort_keys=True, separators=(",", ":"))
    assert content_hash(ReasonCatalogue(**CATALOGUE)) == sha256(text.encode()).hexdigest()


def test_pages_say_the_outcome_and_which_way_reasons_push(server, ruled):
    session = Session(server)
    for row, outcome, heading in (
        (APPLICANT, "adverse", "Reasons for the adverse outcome"),
        (
            {**APPLICANT, "salary": 70000, "debt": 100},
            "favourable",
            "What counted against this case",
        ),
    ):
        record = server.explain(ruled, row, reasons=2)["id"]
        for part in ("", "/report"):
            page = session.text(f"/console/explanations/{record}{part}")
            assert all(each in page for each in (f"Outcome: {outcome}.", "cutoff is 35%", heading))


def test_no_optional_field_has_a_default_that_generators_take_for_required(any_server):
    schemas = ok(any_server.http.get("/openapi.json"))["components"]["schemas"]
    fields = [field for each in schemas.values() for field in each.get("properties", {}).values()]
    assert not [field for field in fields if "default" in field]
