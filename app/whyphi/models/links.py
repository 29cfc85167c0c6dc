"""Links turn a head's scores into one output per target."""

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit

from whyphi.shapley.arrays import Floats

LinkKind = Literal[
    "identity", "margin", "logistic", "softmax", "one_vs_rest", "sigmoid", "exp", "shares",
    "temperature", "log",
]  # fmt: skip


class Link(NamedTuple):
    """`margin` and `logistic` spread one score over two classes; the others keep the width.

    `shares` scales scores to add up to one. `temperature` is `softmax` of their logarithms.
    """

    kind: LinkKind = "identity"
    slope: float = 1.0  # multiplies the scores first

    def apply(self, scores: Floats) -> Floats:
        """(n, scores) to (n, targets)."""
        if self.kind == "temperature":  # scikit-learn's guard against the logarithm of zero
            return Link("softmax", self.slope).apply(np.log(scores + 1e-12))
        outputs = scores if self.slope == 1.0 else self.slope * scores
        if self.kind in ("margin", "logistic"):
            outputs = outputs * _BOTH_SIGNS
        if self.kind in ("logistic", "sigmoid", "one_vs_rest"):
            outputs = expit(outputs)
        elif self.kind == "softmax":  # scipy's takes as long as the trees do on one row
            outputs = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        elif self.kind == "exp":
            outputs = np.exp(outputs)
        elif self.kind == "log":
            outputs = np.log(outputs)
        elif self.kind == "shares":  # equal ones, where every score is zero
            outputs = np.where(outputs.any(axis=1, keepdims=True), outputs, 1.0)
        if self.kind in ("one_vs_rest", "softmax", "shares"):
            outputs = outputs / outputs.sum(axis=1, keepdims=True)
        return outputs

    @property
    def is_linear(self) -> bool:
        return self.kind in ("identity", "margin")

    def score_of(self, target: int) -> tuple[int, float]:
        """The score behind a target, and the factor by which it is multiplied first."""
        if self.kind in ("margin", "logistic"):
            return 0, self.slope if target == 1 else -self.slope
        return target, self.slope


_BOTH_SIGNS = np.array([-1.0, 1.0])
