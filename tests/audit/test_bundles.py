import json
import uuid
import zipfile

import pytest

from tests.support.examples import APPLICANT, credit, neighbours
from tests.support.server import ok, problem
from whyphi.audit.bundle_check import verify_bundle
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.errors import InvalidInput


def export(server, path, **scope):
    response = server.client_as("auditor").post("/audit/export", json=scope)
    assert response.status_code == 200, response.text
    path.write_bytes(response.content)
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def check(server, path):
    key = bytes.fromhex(ok(server.http.get("/audit/checkpoint"))["public_key"])
    return verify_bundle(path, [key], ModelPolicy())


def issue_some(server):
    """Five records of one subject, and one of another."""
    subject = f"<b>{uuid.uuid4()}"
    first = server.explain("coded", APPLICANT, subject_id=subject, reasons=2)
    server.explain("neighbours", neighbours().row(0), subject_id=subject, max_evaluations=2000)
    inline = {"description": "A neighbour", "rows": [{**APPLICANT, "debt": 55555.25}]}
    server.explain("credit", APPLICANT, subject_id=subject, background=inline)
    rows = [credit().row(0), {**APPLICANT, "debt": 66666.25}, {}]
    body = {"model": "credit", "rows": rows, "subject_id": [subject, "stranger", subject]}
    ok(server.http.post("/explain/batch", json=body))
    return subject, first


def test_a_subjects_bundle_holds_nobody_elses_data(server, tmp_path):
    subject, _ = issue_some(server)
    members = export(server, tmp_path / "b.zip", subject_id=subject)
    everything = b"".join(members.values())
    for theirs in (b"stranger", b"66666.25", b"55555.25"):
        assert theirs not in everything
    knn, pipeline = (
        ok(server.http.get(f"/models/{name}/versions/1")) for name in ("neighbours", "credit")
    )
    assert [name for name in members if "files/" in name] == [f"files/{pipeline['package_sha256']}"]
    assert knn["package_sha256"] in json.loads(members["manifest.json"])["left_out"]
    assert b"&lt;b&gt;" in members["index.html"]
    assert b"<b>" not in members["index.html"]

    result = check(server, tmp_path / "b.zip")
    assert (result.ok, result.records, result.replayed) == (True, 5, {"unavailable": 4})
    assert all("left out" in replay.cause for replay in result.not_matched.values())

    members = export(server, tmp_path / "b.zip", subject_id=subject, include_data=True)
    assert b"stranger" not in b"".join(members.values())
    assert check(server, tmp_path / "b.zip").replayed == {"match": 4}


def test_a_periods_bundle_replays_and_is_checked_against_a_known_key(server, tmp_path):
    _, first = issue_some(server)
    export(server, tmp_path / "b.zip", since=first["created_at"])
    result = check(server, tmp_path / "b.zip")
    assert (result.ok, result.replayed) == (True, {"match": 5})
    assert not verify_bundle(tmp_path / "b.zip", [bytes(32)], ModelPolicy()).ok
    for no_keys in (None, []):
        result = verify_bundle(tmp_path / "b.zip", no_keys, ModelPolicy())
        assert (result.ok, result.replayed) == (False, {})
        assert [each.kind for each in result.findings] == ["signer_not_checked"]


def test_an_altered_bundle_fails(any_server, tmp_path):
    subject, first = issue_some(any_server)
    path = tmp_path / "b.zip"
    members = export(any_server, path, subject_id=subject)
    lines = members["records.jsonl"]
    changes = [
        ({"records.jsonl": lines.replace(b"21000", b"91000", 1)}, ("edited", first["id"])),
        ({"records.jsonl": lines.partition(b"\n")[2]}, ("edited", None)),
        ({"index.html": b"All is well."}, ("edited", None)),
        ({"manifest.json": members["manifest.json"] + b" "}, ("bad_seal", None)),
        ({"seals.jsonl": None}, ("removed", None)),
        ({"note.txt": b"Trust me."}, ("inserted", None)),
    ]
    for change, finding in changes:
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in (members | change).items():
                if data is not None:
                    archive.writestr(name, data)
        result = check(any_server, path)
        assert not result.ok
        assert finding in [(each.kind, each.record_id) for each in result.findings]
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InvalidInput, match="not a whole whyphi bundle"):
        check(any_server, path)


def test_an_export_needs_a_scope_that_has_records(any_server):
    problem(any_server.http.post("/audit/export", json={}), 422)
    problem(any_server.http.post("/audit/export", json={"decision_id": "never made"}), 404)
