import numpy as np

from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.worker import pickling
from whyphi.models.runtimes.worker.pool import WorkerPool
from whyphi.schemas.signature import Feature, Signature
from whyphi.tables.rows import Rows

SIGNATURE = Signature(
    features=(Feature(name="x"),), task="regression", targets=(), units={"raw": "prediction"}
)


class Switchboard:
    """A model that does the deed whose position is a row's one number, and predicts its result."""

    n_features_in_ = 1

    def __init__(self, deeds):
        self.deeds = deeds

    def predict(self, rows):
        return np.array([float(self.deeds[int(row[0])]() or 0) for row in rows])


class Deeds:
    """Runs the given functions in a pool's workers, by name."""

    def __init__(self, deeds, **policy):
        self.names = list(deeds)
        data, requirements = pickling.dumps({"model": Switchboard(list(deeds.values()))})
        task = {"format": "pickle", "signature": SIGNATURE.model_dump()}
        self.pool = WorkerPool(task, data, requirements, ModelPolicy(**policy))

    def __call__(self, name):
        return self.pool.call("raw", 1, Rows(np.array([[self.names.index(name)]], float))).item()
