import hashlib
import json
import pickle

import pytest
import skops.io
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from tests.support.examples import APPLICANT, credit, grades, register
from tests.support.oracle import brute_force
from tests.support.server import Server, ok, problem


def codes(answer):
    return [warning["code"] for warning in answer["warnings"]]


def test_a_new_version_serves_only_once_its_alias_is_moved(server):
    file = credit().file
    first = ok(server.register("life", file, credit().background.assign(label="x")), 201)
    assert (first["version"], first["aliases"]) == (1, ["default"])
    assert first["sha256"] == hashlib.sha256(file).hexdigest()
    assert [feature["name"] for feature in first["features"]] == first["players"] == [*APPLICANT]
    assert first["classes"] == ["bad", "good"]
    used = {scale: choice["explainer"] for scale, choice in first["explainers"].items()}
    assert used == {"raw": "tree", "probability": "exact"}
    assert first["backgrounds"][0]["left_out_columns"] == ["label"]

    assert "default_not_moved" in codes(register(server, "life", grades()))
    old = server.explain("life", APPLICANT)
    assert old["model"]["version"] == 1
    assert server.explain("life", APPLICANT, version=2)["model"]["version"] == 2
    problem(server.http.delete("/models/life/versions/1"), 409, "version_has_alias")

    ok(server.http.put("/models/life/aliases/default", json={"version": 2}))
    assert server.explain("life", APPLICANT)["model"]["version"] == 2
    ok(server.http.delete("/models/life/versions/1"), 204)
    retired = server.http.post("/explain", json={"model": "life", "version": 1, "row": APPLICANT})
    problem(retired, 409, "version_retired")
    problem(server.http.put("/models/life/aliases/old", json={"version": 1}), 409)
    problem(server.http.put("/models/life/aliases/12", json={"version": 2}), 422)
    assert ok(server.http.post(f"/explanations/{old['id']}/replay"))["outcome"] == "match"

    listed = {model["name"]: model for model in ok(server.http.get("/models"))["items"]}
    assert listed["life"] == {"name": "life", "aliases": {"default": 2}, "versions": [1, 2]}
    assert ok(server.http.get("/models/life/versions/1"))["retired_at"] is not None
    assert ok(server.http.get("/models/life/versions/default"))["version"] == 2


def test_groups_and_a_second_weighted_background(server):
    example = credit()
    registered = register(server, "grouped", example, groups={"income": ["salary", "bonus"]})
    assert registered["players"] == ["income", "debt", "home"]
    others, weights = example.rows[:4], [1, 5, 2, 0]
    parts = {
        "background": others.assign(share=weights).to_parquet(),
        "spec": json.dumps({"name": "few", "description": "Four", "weight_column": "share"}),
    }
    ok(server.http.post("/models/grouped/versions/1/backgrounds", files=parts), 201)
    problem(server.http.post("/models/grouped/versions/1/backgrounds", files=parts), 409)

    answer = server.explain("grouped", APPLICANT, background="few")
    phi, _ = brute_force(
        example.model.decision_function,
        example.frame(APPLICANT),
        others,
        weights=weights,
        players=[[0, 1], [2], [3]],
    )
    assert list(answer["phi"].values()) == pytest.approx(phi, abs=1e-9)
    assert answer["background"]["description"] == "Four"
    assert server.explain("grouped", APPLICANT)["background"]["name"] == "default"


def test_a_background_category_that_the_model_has_not_seen_warns(any_server):
    homes = credit().rows[["home"]]
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge())
    file = skops.io.dumps(model.fit(homes, credit().rows.debt))
    assert codes(ok(any_server.register("homes", file, homes), 201)) == []
    strange = ok(any_server.register("boats", file, homes.replace("other", "boat")), 201)
    assert codes(strange) == ["unseen_category"]


def test_correlated_features_come_with_groups_to_paste(any_server):
    twinned = credit().rows.assign(bonus=credit().rows.salary / 10)
    answer = ok(
        any_server.register("twins", credit().file, twinned, {"summary": {"method": "median"}}), 201
    )
    assert "correlated_features" in codes(answer)
    groups = answer["suggested_groups"]
    assert list(groups.values()) == [["salary", "bonus"]]
    pasted = ok(any_server.register("twins", credit().file, twinned, groups=groups), 201)
    assert pasted["suggested_groups"] is None


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_file": lambda: pickle.dumps(credit().model)}, "whyphi register"),
        ({"model_file": lambda: credit().file[:900]}, ""),
        ({"model_file": lambda: None}, "`model`"),
        ({"rows": lambda: credit().background.drop(columns="debt")}, "debt"),
        ({"rows": lambda: credit().background[:0]}, "empty"),
        ({"groups": lambda: {"income": ["salery"]}}, "'salary'"),
        ({"grups": dict}, "'groups'"),
        ({"background": lambda: {"description": " "}}, "description"),
        ({"background": lambda: {"weight_column": "share"}}, "share"),
    ],
)
def test_a_refused_registration_leaves_nothing(any_server, change, words):
    arguments = {"model_file": credit().file, "rows": credit().background}
    arguments |= {key: make() for key, make in change.items()}
    assert words in problem(any_server.register("refused", **arguments), 422)["detail"]
    problem(any_server.http.get("/models/refused"), 404)


def test_a_malformed_upload_is_refused(any_server):
    post = any_server.http.post
    assert "multipart" in problem(post("/models", json={}), 422)["detail"]
    assert "spec" in problem(post("/models", files={"background": b"a"}), 422)["detail"]
    assert "'model'" in problem(post("/models", files={"modle": b"a"}), 422)["detail"]
    for kind in ("multipart/form-data", "multipart/form-data; boundary=x"):
        problem(post("/models", content=b"junk", headers={"Content-Type": kind}), 422)


def test_models_keys_and_records_survive_a_restart(tmp_path, database_url):
    with Server(tmp_path / "data", database_url=database_url, admin_key=None) as server:
        key_file = tmp_path / "data" / "admin.key"
        assert key_file.stat().st_mode & 0o077 == key_file.parent.stat().st_mode & 0o077 == 0
        server.http = server.client(key_file.read_text().strip())
        register(server, "credit", credit())
        backend = server.client_as("explainer")
        request = {
            "json": {"model": "credit", "row": APPLICANT},
            "headers": {"Idempotency-Key": "k"},
        }
        before = ok(backend.post("/explain", **request))
        sampled = server.explain("credit", APPLICANT, explainer="permutation", max_evaluations=300)

        server.restart()
        assert ok(backend.post("/explain", **request)) == before
        assert server.explain("credit", APPLICANT)["phi"] == before["phi"]
        for answer in (before, sampled):
            replayed = ok(server.http.post(f"/explanations/{answer['id']}/replay"))
            assert (replayed["outcome"], replayed["max_difference"]) == ("match", 0)
        assert ok(server.http.get("/audit/verify"))["ok"]
        assert key_file.read_text().strip() not in server.log_path.read_text()
