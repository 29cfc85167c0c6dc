"""What the methods that look inside a network share."""

from collections.abc import Callable
from typing import cast

import numpy as np

from whyphi.explain.games import COUPLING_LINKS
from whyphi.explain.recipe import RowSolver, Setting
from whyphi.models.links import LinkKind
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forms import Network
from whyphi.shapley.game import Budget, References, Solution
from whyphi.shapley.slopes import Chain, Curve, Stage
from whyphi.tables.rows import Rows

_CURVES: dict[LinkKind, Curve] = {
    "identity": "identity",
    "margin": "identity",
    "logistic": "logistic",
    "sigmoid": "logistic",
    "exp": "exp",
    "softmax": "identity",
    "one_vs_rest": "log_logistic",  # sigmoids over their sum are the softmax of their logarithms
}


def objection(setting: Setting) -> str | None:
    return None if isinstance(setting.scorer.head, Network) else "the model is not a dense network"


class NetworkSolver(RowSolver):
    """Hands the network, with its link as one more stage, and each row to `solve`."""

    def __init__(
        self, setting: Setting, solve: Callable[[Chain, References, Floats, Budget], Solution]
    ) -> None:
        layers, link = cast(Network, setting.scorer.head).layers, setting.scorer.link
        weights, softmax_target = np.eye(len(layers[-1].bias)), None
        score, factor = link.score_of(setting.target)
        if link.kind in COUPLING_LINKS:
            softmax_target = score
        else:
            weights = weights[:, [score]]
        last = Stage(factor * weights, np.zeros(weights.shape[1]), _CURVES[link.kind])
        self._chain = Chain((*(Stage(*layer) for layer in layers), last), softmax_target)
        self._references = setting.references
        self._solve = solve

    def solve(self, row: Rows, prediction: float, budget: Budget) -> Solution:
        return self._solve(self._chain, self._references, row.values[0], budget)
