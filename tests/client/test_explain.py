import asyncio
import itertools
import math
import uuid

import numpy as np
import pandas as pd
import pytest

import whyphi
from tests.support.examples import APPLICANT, credit, neighbours
from tests.support.server import ADMIN_KEY
from whyphi.schemas import explanations
from whyphi.schemas.errors import Conflict, Forbidden, InvalidInput, NotFound


def brute_force(row):
    """Of the log-odds of "good", through the pipeline itself."""
    example, names = credit(), list(row)

    def worth(taken):
        hybrids = example.background.assign(**{name: row[name] for name in taken})
        return example.model.decision_function(hybrids).mean()

    worths = {
        frozenset(taken): worth(taken)
        for size in range(5)
        for taken in itertools.combinations(names, size)
    }
    return {
        name: sum(
            (worths[taken | {name}] - value) / (4 * math.comb(3, len(taken)))
            for taken, value in worths.items()
            if name not in taken
        )
        for name in names
    }


def test_every_form_of_a_row_gets_the_same_right_values(client):
    row = {**APPLICANT, "bonus": np.nan}
    frame = pd.DataFrame([row], index=["a"])
    expected = brute_force(row)
    for form in (
        APPLICANT,
        row,
        {"salary": np.int32(21000), "bonus": pd.NA, "debt": np.float32(14000.5), "home": "rent"},
        list(row.values()),
        np.array(list(row.values()), dtype=object),
        frame.iloc[0],
        frame,
        frame[["home", "debt", "bonus", "salary"]].convert_dtypes(),
        frame.astype({"home": "category"}),
        next(frame.itertuples(index=False)),
    ):
        explanation = client.explain("credit", form, reasons=np.int64(2), seed=None)
        assert isinstance(explanation, explanations.Explanation)
        assert explanation.values == APPLICANT
        assert explanation.phi == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("value", [math.inf, np.float32("-inf"), [1], object(), 10**40])
def test_a_value_that_is_no_number_is_not_taken_for_a_gap(client, value):
    with pytest.raises(InvalidInput) as raised:
        client.explain("credit", {**APPLICANT, "bonus": value})
    assert [error.field for error in raised.value.errors] == ["bonus"]


def test_errors_are_the_servers_own(client, any_server):
    with pytest.raises(NotFound, match="Did you mean 'credit'"):
        client.explain("credti", APPLICANT)
    with pytest.raises(InvalidInput, match="Did you mean 'reasons'"):
        client.explain("credit", APPLICANT, reason=2)
    with pytest.raises(InvalidInput, match="one row, not 30"):
        client.explain("credit", credit().background)
    with pytest.raises(Conflict) as raised:
        client.explain("credit", APPLICANT, expected_prediction={"value": 9, "scale": "raw"})
    assert client.record(raised.value.record_id).kind == "mismatch"
    with (
        whyphi.Client(any_server.url, any_server.new_key("auditor")["key"]) as auditor,
        pytest.raises(Forbidden),
    ):
        auditor.explain("credit", APPLICANT)


def test_a_frame_comes_back_under_its_index(client):
    rows = credit().rows[:6].assign(note=[[]] * 6, home=["rent", "own", "castle"] * 2)
    rows.index = pd.MultiIndex.from_arrays([list("bbaacc"), [2] * 6], names=["branch", None])
    index = rows.index
    batch = client.explain_batch("credit", rows, decision_id=[7, None, 9, "007", "NA", 1])
    first = rows.iloc[0].drop("note")
    rows.index = index[::-1]  # after the fact, which must not move the answers
    frame = batch.to_frame()
    assert frame.index.equals(index)
    assert list(batch.failures) == [2, 5]
    assert frame.error_code.iloc[2] == "unknown_category"
    assert frame.decision_id.fillna("").tolist() == ["7", "", "9", "007", "NA", "1"]
    expected = brute_force(first.to_dict())
    assert frame.filter(like="phi_").iloc[0].tolist() == pytest.approx([*expected.values()])
    assert client.batch(batch.id).results == batch.results
    assert len(repr(batch)) < 2000


