"""A served batch's pairs, as a notebook uses them."""

import numpy as np
import pytest

from tests.support.examples import credit
from whyphi import Explainer


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning:shap")
def test_a_served_batch_has_the_matrices_and_columns_of_a_local_one(client):
    model, background, rows = credit()
    local = Explainer(model, background).explain(rows[:3], interactions=True)
    batch = client.explain_batch("credit", rows[:3], interactions=6)
    matrices = batch.to_shap(interactions=True)
    np.testing.assert_allclose(matrices.values, local.interactions, atol=1e-12)
    assert matrices[:, "debt"].values == pytest.approx(local.interactions[:, 2])
    np.testing.assert_array_equal(batch[1].to_shap(interactions=True).values, matrices.values[1])
    largest = [pairs[0]["value"] for pairs in local.pairs]
    assert batch.to_frame().pair_1_value.tolist() == pytest.approx(largest)
