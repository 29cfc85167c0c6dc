from typing import cast

import numpy as np

from whyphi.explain.games import count_players_read
from whyphi.explain.recipe import OutOfReach, Recipe, RowSolver, Setting
from whyphi.shapley import quadrature
from whyphi.shapley.forms import Linear, RbfMachine
from whyphi.shapley.game import Budget, Solution
from whyphi.tables.rows import Rows

# For each reference row, an estimator evaluates about this many hybrids in the same time.
_EVALUATIONS_PER_PLAYER = 8
# Of a hybrid's log-odds. A row that reaches this far takes about ten times the usual work.
_LARGEST_REACH = 500.0
_RELATIVE_ERROR = 1e-9


def _objection(setting: Setting) -> str | None:
    _, head, link = setting.scorer
    if isinstance(head, RbfMachine):
        return None if link.is_linear else "it serves an RBF machine only on the scale `raw`"
    if isinstance(head, Linear) and link.kind in ("logistic", "sigmoid"):
        return None
    return "it serves only RBF machines, and the probability of a binary logistic regression"


def _cost(setting: Setting) -> int:
    return _EVALUATIONS_PER_PLAYER * count_players_read(setting) * len(setting.references.rows)


class _MachineSolver(RowSolver):
    def __init__(self, setting: Setting) -> None:
        score, factor = setting.scorer.link.score_of(setting.target)
        machine = cast(RbfMachine, setting.scorer.head)
        self._machine = machine._replace(coefficients=factor * machine.coefficients[:, [score]])
        self._references = setting.references

    def solve(self, row: Rows, prediction: float, budget: Budget) -> Solution:
        own = row.values[0].copy()
        return Solution(quadrature.machine_values(self._machine, self._references, own))


class _SigmoidSolver(RowSolver):
    def __init__(self, setting: Setting) -> None:
        score, factor = setting.scorer.link.score_of(setting.target)
        head = cast(Linear, setting.scorer.head)
        self._references = setting.references
        self._coefficients = factor * head.coefficients[:, score]
        self._origins = factor * head.scores(setting.references.rows)[:, score]
        self._base_value = float(setting.references.weights @ setting.reference_outputs)

    def solve(self, row: Rows, prediction: float, budget: Budget) -> Solution:
        rows, weights, player_of_column, n_players = self._references
        shifts = np.zeros((len(rows), n_players))
        np.add.at(shifts.T, player_of_column, ((row.values - rows) * self._coefficients).T)
        reach = float(quadrature.reach(self._origins, shifts).max())
        if not reach <= _LARGEST_REACH:
            raise OutOfReach(f"Its hybrids reach log-odds of {reach:.3g}, past {_LARGEST_REACH:g}.")
        if quadrature.sigmoid_error(reach) > _RELATIVE_ERROR * max(prediction, self._base_value):
            raise OutOfReach("Its probability and the background's are too close to 0.")
        return Solution(quadrature.sigmoid_values(self._origins, shifts, weights))


def _prepare(setting: Setting) -> RowSolver:
    is_machine = isinstance(setting.scorer.head, RbfMachine)
    return _MachineSolver(setting) if is_machine else _SigmoidSolver(setting)


RECIPE = Recipe("exact", 1, _objection, _cost, _prepare)
