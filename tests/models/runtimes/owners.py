"""Credit models as their owners build them. As a script, registers some from another Python."""

import sys
import tempfile
import warnings

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import whyphi
from tests.support.oracle import brute_force

_random = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "debt": _random.uniform(1, 9, 300),
        "income": _random.uniform(2, 9, 300),
        "age": _random.integers(20, 70, 300),
        "home": _random.choice(["own", "rent", "other"], 300).astype(object),
    }
)
NUMBERS = FRAME.drop(columns="home")
BAD = (FRAME.debt / FRAME.income + (FRAME.home == "rent") + _random.random(300) > 1.8).astype(int)
# On their default scale, only the front of these runs in a worker.
CLOSED_FORMS = {
    **dict.fromkeys(("a_lambda", "dates", "encoders"), "tree"),
    **dict.fromkeys(("own_class", "formula", "binning", "mlflow_flavor"), "linear"),
}


def add_ratio(frame):
    return frame.assign(ratio=frame.debt / frame.income)


class Clipper(TransformerMixin, BaseEstimator):
    """Keeps a pandas Index and a Series, which skops can't save."""

    def fit(self, frame, labels=None):
        self.columns_ = frame.select_dtypes("number").columns
        self.highs_ = frame[self.columns_].quantile(0.9)
        return self

    def transform(self, frame):
        return frame[self.columns_].clip(upper=self.highs_, axis=1)


def trees():
    return GradientBoostingClassifier(n_estimators=10, random_state=0)


def classifier(*steps, frame=FRAME):
    model = (make_pipeline(*steps) if len(steps) > 1 else steps[0]).fit(frame, BAD)
    return model, frame, lambda rows: model.predict_proba(rows)[:, 1], "probability"


def a_lambda():
    step = FunctionTransformer(lambda frame: add_ratio(frame).assign(home=frame.home == "own"))
    return classifier(step, trees())


def own_class():
    return classifier(FunctionTransformer(add_ratio), Clipper(), LogisticRegression())


def neighbours():
    return classifier(KNeighborsClassifier(), frame=NUMBERS)


def a_function():
    def score(frame):
        return frame.debt / frame.income + (frame.home == "rent") * frame.age

    return score, FRAME, score, "raw"


def a_function_of_arrays():
    def score(values):
        return values[:, 0] / values[:, 1] * values[:, 2]

    return score, NUMBERS.to_numpy(), score, "raw"


def a_wrapper():
    class Scorer:
        inner = own_class()[0]

        def predict(self, frame):
            return 600 - 50 * self.inner.decision_function(frame)

    return Scorer(), FRAME, Scorer().predict, "raw"


def dates():
    opened = pd.Timestamp("2020-01-01") + pd.to_timedelta(FRAME.age * 30, unit="D")

    def tenure(frame):
        days = (pd.Timestamp("2027-01-01") - frame.opened).dt.days
        return frame.assign(opened=days * frame.opened.dt.month)

    return classifier(FunctionTransformer(tenure), trees(), frame=NUMBERS.assign(opened=opened))


def encoders():
    from category_encoders import WOEEncoder
    from feature_engine.creation import RelativeFeatures

    ratio = RelativeFeatures(["debt"], ["income"], ["div"])
    return classifier(WOEEncoder(cols=["home"]), ratio, trees())


def imbalanced():
    from imblearn.ensemble import BalancedBaggingClassifier
    from imblearn.over_sampling import SMOTE
    from imblearn.pipeline import make_pipeline

    ensemble = BalancedBaggingClassifier(n_estimators=3, n_jobs=2, random_state=0)
    return classifier(make_pipeline(Clipper(), SMOTE(random_state=0), ensemble))


def formula():

    from statsmodels.api import families
    from statsmodels.formula.api import glm

    def decades(age):
        return age / 10

    terms = "bad ~ np.log(debt / income) + decades(age) + C(home)"
    results = glm(terms, FRAME.assign(bad=BAD), family=families.Binomial()).fit()
    return results, FRAME, lambda rows: results.predict(rows, which="linear"), "raw"


def binning():
    from optbinning import BinningProcess

    process = BinningProcess(list(FRAME), categorical_variables=["home"])
    return classifier(process, LogisticRegression())


def scorecard():
    from optbinning import BinningProcess, Scorecard

    process = BinningProcess(list(FRAME), categorical_variables=["home"])
    return classifier(Scorecard(process, LogisticRegression()))


def ebm():
    from interpret.glassbox import ExplainableBoostingClassifier

    return classifier(ExplainableBoostingClassifier(outer_bags=1, max_rounds=50, n_jobs=1))


def mlflow_flavor():
    import mlflow.sklearn

    model, *rest = own_class()
    folder = f"{tempfile.mkdtemp()}/model"
    mlflow.sklearn.save_model(
        model, folder, pip_requirements=[], serialization_format="cloudpickle"
    )
    return folder, *rest


def mlflow_pyfunc():
    import mlflow.pyfunc

    score = a_function()[0]

    class Scorer(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return score(model_input)

    folder, signature = f"{tempfile.mkdtemp()}/model", mlflow.models.infer_signature(FRAME)
    mlflow.pyfunc.save_model(
        folder, python_model=Scorer(), pip_requirements=[], signature=signature
    )
    return folder, FRAME, score, "raw"


def pytorch():
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.out = torch.nn.Linear(3, 8), torch.nn.Linear(8, 1)
            self.dropout = torch.nn.Dropout()

        def forward(self, rows):
            return self.out(self.dropout(torch.tanh(self.hidden(rows / 10))))

    torch.manual_seed(0)
    net, in_training = Net().eval(), Net()
    in_training.load_state_dict(net.state_dict())

    def predict(rows):
        return net(torch.tensor(rows.to_numpy(), dtype=torch.float32)).detach()[:, 0].numpy()

    return in_training, NUMBERS, predict, "raw"


def check(client, name):
    """Register one of the models above, and compare a row's values with brute force."""
    with warnings.catch_warnings(action="ignore"):
        model, rows, predict, scale = globals()[name]()
        row, background = rows[50:51], rows[:20]
        expected, _ = brute_force(predict, row, background)
    client.register(name, model, background, description="Made up")
    answer = client.explain(name, row if hasattr(row, "columns") else row[0], scale=scale)
    assert np.abs(expected).max() > 1e-3
    tolerance = 1e-6 if name == "pytorch" else 1e-9
    np.testing.assert_allclose(list(answer.phi.values()), expected, atol=tolerance)
    if name in CLOSED_FORMS:
        assert client.explain(name, row).explainer.type == CLOSED_FORMS[name]
    assert client.replay(answer.id).outcome == "match"


if __name__ == "__main__":
    with whyphi.Client(sys.argv[1], sys.argv[2]) as connected:
        for each in sys.argv[3:]:
            check(connected, each)
