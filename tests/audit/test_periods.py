"""What an auditor gets for a period, and for a model."""

import csv
import hashlib
import io
import json
import zipfile
from collections import Counter

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import whyphi
from tests.support.examples import APPLICANT, CATALOGUE, credit, register
from tests.support.server import ok, problem
from whyphi.audit.bundle_check import verify_bundle
from whyphi.audit.bundles import SIGNED_PREFIX
from whyphi.models.policy import ModelPolicy

RULE = {"adverse_class": "bad", "cutoff": 0.4}


@pytest.fixture
def period(server, request, tmp_path):
    """The answers of 40 decisions, and their bundle's members. Two records are not decisions."""
    name = f"period-{hashlib.md5(request.node.name.encode()).hexdigest()}"
    register(server, name, credit(), reasons=CATALOGUE, decision=RULE)
    batch = {
        "model": name,
        "reasons": 2,
        "rows": [credit().row(i) for i in range(40)],
        "decision_id": [f"={i}\n{name}" for i in range(40)],
        "protected": [{"sex": "fm"[i % 4 == 0]} for i in range(40)],
    }
    answer = ok(server.http.post("/explain/batch", json=batch))
    server.explain(name, APPLICANT, decision_id=batch["decision_id"][0])
    server.explain(name, APPLICANT, derived_from=answer["results"][1]["id"])
    scope = {"model": name, "since": answer["created_at"]}
    with zipfile.ZipFile(io.BytesIO(server.http.post("/audit/export", json=scope).content)) as file:
        return name, answer["results"], {member: file.read(member) for member in file.namelist()}


def verify_as_signed(server, path, members):
    """Check a bundle whose members the service itself signed, whatever they say."""
    key = Ed25519PrivateKey.from_private_bytes(
        bytes.fromhex((server.data_dir / "signing.key").read_text())
    )
    manifest = json.loads(members["manifest.json"])
    manifest["members"] = {m: hashlib.sha256(members[m]).hexdigest() for m in manifest["members"]}
    signed = json.dumps(manifest).encode()
    signature = key.sign(SIGNED_PREFIX + signed).hex()
    with zipfile.ZipFile(path, "w") as file:
        for name, data in (members | {"manifest.json": signed, "manifest.sig": signature}).items():
            file.writestr(name, data)
    return verify_bundle(path, [key.public_key().public_bytes_raw()], ModelPolicy())


def test_a_periods_bundle_counts_its_decisions_as_issued(server, period, tmp_path):
    name, results, members = period
    is_adverse = [each["probability"] >= RULE["cutoff"] for each in results]
    assert 0 < sum(is_adverse) < 40
    summary = json.loads(members["summary.json"])[name]
    assert (summary["all"]["count"], summary["all"]["outcomes"]["adverse"]) == (40, sum(is_adverse))
    codes = [[reason["code"] for reason in each["reasons"]] for each in results]
    assert summary["all"]["reasons"] == Counter(code for listed in codes for code in listed)
    men = summary["protected"]["sex"]["groups"]["m"]
    assert (men["count"], men["outcomes"]["adverse"]) == (10, sum(is_adverse[::4]))

    lines = list(csv.DictReader(io.StringIO(members["decisions.csv"].decode(), newline="")))
    assert [line["id"] for line in lines] == [each["id"] for each in results]
    assert [line["outcome"] == "adverse" for line in lines] == is_adverse
    assert [line["reasons"].split() for line in lines] == codes
    assert lines[0]["decision_id"] == f"'=0\n{name}"  # a spreadsheet must not run it
    assert verify_as_signed(server, tmp_path / "b.zip", members).ok

    for member, old, new in (
        ("summary.json", b'"count": 40', b'"count": 39'),
        ("decisions.csv", b'"adverse"', b'"favourable"'),
    ):
        changed = members | {member: members[member].replace(old, new, 1)}
        [finding] = verify_as_signed(server, tmp_path / "b.zip", changed).findings
        assert f"{member!r} does not follow" in finding.detail


def test_a_models_document(server):
    register(server, "documented", credit(), reasons=CATALOGUE, decision=RULE)
    with whyphi.Client(server.url, server.settings["admin_key"]) as client:
        assert "Not stated" in client.document("documented")
        client.describe("documented", owner="Lending", purpose="An earlier purpose")
        client.describe("documented", owner="<b>Credit risk", purpose="Consumer loans")
        page = client.document("documented")
    assert "<dt>Owner<dd>&lt;b&gt;Credit risk" in page
    assert "<dt>Purpose<dd>Consumer loans" in page
    importance = ok(server.http.get("/models/documented/versions/1/importance"))["importance"]
    listed = page[page.index("<h2>Importance") : page.index("<h2>Reason")]
    assert sorted(importance, key=lambda player: listed.index(f"<td>{player}<")) == [*importance]
    assert "Adverse where the probability of “bad” is at least 0.4." in page
    for words in (CATALOGUE["codes"]["debt"]["text"], "Version registered", "earlier"):
        assert words in page
    elsewhere = server.client_as("auditor", models=["credit"])
    problem(elsewhere.get("/models/documented/versions/1/document"), 403)
