"""What a model's scores mean: its task, its scales and the links between them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from whyphi.models.encoders import Encoder
from whyphi.models.links import Link
from whyphi.models.model import Head, Scorer
from whyphi.models.naming import class_labels
from whyphi.models.source import Hints
from whyphi.schemas.base import Label, Scale
from whyphi.schemas.signature import Feature, Signature
from whyphi.shapley.arrays import Floats


class Objective(NamedTuple):
    is_classifier: bool
    units: dict[Scale, str]
    link: Link | None = None  # from the scores to the scale after `raw`, if a `Link` can say it

    def signature(
        self,
        features: tuple[Feature, ...],
        n_scores: int,
        hints: Hints,
        *,
        classes: Sequence[Label] | None = None,
        precision: Literal["float32", "float64"] = "float64",
    ) -> Signature:
        count = max(n_scores, 2) if self.is_classifier else n_scores
        return Signature(
            features=features,
            task="classification" if self.is_classifier else "regression",
            targets=class_labels(classes, count, hints) if count > 1 else (),
            units=self.units,
            precision=precision,
        )

    def scorers(self, encoder: Encoder, head: Head, n_scores: int) -> dict[Scale, Scorer]:
        raw = Link("margin") if self.is_classifier and n_scores == 1 else Link()
        links = {scale: raw if scale == "raw" else self.link for scale in self.units}
        return {scale: Scorer(encoder, head, link) for scale, link in links.items() if link}


VALUE = Objective(False, {"raw": "prediction"})
SCORE = Objective(False, {"raw": "score"})
LOG_VALUE = Objective(
    False, {"raw": "log of the prediction", "response": "prediction"}, Link("exp")
)
RATE = Objective(False, {"raw": "log-odds", "response": "probability"}, Link("sigmoid"))
MARGIN = Objective(True, {"raw": "margin"})
LOG_ODDS = Objective(True, {"raw": "log-odds"})
BINARY = Objective(True, {"raw": "log-odds", "probability": "probability"}, Link("logistic"))
SOFTMAX = Objective(True, {"raw": "logit", "probability": "probability"}, Link("softmax"))
ONE_VS_ALL = BINARY._replace(link=Link("sigmoid"))


def per_target(outputs: ArrayLike, n_rows: int, signature: Signature, scale: Scale) -> Floats:
    """A library's outputs as (n, targets). One column for two classes is the second's."""
    columns = np.asarray(outputs, dtype=np.float64).reshape(n_rows, -1)
    if signature.task == "classification" and columns.shape[1] == 1:
        return np.hstack([1 - columns if scale == "probability" else -columns, columns])
    return columns
