"""The methods that are exact without evaluating the model: `linear`, `tree` and `quadrature`."""

import threading
from typing import cast

import numpy as np

from whyphi.explain.methods.games import count_players_read
from whyphi.explain.methods.recipe import (
    MIXES,
    BulkSolver,
    OutOfReach,
    Recipe,
    RowSolver,
    SolverContext,
)
from whyphi.models.model import OffsetForest, forest_of
from whyphi.shapley import linear, quadrature
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forest import Forest
from whyphi.shapley.forms import Linear, RbfMachine
from whyphi.shapley.game import Budget, Solution
from whyphi.shapley.mixtures.table import Mixtures, linear_pairs, linear_values
from whyphi.shapley.mixtures.walk import forest_values
from whyphi.shapley.pairs import Pairs
from whyphi.shapley.tree import PreparedForest
from whyphi.shapley.tree.pairs import PreparedPairs
from whyphi.tables.rows import Rows

# For each reference row, an estimator evaluates about this many hybrids in the same time.
_EVALUATIONS_PER_PLAYER = 8
# Of a hybrid's log-odds. A row that reaches this far takes about ten times the usual work.
_LARGEST_REACH = 500.0
_RELATIVE_ERROR = 1e-9


def _linear_objection(context: SolverContext) -> str | None:
    if not isinstance(context.scorer.head, Linear):
        return "the model is not linear"
    if not context.scorer.link.is_linear:
        return "the model is linear only before its link, on the scale `raw`"
    return None


class _LinearSolver(BulkSolver):
    def __init__(self, context: SolverContext) -> None:
        score, factor = context.scorer.link.score_of(context.target)
        coefficients = factor * cast(Linear, context.scorer.head).coefficients[:, score]
        self._prepared = linear.prepare(coefficients, context.references)
        self._weights = context.references.weights

    def solve(self, rows: Floats, threads: int) -> Floats:
        return linear.shapley_values(self._prepared, rows)

    def solve_pairs(self, rows: Floats, count: int, threads: int) -> Pairs:
        return Pairs.zeros(len(rows), count, self._prepared.n_players)

    def solve_mixed(self, mixtures: Mixtures, prediction: float, budget: Budget) -> Solution:
        terms = mixtures, self._prepared.coefficients, self._weights
        return Solution(
            linear_values(*terms), pairs=linear_pairs(*terms) if budget.with_pairs else None
        )


def _tree_objection(context: SolverContext) -> str | None:
    if forest_of(context.scorer.head) is None:
        return "the model is not a tree ensemble"
    if not context.scorer.link.is_linear:
        return "the model is a sum of trees only before its link, on the scale `raw`"
    return None


class _TreeSolver(BulkSolver):
    def __init__(self, context: SolverContext) -> None:
        forest = cast(Forest, forest_of(context.scorer.head))
        score, factor = context.scorer.link.score_of(context.target)
        self._forest, self._score, self._factor = forest, score, factor
        self._weights = context.references.weights
        if context.mixed_reads is None:  # else no row would use the tables
            self._prepared = PreparedForest(
                forest, score, factor, context.references, context.memory_budget
            )
            self.nbytes = self._prepared.nbytes
            self.is_ready_for_pairs = False
        self._context, self._lock = context, threading.Lock()
        self._offset = None
        if isinstance(context.scorer.head, OffsetForest):
            # Shapley values are additive, so the offset's are those of a linear model.
            coefficients = np.zeros(len(context.references.player_of_column))
            coefficients[-1] = factor
            self._offset = linear.prepare(coefficients, context.references)

    def solve(self, rows: Floats, threads: int) -> Floats:
        phi = self._prepared.shapley_values(rows, threads)
        return phi if self._offset is None else phi + linear.shapley_values(self._offset, rows)

    def prepare_pairs(self) -> None:
        with self._lock:
            if not self.is_ready_for_pairs:
                references, left = (
                    self._context.references,
                    self._context.memory_budget - self.nbytes,
                )
                self._pairs = PreparedPairs(
                    self._forest, self._score, self._factor, references, left
                )
                self.nbytes += self._pairs.nbytes
                self.is_ready_for_pairs = True

    def solve_pairs(self, rows: Floats, count: int, threads: int) -> Pairs:
        self.prepare_pairs()
        return self._pairs.largest(rows, count, threads)  # an offset is added, so it has none

    def solve_mixed(self, mixtures: Mixtures, prediction: float, budget: Budget) -> Solution:
        pairs = np.zeros((self._context.references.n_players,) * 2) if budget.with_pairs else None
        phi = forest_values(self._forest, self._score, mixtures, self._weights, pairs)
        if phi is None:
            raise OutOfReach("A path through a tree depends on too many features.")
        phi = phi * self._factor + 0.0  # adding 0 mends the -0.0 that a negative factor makes
        if self._offset is not None:
            phi += linear_values(mixtures, self._offset.coefficients, self._weights)
        if pairs is not None:
            pairs = pairs * self._factor + 0.0
            if self._offset is not None:
                pairs += linear_pairs(mixtures, self._offset.coefficients, self._weights)
        return Solution(phi, pairs=pairs)


