import numpy as np
import pytest

from tests.support.examples import APPLICANT, CATALOGUE, credit, grades, neighbours, register
from tests.support.oracle import brute_force
from tests.support.server import ok, problem


def expected_reasons(push):
    """From the push of salary, bonus, debt and home toward the adverse outcome."""
    by_code = {"R01": push[0] + push[1], "R02": push[2], "R03": push[3]}
    return {c: by_code[c] for c in sorted(by_code, key=by_code.get)[::-1] if by_code[c] > 1e-12}


def check(answer, expected):
    assert [reason["code"] for reason in answer["reasons"]] == list(expected)
    assert [reason["phi"] for reason in answer["reasons"]] == pytest.approx([*expected.values()])


@pytest.mark.parametrize("target", [None, "bad", "good"])
def test_reasons_push_toward_the_adverse_class_whatever_the_target(any_server, target):
    example = credit()
    body = {"model": "coded", "rows": [example.row(i) for i in range(12)], "target": target}
    batch = ok(any_server.http.post("/explain/batch", json={**body, "reasons": 4}))
    assert batch["output"]["target"] == (target or "bad")
    for index, result in enumerate(batch["results"]):
        toward_good, _ = brute_force(
            example.model.decision_function, example.rows[index : index + 1], example.background
        )
        check(result, expected_reasons(-toward_good))
    assert len({len(result["reasons"]) for result in batch["results"]}) > 2


@pytest.mark.parametrize("options", [{}, {"target": "good"}, {"scale": "probability"}])
def test_with_three_classes_reasons_come_from_the_probability(any_server, options):
    example = grades()
    for index in range(6):
        phi, _ = brute_force(
            example.model.predict_proba, example.rows[index : index + 1], example.background
        )
        answer = any_server.explain("grades", example.row(index), reasons=4, **options)
        check(answer, expected_reasons(phi[:, list(example.model.classes_).index("bad")]))
    assert ok(any_server.http.post(f"/explanations/{answer['id']}/replay"))["outcome"] == "match"


def test_players_that_share_a_code_are_one_reason(any_server):
    answer = any_server.explain("coded", {**APPLICANT, "debt": 0}, reasons=1)
    assert answer["reasons"] == [
        {
            **CATALOGUE["codes"]["salary"],
            "players": ["salary", "bonus"],
            "phi": pytest.approx(answer["phi"]["salary"] + answer["phi"]["bonus"]),
            "certain": True,
        }
    ]


def test_without_a_catalogue_reasons_are_worded_from_the_values(any_server):
    answer = any_server.explain("credit", APPLICANT, reasons=2)
    largest = sorted(answer["phi"], key=lambda name: -abs(answer["phi"][name]))[:2]
    assert [reason["code"] for reason in answer["reasons"]] == largest
    [salary] = [reason["text"] for reason in answer["reasons"] if reason["code"] == "salary"]
    assert salary.startswith("salary is 21000 (typically ")
    assert salary.endswith("lowered the prediction")


@pytest.mark.parametrize(("name", "rows"), [("few", [0, 1, 2]), ("alike", [1] * 10 + [0, 2])])
def test_reasons_do_not_give_a_background_row_away(any_server, name, rows):
    ok(any_server.register(name, credit().file, credit().background.iloc[rows]), 201)
    reasons = any_server.explain(name, APPLICANT, reasons=4)["reasons"]
    assert "salary is 21000, which lowered the prediction" in [each["text"] for each in reasons]


def test_a_sampled_reason_is_certain_only_if_its_place_is_safe(any_server):
    example = neighbours()
    codes = {name: {"code": name, "text": name} for name in example.rows}
    register(any_server, "falls", example, reasons={"adverse_direction": "lower", "codes": codes})
    verdicts = []
    for index in range(8):
        truth, _ = brute_force(
            example.model.predict, example.rows[index : index + 1], example.background
        )
        true_reasons = {f"f{i}" for i in np.argsort(truth)[:4] if truth[i] < 0}
        answer = any_server.explain(
            "falls", example.row(index), reasons=4, explainer="permutation", max_evaluations=1500
        )
        for reason in answer["reasons"]:
            assert answer["phi"][reason["code"]] < 0
            assert reason["code"] in true_reasons or not reason["certain"]
            verdicts.append(reason["certain"])
    assert set(verdicts) == {True, False}


