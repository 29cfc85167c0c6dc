"""Values through steps that mix columns are exact and labelled on a server, and replay."""

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import whyphi
from tests.support.oracle import brute_force
from tests.support.own_code import loans
from tests.support.server import ADMIN_KEY


def test_a_row_a_batch_and_a_file_say_how_the_structure_is_known(any_server, tmp_path):
    table, risk = loans(gaps=False)
    table = table.drop(columns="home")
    trees = LGBMRegressor(n_estimators=15, n_jobs=1, verbose=-1)
    model = make_pipeline(PolynomialFeatures(), trees).fit(table, risk)
    background, rows = table[:20], table[20:23]
    expected = [brute_force(model.predict, rows[at:][:1], background)[0] for at in range(3)]
    with whyphi.Client(any_server.url, ADMIN_KEY) as client:
        client.register("products", model, background, description="Test rows")
        one = client.explain("products", rows.iloc[0].to_dict())
        batch = client.explain_batch("products", rows)
        rows.to_csv(tmp_path / "rows.csv", index=False)
        client.explain_file("products", tmp_path / "rows.csv", tmp_path / "out.csv")
        assert client.replay(one.id).outcome == "match"
    for label in (one.explainer, batch.explainer):
        assert (label.type, label.exact, label.structure) == ("tree", True, "known")
    assert [each.structure for each in batch.results] == ["known"] * 3
    np.testing.assert_allclose(list(one.phi.values()), expected[0], atol=1e-9)
    written = pd.read_csv(tmp_path / "out.csv")
    assert written["structure"].tolist() == ["known"] * 3
    np.testing.assert_allclose(written.filter(like="phi_"), expected, atol=1e-9)
