"""No person's row may vanish from a batch file, or appear in it."""

import io
import json
import uuid

import pandas as pd
import pytest
from sklearn.tree import DecisionTreeRegressor
from skops.io import dumps

from tests.support.examples import APPLICANT, credit
from tests.support.server import ok

UNTIDY = """\
Applicants

salary,bonus,debt,home,note
,-,-,-,
21000,,14000.5,rent,"two
lines"

salary,bonus,debt,home,note
,,,,
52000,900,100,own,
,,,,
,,,,
"""
SKIPPED = "1 (title), 2 (blank), 7 (blank), 8 (repeated_header), 11 to 12 (no_values)"


def post(server, content, headers=None, **query):
    query = {"model": "credit", **query}
    return server.http.post("/explain/batch", content=content, params=query, headers=headers)


def codes(batch):
    return [result.get("error", {}).get("code") for result in batch["results"]]


@pytest.mark.parametrize("as_job", [False, True])
def test_every_line_is_accounted_for_whenever_the_answer_is_read(server, as_job):
    headers = {"Idempotency-Key": str(uuid.uuid4())}
    if as_job:
        job = ok(post(server, UNTIDY, {**headers, "Prefer": "respond-async"}), 202)
        batch = ok(server.http.get(f"/jobs/{job['id']}?wait=60"))["result"]
    else:
        batch = ok(post(server, UNTIDY, headers))
    assert [result["line"] for result in batch["results"]] == [4, 5, 9, 10]
    assert codes(batch) == ["unknown_category", None, "missing_value", None]
    assert batch["results"][1]["phi"] == pytest.approx(server.explain("credit", APPLICANT)["phi"])
    assert batch["skipped_lines"]["count"] == 6
    assert batch["skipped_lines"]["ranges"][-1] == {"first": 11, "last": 12, "reason": "no_values"}
    assert ok(post(server, UNTIDY, headers)) == batch
    assert ok(server.http.get(f"/batches/{batch['id']}")) == batch

    for media_type, read in (("text/csv", pd.read_csv), ("application/parquet", pd.read_parquet)):
        response = server.http.get(f"/batches/{batch['id']}", headers={"Accept": media_type})
        table = read(io.BytesIO(response.content))
        assert (table.line.tolist(), table.line.dtype) == ([4, 5, 9, 10], "int64")
        assert table.skipped_lines.dropna().tolist() == [SKIPPED]

    path = f"/explanations/{batch['results'][1]['id']}"
    record = ok(server.http.get(path))
    assert (record["line"], "line" in record["request"]) == (5, False)
    assert ok(server.http.post(f"{path}/replay"))["outcome"] == "match"


def test_a_long_job_keeps_its_lines_and_bounds_its_list_of_skipped_ones(any_server):
    content = (json.dumps(APPLICANT) + "\n\n") * 2100
    job = ok(post(any_server, content, {"Prefer": "respond-async"}), 202)
    assert ok(any_server.http.get(f"/jobs/{job['id']}?wait=60"))["status"] == "succeeded"
    response = any_server.http.get(f"/jobs/{job['id']}/result", headers={"Accept": "text/csv"})
    table = pd.read_csv(io.BytesIO(response.content))
    assert table.line.tolist() == list(range(1, 4200, 2))
    [skipped] = table.skipped_lines.dropna()
    assert skipped.endswith("200 (blank) and 2,000 more")


def test_a_row_of_gaps_is_explained_only_if_it_has_an_id(any_server):
    model = "gaps-" + uuid.uuid4().hex

    rows = credit().rows[["salary", "bonus"]]
    ok(any_server.register(model, dumps(DecisionTreeRegressor().fit(rows, rows.salary)), rows), 201)
    content = "case,salary,bonus\n-,-,-\nc1,,\n,NA,NA\nc2,5,\n"
    assert codes(ok(post(any_server, content, model=model))) == ["empty_row"] * 3 + [None]
    batch = ok(post(any_server, content, model=model, decision_id_column="case"))
    assert codes(batch) == ["empty_row", None, "empty_row", None]

    parquet = pd.DataFrame({"salary": [1.0, None], "bonus": [None, None]}).to_parquet()
    batch = ok(post(any_server, parquet, model=model))
    assert codes(batch) == [None, "empty_row"]
    assert batch["skipped_lines"] is batch["results"][0]["line"] is None


def test_a_background_says_which_lines_were_skipped(any_server):
    header, rows = credit().background.to_csv(index=False).split("\n", 1)
    content = f"Applicants\n{header}\n,-,-,-\n{rows}".encode()
    version = ok(any_server.register(f"untidy-{uuid.uuid4()}", credit().file, content), 201)
    [background] = version["backgrounds"]
    assert (background["rows"], background["skipped_lines"]["count"]) == (30, 2)
    warnings = {each["code"]: each["message"] for each in version["warnings"]}
    assert "1 (title), 3 (no_values)" in warnings["lines_skipped"]
