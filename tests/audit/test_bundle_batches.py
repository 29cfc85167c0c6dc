"""A bundle's records are replayed in batches, and each is still judged by itself."""

from uuid import uuid4

import pytest

from tests.support.examples import CATALOGUE, credit, register
from tests.support.server import ok
from whyphi.audit.bundle_check import verify_bundle
from whyphi.explain.engine import Engine
from whyphi.models.policy import ModelPolicy

OPTIONS = [
    {"reasons": 2},
    {"interactions": 2},
    {"scale": "probability", "explainer": "permutation", "max_evaluations": 5000},
    {"background": {"description": "Some", "rows": [credit().row(i) for i in range(5)]}},
    {"background": {"description": "Some", "rows": [credit().row(i) for i in range(5, 9)]}},
]


@pytest.fixture
def bundle(any_server, tmp_path):
    """A function that verifies a bundle of six rows for each of `OPTIONS`, and their answers."""
    server, name = any_server, f"replayed-{uuid4().hex}"
    rule = {"adverse_class": "bad", "cutoff": 0.4}
    register(server, name, credit(), reasons=CATALOGUE, decision=rule)
    batch = {"model": name, "rows": [credit().row(i) for i in range(6)]}
    answers = [ok(server.http.post("/explain/batch", json=batch | each)) for each in OPTIONS]
    path = tmp_path / "bundle.zip"
    scope = {"model": name, "since": answers[0]["created_at"]}
    path.write_bytes(server.http.post("/audit/export", json=scope).content)
    key = bytes.fromhex(ok(server.http.get("/audit/checkpoint"))["public_key"])
    return lambda: verify_bundle(path, [key], ModelPolicy()), answers


def test_records_that_were_asked_alike_take_one_call(bundle, monkeypatch):
    verify, _ = bundle
    sizes, explain = [], Engine.explain

    def counted(engine, plan, parsed):
        sizes.append(len(parsed.rows.values))
        return explain(engine, plan, parsed)

    monkeypatch.setattr(Engine, "explain", counted)
    assert verify().replayed == {"match": 30}
    assert sizes == [6] * len(OPTIONS)


def test_a_row_that_now_differs_fails_only_its_own_records(bundle, monkeypatch):
    verify, answers = bundle
    explain = Engine.explain

    def changed(engine, plan, parsed):
        result = explain(engine, plan, parsed)
        [odd] = engine.parser.cells(engine.parser.parse([credit().row(3)]).rows)
        result.phi[[row == odd for row in result.values], 0] += 0.5
        return result

    monkeypatch.setattr(Engine, "explain", changed)
    result = verify()
    assert result.replayed == {"match": 25, "mismatch": 5}
    assert result.not_matched.keys() == {answer["results"][3]["id"] for answer in answers}
