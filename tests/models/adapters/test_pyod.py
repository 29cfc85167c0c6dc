import pytest
from pyod.models.ecod import ECOD
from pyod.models.hbos import HBOS
from pyod.models.iforest import IForest
from pyod.models.knn import KNN
from pyod.models.ocsvm import OCSVM
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import whyphi
from tests.support.models import assert_matches, fit, numbers
from whyphi.schemas.errors import ModelRefused

TABLE, _ = numbers()


@pytest.mark.parametrize(
    "model", [KNN(), HBOS(), IForest(n_estimators=5), make_pipeline(StandardScaler(), OCSVM())]
)
def test_a_detector_is_explained_by_its_score_and_not_its_label(model):
    fit(model, TABLE, None)
    explainer = whyphi.Explainer(model, TABLE[:10])
    assert explainer.signature.units == {"raw": "decision function"}
    assert_matches(explainer, TABLE[:10], TABLE[10:13], model.decision_function)


@pytest.mark.parametrize(("n_training", "n_background"), [(300, 20), (30_000, 5), (30_000, 1)])
def test_a_detector_whose_score_depends_on_the_batch_is_refused(n_training, n_background):
    table, _ = numbers(rows=n_training)
    with pytest.raises(ModelRefused, match="over a batch"):
        whyphi.Explainer(fit(ECOD(), table, None), table[:n_background])