def test_a_catalogue_is_revised_without_a_new_version(server):
    register(server, "revised", credit(), reasons=CATALOGUE)
    before = server.explain("revised", APPLICANT, reasons=1)
    codes = {name: {"code": name.upper(), "text": f"About {name}"} for name in APPLICANT}
    path = "/models/revised/versions/1/reasons"
    assert ok(server.http.put(path, json={**CATALOGUE, "codes": codes}))["revision"] == 2
    after = server.explain("revised", APPLICANT, reasons=1)
    assert (before["catalogue_revision"], after["catalogue_revision"]) == (1, 2)
    assert (before["reasons"][0]["code"][0], after["model"]["version"]) == ("R", 1)
    assert after["reasons"][0]["text"].startswith("About")
    assert ok(server.http.post(f"/explanations/{before['id']}/replay"))["outcome"] == "match"


def test_a_new_version_inherits_the_served_catalogue(server):
    register(server, "heir", credit(), reasons=CATALOGUE)
    other = {name: {"code": name, "text": "Not served"} for name in APPLICANT}
    register(server, "heir", credit(), reasons={**CATALOGUE, "codes": other})
    before = server.explain("heir", APPLICANT, reasons=4)
    third = ok(server.register("heir", credit().file, credit().background), 201)
    assert third["warnings"][0]["code"] == "catalogue_inherited"
    assert "version 1" in third["warnings"][0]["message"]
    ok(server.http.put("/models/heir/aliases/default", json={"version": 3}))
    after = server.explain("heir", APPLICANT, reasons=4)
    assert (after["model"]["version"], after["reasons"]) == (3, before["reasons"])
    assert after["reasons"][0]["code"].startswith("R0")
    assert ok(server.http.post(f"/explanations/{after['id']}/replay"))["outcome"] == "match"


def test_an_alias_loses_its_catalogue_only_when_told_to(server):
    register(server, "regrouped", credit(), reasons=CATALOGUE)
    groups = {"income": ["salary", "bonus"]}
    second = ok(
        server.register("regrouped", credit().file, credit().background, groups=groups), 201
    )
    assert second["reasons"] is None
    assert second["warnings"][0]["code"] == "catalogue_not_inherited"
    assert "['income']" in second["warnings"][0]["message"]
    path = "/models/regrouped/aliases/default"
    problem(server.http.put(path, json={"version": 2}), 409, "catalogue_would_be_lost")
    assert server.explain("regrouped", APPLICANT)["model"]["version"] == 1
    ok(server.http.put("/models/regrouped/aliases/trial", json={"version": 2}))
    ok(server.http.put(path, json={"version": 2, "drop_reasons": True}))
    assert server.explain("regrouped", APPLICANT)["model"]["version"] == 2


def without(player):
    return {name: code for name, code in CATALOGUE["codes"].items() if name != player}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"codes": without("home")}, "Missing: ['home']"),
        ({"codes": {**without("home"), "hom": {"code": "R03", "text": "Home"}}}, "'home'"),
        ({"codes": {**without("home"), "home": {"code": "R02", "text": "Home"}}}, "another text"),
        ({"adverse_class": "worse"}, "no class 'worse'"),
        ({"adverse_class": None, "adverse_direction": "higher"}, "`adverse_class`"),
    ],
)
def test_an_unsound_catalogue_is_refused(any_server, change, words):
    response = any_server.http.put("/models/coded/versions/1/reasons", json=CATALOGUE | change)
    assert words in problem(response, 422)["detail"]
