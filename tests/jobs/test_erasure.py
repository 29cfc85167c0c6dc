"""Erasure reaches jobs, open or ended, and leaves none of a subject's bytes in the store."""

import struct
import uuid

import numpy as np

from tests.jobs.support import ASYNC, against, finish, look, reach, records_of, row, slow, start
from tests.support.server import ok, problem
from whyphi.jobs.pieces import Piece
from whyphi.records.issuing import Chunk
from whyphi.schemas.signature import Feature
from whyphi.tables.parser import RowParser


def traces(server, subject, value):
    spellings = (subject.encode(), repr(value).encode(), struct.pack("<d", value))
    return [spelling for spelling in spellings if server.holds_bytes(spelling)]


def test_erasing_the_subject_of_an_open_job_ends_it(pool):
    subject, value, background = str(uuid.uuid4()), 0.7315928461, against(2000)
    background["rows"][0][0] = 0.9182736455
    job = start(pool.http, slow(row=row(f3=value), subject_id=subject, background=background))
    reach(pool.http, job)
    assert len(traces(pool, subject, value)) == 3
    hold = ok(pool.http.post("/holds", json={"reason": "A claim", "subject_id": subject}), 201)
    problem(pool.http.delete(f"/subjects/{subject}"), 409, "legal_hold")
    assert look(pool.http, job)["status"] == "running"
    ok(pool.http.delete(f"/holds/{hold['id']}"), 204)
    assert ok(pool.http.delete(f"/subjects/{subject}"))["erased"] == 1
    assert finish(pool.http, job, "cancelled")["error"]["code"] == "erased"
    assert not traces(pool, subject, value)
    assert not pool.holds_bytes(b"0.9182736455")
    assert ok(pool.http.get("/audit/verify"))["ok"]


def test_erasing_a_subject_of_an_open_batch_spares_the_others(pool):
    subject, value, others = str(uuid.uuid4()), 0.5566778812, str(uuid.uuid4())
    rows = [row(0, f3=value), row(1), row(2), row(3, f3=value), row(4)]
    body = {"model": "slow", "explainer": "exact", "background": against(30), "rows": rows}
    job = start(pool.http, {**body, "subject_id": [subject, others, others, subject, others]})
    reach(pool.http, job, share=0.2)
    assert ok(pool.http.delete(f"/subjects/{subject}"))["erased"] == 2
    assert not traces(pool, subject, value)
    results = finish(pool.http, job)["result"]["results"]
    assert [results[index]["error"]["code"] for index in (0, 3)] == ["erased", "erased"]
    assert not traces(pool, subject, value)
    kept = records_of(pool.http, subject_id=others)
    assert {each["id"] for each in kept} == {results[index]["id"] for index in (1, 2, 4)}
    for record in kept:
        pool.check_equals_tree(record, background=against(30))
    whole = ok(pool.http.get(f"/explanations/{kept[0]['id']}"))
    assert whole["request"]["background"]["rows"] == against(30)["rows"]
    assert ok(pool.http.get("/audit/verify"))["ok"]


def test_erasing_a_record_reaches_its_result_its_replay_and_what_derives_from_it(pool):
    value = 0.1928374655
    job = finish(pool.http, start(pool.http, slow(row=row(f3=value), background=against(40))))
    record_id = job["result"]["id"]
    derived = start(pool.http, slow(1, derived_from=record_id, background=against(2000)))
    replay = ok(pool.http.post(f"/explanations/{record_id}/replay", headers=ASYNC), 202)
    assert ok(pool.http.delete(f"/explanations/{record_id}"))["erased"] == 2
    assert not traces(pool, "no subject", value)
    for each, status in ((job, "succeeded"), (derived, "cancelled"), (replay, "cancelled")):
        seen = finish(pool.http, each, status)
        assert (seen["result"], seen["error"]["code"]) == (None, "erased")
    problem(pool.http.get(f"/jobs/{job['id']}/result"), 404, "erased")


def test_a_piece_loses_an_erased_rows_text_and_keeps_that_of_the_others():
    features = [Feature(name="amount"), Feature(name="note", type="text")]
    parser = RowParser(features, unseen=["of the background"])
    rng = np.random.default_rng(0)
    for _ in range(20):
        rows = [[-float(rng.integers(5)), f"note {rng.integers(8)}."] for _ in range(6)]
        erased = set(rng.choice(6, 2).tolist())
        piece = Piece(Chunk(parser.parse(rows), [{}] * 6, rows), {}, 1, [1], 1)
        data = piece.without(erased).to_bytes()
        parsed = Piece.from_bytes(data).chunk.parsed
        kept = [index for index in range(6) if index not in erased]
        cells = parser.cells(parsed.rows._replace(values=parsed.rows.values[kept]))
        assert cells == [rows[index] for index in kept]
        assert parsed.errors.keys() == erased
        assert parsed.rows.unseen[0] == "of the background"
        for note in {rows[index][1] for index in erased} - {rows[index][1] for index in kept}:
            assert note.encode() not in data