def _quadrature_objection(context: SolverContext) -> str | None:
    _, head, link = context.scorer
    if context.mixed_reads is not None:
        return MIXES
    if isinstance(head, RbfMachine):
        return None if link.is_linear else "it serves an RBF machine only on the scale `raw`"
    if isinstance(head, Linear) and link.kind in ("logistic", "sigmoid"):
        return None
    return "it serves only RBF machines, and the probability of a binary logistic regression"


def _quadrature_cost(context: SolverContext) -> int:
    return _EVALUATIONS_PER_PLAYER * count_players_read(context) * len(context.references.rows)


class _MachineSolver(RowSolver):
    def __init__(self, context: SolverContext) -> None:
        score, factor = context.scorer.link.score_of(context.target)
        machine = cast(RbfMachine, context.scorer.head)
        self._machine = machine._replace(coefficients=factor * machine.coefficients[:, [score]])
        self._references = context.references

    def solve(self, row: Rows, prediction: float, budget: Budget) -> Solution:
        game = self._machine, self._references, row.values[0].copy()
        pairs = quadrature.machine_pairs(*game) if budget.with_pairs else None
        return Solution(quadrature.machine_values(*game), pairs=pairs)


class _SigmoidSolver(RowSolver):
    def __init__(self, context: SolverContext) -> None:
        score, factor = context.scorer.link.score_of(context.target)
        head = cast(Linear, context.scorer.head)
        self._references = context.references
        self._coefficients = factor * head.coefficients[:, score]
        self._origins = factor * head.scores(context.references.rows)[:, score]
        self._base_value = float(context.references.weights @ context.reference_outputs)

    def solve(self, row: Rows, prediction: float, budget: Budget) -> Solution:
        rows, weights, player_of_column, n_players = self._references
        shifts = np.zeros((len(rows), n_players))
        np.add.at(shifts.T, player_of_column, ((row.values - rows) * self._coefficients).T)
        reach = float(quadrature.reach(self._origins, shifts).max())
        if not reach <= _LARGEST_REACH:
            raise OutOfReach(f"Its hybrids reach log-odds of {reach:.3g}, past {_LARGEST_REACH:g}.")
        if quadrature.sigmoid_error(reach) > _RELATIVE_ERROR * max(prediction, self._base_value):
            raise OutOfReach("Its probability and the background's are too close to 0.")
        game = self._origins, shifts, weights
        pairs = quadrature.sigmoid_pairs(*game) if budget.with_pairs else None
        return Solution(quadrature.sigmoid_values(*game), pairs=pairs)


def _quadrature_solver(context: SolverContext) -> RowSolver:
    is_machine = isinstance(context.scorer.head, RbfMachine)
    return _MachineSolver(context) if is_machine else _SigmoidSolver(context)


LINEAR = Recipe(
    "exact",
    1,
    _linear_objection,
    lambda context: 0,
    _LinearSolver,
    is_bulk=True,
    why="The model is linear on this scale, so the values have a closed form.",
)
TREE = Recipe(
    "exact",
    1,
    _tree_objection,
    lambda context: 0,
    _TreeSolver,
    is_bulk=True,
    why="The model is a sum of trees on this scale, so the values are computed exactly.",
)
QUADRATURE = Recipe(
    "exact",
    1,
    _quadrature_objection,
    _quadrature_cost,
    _quadrature_solver,
    why="The model is a sum of products, so the values are integrated exactly.",
    cost_with_pairs=8,
)
