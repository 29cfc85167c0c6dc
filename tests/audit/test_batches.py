"""Answers that are read back from their records."""

import io

import pandas as pd
import pyarrow.parquet as pq
from sklearn.linear_model import LogisticRegression

from tests.support.server import ok
from whyphi.models.package import pack
from whyphi.records.batches import render_batch
from whyphi.records.issuing import RequestMetadata
from whyphi.schemas.flat import by_column
from whyphi.tables.table import as_table

PARQUET = {"Accept": "application/vnd.apache.parquet"}


def test_names_and_ids_that_look_like_a_records_own_keys(any_server):
    table = pd.DataFrame({"decision_id": [0.0, 1, 2, 3], "request": [1.0, 0, 1, 0]})
    package = pack(LogisticRegression().fit(table, [3, 3, 7, 7]), as_table(table))
    ok(any_server.register("lookalike", package, table), 201)
    ids = ['","request":{', '"decision_id":', 'a"decision_id']
    rows = [{"request": {"a": 1, "request": {}}}, [1, 2], [2, 1]]
    body = {"model": "lookalike", "rows": rows, "decision_id": ids, "subject_id": ids}
    batch = ok(any_server.http.post("/explain/batch", json=body))
    assert ok(any_server.http.get(f"/batches/{batch['id']}")) == batch
    assert ok(any_server.http.get("/audit/verify"))["ok"]
    data = any_server.http.get(f"/batches/{batch['id']}", headers=PARQUET).content
    columns = pq.ParquetFile(io.BytesIO(data)).read(use_threads=False).to_pydict()
    assert (columns["target"], columns["decision_id"]) == ([None, 7, 7], ids)


def test_parquet_leaves_before_the_last_row_is_read():
    background = {"name": "all", "description": "x" * 2000, "rows": 1, "summary": None}
    model = {"name": "m", "version": 1}
    batch_id = "019b0000-0000-7000-8000-000000000000"
    heading = RequestMetadata(
        batch_id, True, {}, {}, model, background, "raw", "", "tree", ("a",), None, {}
    )
    erased = {"error": {"code": "erased", "detail": ""}}
    pieces = iter([by_column([erased] * 1000, ["a"])] * 12)
    rendered = render_batch(heading, pieces, "parquet")
    start = b""
    while len(start) < 100:
        start += next(rendered)
    assert next(pieces, None), "one piece is taken here, and so is not in the file"
    file = pq.ParquetFile(io.BytesIO(start + b"".join(rendered)))
    assert file.read(use_threads=False)["error_code"].to_pylist() == ["erased"] * 11_000
