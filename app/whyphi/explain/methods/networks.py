"""`deep` and `gradient`, which look inside a dense network and only approximate Shapley values."""

from collections.abc import Callable
from typing import cast

import numpy as np

from whyphi.explain.methods.games import COUPLING_LINKS
from whyphi.explain.methods.recipe import MIXES, Recipe, RowSolver, SolverContext
from whyphi.models.links import LinkKind
from whyphi.shapley import gradients
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forms import Network
from whyphi.shapley.game import Budget, EncodedBackground, Solution
from whyphi.shapley.gradients import Curve, LinkedNetwork, Stage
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


def _objection(context: SolverContext) -> str | None:
    if not isinstance(context.scorer.head, Network):
        return "the model is not a dense network"
    return None if context.mixed_reads is None else MIXES


class _NetworkSolver(RowSolver):
    """Hands the network, with its link as one more stage, and each row to `solve`."""

    def __init__(
        self,
        context: SolverContext,
        solve: Callable[[LinkedNetwork, EncodedBackground, Floats, Budget], Solution],
    ) -> None:
        layers, link = cast(Network, context.scorer.head).layers, context.scorer.link
        weights, softmax_target = np.eye(len(layers[-1].bias)), None
        score, factor = link.score_of(context.target)
        if link.kind in COUPLING_LINKS:
            softmax_target = score
        else:
            weights = weights[:, [score]]
        last = Stage(factor * weights, np.zeros(weights.shape[1]), _CURVES[link.kind])
        self._network = LinkedNetwork((*(Stage(*layer) for layer in layers), last), softmax_target)
        self._references = context.references
        self._solve = solve

    def solve(self, row: Rows, prediction: float, budget: Budget) -> Solution:
        return self._solve(self._network, self._references, row.values[0], budget)


def _deep(
    network: LinkedNetwork, references: EncodedBackground, row: Floats, budget: Budget
) -> Solution:
    return gradients.deep_lift(network, references, row)


DEEP = Recipe(
    "approximate",
    1,
    _objection,
    lambda context: len(context.references.rows),
    lambda context: _NetworkSolver(context, _deep),
    cost_with_pairs=None,
)
GRADIENT = Recipe(
    "approximate",
    2,
    _objection,
    lambda context: gradients.FEWEST_ROUNDS,
    lambda context: _NetworkSolver(context, gradients.expected_gradients),
    cost_with_pairs=None,
)
