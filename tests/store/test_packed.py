"""The packed form of a row's record: its size, what it keeps, and what it leaves to a file."""

import json
import zipfile

import pytest
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge
from sqlalchemy import delete, insert, select, text

import whyphi
from tests.audit.test_bundles import check, export
from tests.support.examples import APPLICANT
from tests.support.server import ADMIN_KEY, Server, ok, problem
from whyphi.records.record import PayloadReader, unpack
from whyphi.store.tables import blobs, records

SIZE = {
    "sqlite": "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size",
    "postgresql": "SELECT pg_total_relation_size('records') + pg_total_relation_size('seals')",
}


def shared_digest(server, record_id):
    with server.sql() as store:
        payload = store.scalar(select(records.c.payload).filter_by(id=record_id))
    return unpack(payload).shared.hex()


def test_a_record_of_ten_features_takes_a_kilobyte_with_its_indexes(database_url, tmp_path):
    table, target = load_diabetes(return_X_y=True, as_frame=True)
    count, batch = 30_000, 10_000

    def size():
        ok(server.http.get("/audit/checkpoint"))
        with server.sql() as store:
            return store.scalar(text(SIZE[store.dialect.name]))

    with Server(tmp_path / "data", database_url=database_url) as server:
        with whyphi.Client(server.url, ADMIN_KEY) as client:
            client.register("diabetes", Ridge().fit(table, target), table, description="Patients")
        before, caller = size(), server.client_as("explainer")
        rows = table.sample(batch, replace=True, random_state=0).to_numpy().tolist()
        for start in range(0, count, batch):
            ids = {
                f"{kind}_id": [f"{kind}-{number}" for number in range(start, start + batch)]
                for kind in ("decision", "subject")
            }
            ok(caller.post("/explain/batch", json={"model": "diabetes", "rows": rows, **ids}))
        print((size() - before) / count)
        assert (size() - before) / count <= 1000


@pytest.mark.parametrize(
    "row",
    [
        APPLICANT,
        {"home": "rent", "debt": 14000.0, "bonus": -0.0, "salary": 21000},
        [21000.0, 2**63 + 1, True, "own"],
    ],
)
def test_a_record_keeps_its_request_as_it_was_sent(any_server, row):
    request = {
        "model": "coded",
        "row": row,
        "reasons": 2,
        "decision_id": f"as sent {row}",
        "subject_id": "someone",
        "outcome": "favourable",
        "decided_at": "2026-03-02T10:00:00.000Z",
        "tags": {"channel": 'a "b"'},
    }
    answer = ok(any_server.http.post("/explain", json=request))
    record = ok(any_server.http.get(f"/explanations/{answer['id']}"))
    assert json.dumps(record["request"], sort_keys=True) == json.dumps(request, sort_keys=True)
    assert record.items() >= answer.items()
    found = ok(any_server.http.get("/explanations", params={"tag": 'channel:a "b"'}))["items"]
    assert found[0] == record


def test_the_shared_file_says_nothing_of_a_row_or_of_its_options(any_server):
    def digest(row, rows, **more):
        background = {"description": f"Near {row}", "rows": rows}
        answer = any_server.explain("grades", row, background=background, **more)
        return shared_digest(any_server, answer["id"])

    other = {"salary": 90000, "bonus": 5000, "debt": 10, "home": "own"}
    more = {"seed": 7, "max_evaluations": 12345, "target": "fair", "subject_id": "someone"}
    assert digest(APPLICANT, [other]) == digest(other, [APPLICANT, other], **more)


def test_an_altered_or_lost_shared_file_is_found_and_the_next_commit_restores_it(server):
    caller = server.client_as("explainer")  # so that no other test's records name this file
    body = {"model": "credit", "row": APPLICANT}
    record_id = ok(caller.post("/explain", json=body))["id"]
    its = blobs.c.sha256 == shared_digest(server, record_id)
    with server.sql() as store:
        [row] = store.execute(delete(blobs).where(its).returning(blobs)).mappings()
        store.execute(insert(blobs), {**row, "data": row["data"].replace(b"salary", b"income")})
    for _ in ("altered", "lost"):
        findings = ok(server.http.get("/audit/verify"))["findings"]
        assert [(each["kind"], each["record_id"]) for each in findings] == [("edited", record_id)]
        problem(server.http.get(f"/explanations/{record_id}"), 503, "file_damaged")
        with server.sql() as store:
            store.execute(delete(blobs).where(its))
    ok(caller.post("/explain", json=body))
    assert ok(server.http.get("/audit/verify"))["ok"]


