import io
import uuid

import numpy as np
import pandas as pd
import pytest

from tests.support.examples import APPLICANT, credit, grades, neighbours, register
from tests.support.server import ok, problem
from whyphi.schemas.explanations import BatchExplanation, RowResult


def post(server, rows, headers=None, **body):
    body = {"model": "credit", "rows": rows, **body}
    return server.http.post("/explain/batch", json=body, headers=headers)


def test_rows_are_as_they_would_be_alone_and_a_bad_one_costs_only_itself(server):
    rows = [credit().row(0), {**APPLICANT, "home": "tent"}, "nonsense", credit().row(1)]
    batch = ok(post(server, rows, decision_id=["a", None, None, 7]))
    BatchExplanation(**batch)
    first, unknown, nonsense, last = batch["results"]
    assert first.keys() == RowResult.model_fields.keys()
    assert (unknown["error"]["code"], nonsense["error"]["status"]) == ("unknown_category", 422)
    for result, row in ((first, rows[0]), (last, rows[3])):
        assert result["phi"] == pytest.approx(server.explain("credit", row)["phi"], abs=1e-12)
        record = ok(server.http.get(f"/explanations/{result['id']}"))
        assert (record["phi"], record["request"]["row"]) == (result["phi"], row)
        assert record["batch_id"] == batch["id"]
    assert last["decision_id"] == "7"
    mean = {name: (abs(first["phi"][name]) + abs(last["phi"][name])) / 2 for name in APPLICANT}
    assert batch["importance"] == pytest.approx(mean)
    assert list(batch["importance"]) == sorted(mean, key=mean.get, reverse=True)
    assert batch["importance_error"] is None


def test_a_player_may_have_a_name_that_json_escapes(any_server):
    name = 'all "pay" \\ income'
    register(any_server, "quoted", credit(), groups={name: ["salary", "bonus"]})
    [result] = ok(post(any_server, [APPLICANT], model="quoted"))["results"]
    assert name in result["phi"]
    assert result["phi"] == pytest.approx(any_server.explain("quoted", APPLICANT)["phi"])


def test_a_batch_of_only_bad_rows(any_server):
    batch = ok(post(any_server, [[1], {}], reasons=2))
    assert [next(iter(result)) for result in batch["results"]] == ["error", "error"]
    assert batch["importance"] is None


def test_an_estimate_is_the_same_in_any_position(any_server):
    rows = [neighbours().row(index) for index in (0, 1, 2, 0)]
    batch = ok(post(any_server, rows, model="neighbours", max_evaluations=3000))
    alone = any_server.explain("neighbours", rows[1], max_evaluations=3000)
    results = batch["results"]
    assert (results[1]["phi"], results[1]["seed"]) == (alone["phi"], alone["explainer"]["seed"])
    assert results[0]["phi"] == results[3]["phi"]
    errors = np.array([result["sampling_error"]["f0"] for result in results[:3]])
    # The repeated row has the same error twice, which doesn't average out.
    expected = np.linalg.norm(errors * [2, 1, 1]) / 4
    assert batch["importance_error"]["f0"] == pytest.approx(expected)
    assert batch["explainer"]["evaluations"] == sum(result["evaluations"] for result in results)


def test_rows_with_different_targets_have_importance_by_target(any_server):
    example = grades()
    register(any_server, "plain-grades", example)
    batch = ok(post(any_server, [example.row(i) for i in range(40)], model="plain-grades"))
    predicted = example.model.predict(example.rows[:40]).tolist()
    assert [result["target"] for result in batch["results"]] == predicted
    assert batch["importance"] is batch["output"]["target"] is None
    assert batch["importance_by_target"].keys() == {"bad", "fair", "good"}


def test_a_large_batch_is_repeated_whole(server):
    rows = [credit().row(index % 300) for index in range(1203)]
    rows[700] = {}
    key = {"Idempotency-Key": str(uuid.uuid4())}
    first = ok(post(server, rows, key))
    assert len({result["id"] for result in first["results"] if "id" in result}) == 1202
    assert ok(post(server, rows, key)) == first
    assert ok(server.http.get(f"/batches/{first['id']}")) == first
    problem(post(server, rows[1:], key), 409, "idempotency_key_reused")


def test_each_row_has_its_own_expected_prediction(any_server):
    actual = any_server.explain("credit", APPLICANT)["prediction"]
    expected = [{"value": value, "scale": "raw"} for value in (actual, actual + 0.01)]
    results = ok(post(any_server, [APPLICANT] * 3, expected_prediction=[*expected, None]))[
        "results"
    ]
    codes = [result.get("error", {}).get("code") for result in results]
    assert codes == [None, "prediction_mismatch", None]
    refused = problem(post(any_server, [APPLICANT] * 3, expected_prediction=expected), 422)
    assert "2 entries for 3 rows" in refused["detail"]


FORMATS = {
    "text/csv": (lambda table: table.to_csv(index=False, sep=";", decimal=","), pd.read_csv),
    "application/x-ndjson": (
        lambda table: table.to_json(orient="records", lines=True),
        lambda file: pd.read_json(file, lines=True, precise_float=True),
    ),
    "application/vnd.apache.parquet": (lambda table: table.to_parquet(), pd.read_parquet),
}


@pytest.mark.parametrize("media_type", FORMATS)
def test_files_go_in_and_come_out_with_their_labels(any_server, media_type):
    write, read = FORMATS[media_type]
    table = credit().rows[:5].reset_index(drop=True)
    table = table.assign(case=[f"case-{uuid.uuid4()}" for _ in range(5)], note="ignored")
    response = any_server.http.post(
        "/explain/batch",
        content=write(table),
        params={"model": "credit", "target": "bad", "reasons": 1, "decision_id_column": "case"},
        headers={"Content-Type": media_type, "Accept": media_type},
    )
    assert response.headers["content-type"].startswith(media_type), response.text
    answer = read(io.BytesIO(response.content))
    expected = ok(post(any_server, [credit().row(i) for i in range(5)], target="bad"))["results"]
    assert answer.phi_debt.tolist() == pytest.approx([each["phi"]["debt"] for each in expected])
    assert answer.decision_id.tolist() == table.case.tolist()
    labels = ["model", "version", "background_description", "scale", "target", "explainer"]
    assert answer[labels].iloc[4].tolist() == ["credit", 1, "Test rows", "raw", "bad", "tree"]


@pytest.mark.parametrize(
    ("content", "query", "words"),
    [
        ("salary,bonus,debt,home\n", {"model": "credit"}, "no rows"),
        ("salary,bonus,home\n1,2,own\n", {"model": "credit"}, "debt"),
        ("salary,bonus,debt,home\n1,2,3,own\n", {}, "model"),
        ("salary,bonus,debt,home\n1,2,3,own\n", {"model": "credit", "sed": 1}, "'seed'"),
    ],
)
def test_a_bad_file_names_the_cause(any_server, content, query, words):
    headers = {"Content-Type": "text/csv"}
    response = any_server.http.post(
        "/explain/batch", content=content, params=query, headers=headers
    )
    assert words in problem(response, 422)["detail"]
