"""Labels, long integers and codes reach the model as their owner wrote them."""

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import whyphi
from tests.models.adapters.test_remote import running
from tests.support.server import ADMIN_KEY, Server
from whyphi.tables.parser import RowParser

server = pytest.fixture(running, name="server")

ID = 1234567890123456789
SMALL = pd.DataFrame({"id": np.arange(20), "x": np.linspace(0.1, 2, 20)})


def by_id(frame):
    return (frame["id"] % 7 * frame["x"]).to_numpy(float)


def test_integer_labels_and_unnamed_columns_are_matched_by_name(client):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 4)))
    order = [3, 1, 0, 2]
    model = xgboost.XGBRegressor(n_estimators=5).fit(rows[order], rows[3] - 2 * rows[0])
    expected = pytest.approx(model.predict(rows[order][:1])[0], abs=1e-5)
    client.register("labelled", model, rows[order], description="Rows")
    local = whyphi.Explainer(model, rows[order])
    for row in (rows.iloc[0], rows[:1], rows.iloc[0].to_dict(), rows[order].iloc[0]):
        assert client.explain("labelled", row).prediction == expected
        assert local.explain(row).prediction[0] == expected
    assert client.explain_batch("labelled", [rows.iloc[0]]).results[0].prediction == expected

    saved = SMALL.rename(columns={"id": "Unnamed: 0"})
    model = xgboost.XGBRegressor(n_estimators=2).fit(saved, saved.x)
    client.register("unnamed", model, saved, description="Rows")
    assert client.explain("unnamed", saved[3:4]).values["Unnamed: 0"] == 3


@pytest.mark.parametrize(
    "background", [SMALL, SMALL.assign(id=SMALL.id + ID), SMALL.to_dict("records")]
)
def test_a_function_gets_every_digit(background, tmp_path):
    rows = pd.DataFrame({"id": [ID, ID + 1, 3, -ID], "x": 1.5})
    rows.to_csv(tmp_path / "rows.csv", index=False)
    rows.to_parquet(tmp_path / "rows.parquet")
    explainer = whyphi.Explainer(by_id, background)
    for given in (rows, rows.to_dict("records"), *tmp_path.iterdir()):
        result = explainer.explain(given)
        np.testing.assert_allclose(result.prediction, by_id(rows))
        np.testing.assert_allclose(result.base_value, by_id(pd.DataFrame(background)).mean())
    parser = RowParser(explainer.signature.features)
    parsed = parser.parse([[ID, 1], [ID + 1, 1]]).rows
    left = parsed._replace(values=parsed.values[1:]).with_only_used_labels([], 0)
    assert (left.unseen, parser.cells(left)) == ((ID + 1,), [[ID + 1, 1]])


def test_an_owners_step_gets_every_digit():
    step = FunctionTransformer(lambda frame: by_id(frame)[:, None])
    model = make_pipeline(step, LinearRegression()).fit(SMALL, by_id(SMALL))
    row = pd.DataFrame({"id": [ID], "x": 1.5})
    np.testing.assert_allclose(whyphi.Explainer(model, SMALL).explain(row).prediction, by_id(row))


def test_a_long_id_is_recorded_and_replayed_whole(server, tmp_path):
    server.model = lambda rows: [number % 7 * x for number, x in rows]
    with (
        Server(tmp_path, remote_hosts=server.host) as own,
        whyphi.Client(own.url, ADMIN_KEY) as client,
    ):
        remote = {"url": server.url, "protocol": "kserve_v1"}
        client.register("ids", None, SMALL, description="Rows", remote=remote)
        answer = client.explain("ids", {"id": ID, "x": 1.5})
        assert answer.prediction == ID % 7 * 1.5
        assert client.record(answer.id).values["id"] == ID
        assert client.replay(answer.id).outcome == "match"


@pytest.mark.parametrize("code", ["02139", "+1", "1E5", "10001", 2139])
def test_a_remote_model_gets_codes_in_the_type_that_it_knows(server, tmp_path, code):
    written = str(code).zfill(5) if code == 2139 else code
    path = tmp_path / "rows.csv"
    path.write_text(
        "zip,id,x\n" + "".join(f"{[written, 94110][i % 2]},{i},{i}.5\n" for i in range(20))
    )
    server.model = lambda rows: [(z == code) + i % 7 + x / 3 for z, i, x in rows]
    model = server.register(frame=path)
    rows = RowParser(model.signature.features).parse([[code, ID, 1.5]]).rows
    assert model.scorers["raw"].predict(rows)[0, 0] == pytest.approx(1.5 + ID % 7)


def test_codes_that_a_model_reads_both_ways_need_a_dtype(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("zip,x\n" + "02139,1.5\n94110,2.5\n" * 5)

    def model(frame):
        return frame["zip"].map(lambda code: int(str(code)[0])) * frame["x"]

    with pytest.raises(whyphi.WhyphiError, match="as text and as numbers"):
        whyphi.Explainer(model, path)
    assert whyphi.Explainer(model, path, dtypes={"zip": "str"}).explain(path).prediction[0] == 0