def test_a_bundles_readable_payload_and_shared_file_are_bound_to_the_seal(any_server, tmp_path):
    answer = any_server.explain("credit", APPLICANT, decision_id="bound to the seal")
    members = export(any_server, tmp_path / "b.zip", decision_id="bound to the seal")
    assert json.loads(json.loads(members["records.jsonl"])["payload"])["answer"] == answer
    renamed = {name: data.replace(b"salary", b"income") for name, data in members.items()}
    [shared] = (name for name in members if name.startswith("shared/"))
    for changed in (["records.jsonl"], ["records.jsonl", shared]):
        with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
            for name, data in members.items():
                archive.writestr(name, renamed[name] if name in changed else data)
        findings = check(any_server, tmp_path / "b.zip").findings
        assert ("edited", answer["id"]) in [(each.kind, each.record_id) for each in findings]


def test_stored_bytes_keep_their_meaning():
    """Each field of the array has a value of its own, so that a change of their order shows."""
    shared = (
        b'{"caller":{"id":"k"},"is_batch":true,"model":{"name":"m"},"background":null,'
        b'"scale":"raw","unit":"u","features":["a","b"],"engineered":["e"],"players":["p"],'
        b'"catalogue_revision":2,"decision_revision":3,"cutoff":0.5,"decision_output":{"x":1},'
        b'"provenance":{"package_sha256":"f"}}'
    )
    payload = bytes.fromhex(
        "dc0025c420a4724cd20e134af6217f6b8ce4ac86f30f4bdd66ef5d59254d784b03ddb7efafc40d7b226d6f64"
        "656c223a226d227d09a164a173a16608a76164766572736591a177a66b65726e656cc2c3a174cb3ff0000000"
        "000000cb3fd0000000000000cb4000000000000000cb40080000000000009201a178c408000000000000f0bf"
        "81a174a13191a172cb401000000000000005a66f626a656374c4095b5b302c312e355d5d81a170a132a47468"
        "656eaa6661766f757261626c6581a576616c756506a16f07c408000000000000c03fa56b6e6f776e910a91a1"
        "7181a46e616d65c0c0"
    )
    content = PayloadReader(lambda _: shared).content(
        "019b0000-0000-7000-8000-000000000001", payload
    )
    assert content == {
        "answer": {
            "id": "019b0000-0000-7000-8000-000000000001",
            "created_at": "2025-12-08T22:05:58.656Z",
            "model": {"name": "m"},
            "background": {"name": None},
            "output": {"scale": "raw", "unit": "u", "target": "t"},
            "explainer": {
                "type": "kernel",
                "exact": False,
                "evaluations": 8,
                "seed": 7,
                "converged": True,
                "structure": "known",
            },
            "prediction": 1.0,
            "probability": 0.25,
            "base_value": 2.0,
            "values": {"a": 1, "b": "x"},
            "engineered": {"e": 10},
            "phi": {"p": -1.0},
            "sampling_error": {"p": 0.125},
            "additivity_error": 3.0,
            "reasons": ["r"],
            "warnings": ["w"],
            "interactions": {"index": "SII", "pairs": ["q"]},
            "outcome": "adverse",
            "cutoff": 0.5,
            "decision_score": 4.0,
            "decision_output": {"x": 1},
            "decision_revision": 3,
            "decided_at": "then",
            "tags": {"t": "1"},
            "repeat_of": "o",
            "line": 5,
            "catalogue_revision": 2,
            "decision_id": "d",
            "subject_id": "s",
            "derived_from": "f",
        },
        "request": {
            "model": "m",
            "row": {"a": 1.5, "b": "x"},
            "decision_id": "d",
            "subject_id": "s",
            "expected_prediction": {"value": 6},
            "derived_from": "f",
            "outcome": "favourable",
            "decided_at": "then",
            "tags": {"t": "1"},
        },
        "caller": {"id": "k"},
        "batch_id": "019b0000-0000-7000-8000-000000000000",
        "provenance": {"package_sha256": "f", "max_evaluations": 9},
        "protected": {"p": "2"},
    }