def test_every_form_of_a_batch_gets_the_same_values(client, tmp_path):
    rows = credit().rows[:20]
    rows.to_csv(tmp_path / "rows.csv", sep=";")
    expected = [client.explain("credit", row).phi for _, row in rows.iterrows()]
    ids = pd.Series([1, None] * 10)
    for form, options in (
        (rows, {"decision_id": ids}),
        (rows.convert_dtypes().astype({"home": "category"}), {}),
        (rows.astype(object), {}),
        (rows.set_axis(range(4), axis=1), {"decision_id": ids}),
        (rows.set_index("home"), {}),
        (rows.to_numpy(), {"decision_id": ids}),
        (rows.to_dict("records"), {}),
        (rows.assign(id=ids.to_numpy()), {"decision_id_column": "id", "derived_from": [None] * 20}),
        (tmp_path / "rows.csv", {}),
    ):
        results = client.explain_batch("credit", form, **options).results
        assert [each.phi for each in results] == [pytest.approx(phi) for phi in expected]
        assert [each.decision_id for each in results[:2]] == ["1" if options else None, None]


@pytest.mark.parametrize("cell", [[1], "much", math.inf, 10**40])
def test_a_bad_cell_in_a_frame_costs_only_its_row(client, cell):
    rows = credit().rows[:3]
    debts = pd.Series([rows.debt.iloc[0], cell, 7], rows.index, dtype=object)
    batch = client.explain_batch("credit", rows.assign(debt=debts))
    assert list(batch.failures) == [1]
    assert batch.results[0].phi == pytest.approx(client.explain("credit", rows[:1]).phi)


def test_an_inline_background_may_be_a_frame(client):
    other = {"description": "One neighbour", "rows": credit().rows[:1]}
    batch = client.explain_batch("credit", credit().rows[:2].assign(label=1), background=other)
    assert set(batch.results[0].phi.values()) == {0}
    assert batch.results[1].base_value == pytest.approx(batch.results[0].prediction)


@pytest.mark.parametrize("ids", [["a"], "id"])
def test_ids_must_be_one_for_each_row(client, ids):
    with pytest.raises(InvalidInput, match="decision_id"):
        client.explain_batch("credit", credit().rows[:2], decision_id=ids)


def test_a_notebook_shows_the_waterfall(client):
    explanation = client.explain("credit", APPLICANT)
    assert "salary" in explanation._repr_svg_()
    assert client.record(explanation.id)._repr_svg_() == explanation._repr_svg_()


@pytest.mark.filterwarnings("ignore:::shap")
def test_shap_draws_what_to_shap_gives(client):
    shap = pytest.importorskip("shap")
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    one = client.explain("credit", APPLICANT)
    assert one.to_shap().values.tolist() == list(one.phi.values())
    assert one.to_shap().data[3] == "rent"
    shap.plots.waterfall(one.to_shap(), show=False)

    rows = credit().rows[["home", "debt", "bonus", "salary"]][:9]
    many = client.explain_batch("credit", rows).to_shap()
    assert many[:, "debt"].data.tolist() == rows.debt.tolist()
    margins = credit().model.decision_function(credit().rows[:9])
    assert many.base_values + many.values.sum(axis=1) == pytest.approx(margins)
    for draw in (shap.plots.beeswarm, shap.plots.bar):
        draw(many, show=False)
    shap.plots.waterfall(many[0], show=False)
    pyplot.close("all")

    sampled = client.explain_batch("neighbours", neighbours().rows[:2], max_evaluations=2000)
    errors = [list(result.sampling_error.values()) for result in sampled.results]
    assert sampled.to_shap().error_std.tolist() == errors


def test_the_async_client_gives_the_same_answers(client, any_server, tmp_path):
    subject, rows = uuid.uuid4().hex, credit().rows[:3]
    rows.to_csv(tmp_path / "rows.csv")

    async def ask():
        async with whyphi.AsyncClient(any_server.url, ADMIN_KEY) as waiting:
            singles = await asyncio.gather(
                *(waiting.explain("credit", row, subject_id=subject) for _, row in rows.iterrows())
            )
            await waiting.explain_file("credit", tmp_path / "rows.csv", tmp_path / "out.parquet")
            with pytest.raises(NotFound):
                await waiting.model("absent")
            found = [record.id async for record in waiting.records(subject_id=subject)]
            return singles, await waiting.explain_batch("credit", rows), found

    singles, batch, found = asyncio.run(ask())
    expected = client.explain_batch("credit", rows).to_frame().phi_debt.tolist()
    assert [each.phi["debt"] for each in singles] == pytest.approx(expected)
    assert batch.to_frame().phi_debt.tolist() == expected
    assert pd.read_parquet(tmp_path / "out.parquet").phi_debt.tolist() == expected
    assert sorted(found) == sorted(each.id for each in singles)
