"""A setting and a row become a game, for the methods that only evaluate the model."""

from collections.abc import Callable

import numpy as np

from whyphi.explain.recipe import RowSolver, Setting
from whyphi.models.model import Head
from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.forest import LEAF, Forest
from whyphi.shapley.forms import Linear, Network
from whyphi.shapley.game import Budget, Game, Solution
from whyphi.tables.rows import Rows

_CELLS_PER_BLOCK = 1 << 20


def columns_read(head: Head, n_columns: int) -> Flags:
    """False for each encoded column that can't change any score."""
    if isinstance(head, Forest):
        return np.bincount(head.column[head.left != LEAF], minlength=n_columns) > 0
    if isinstance(head, Linear | Network):
        weights = head.coefficients if isinstance(head, Linear) else head.layers[0].weights
        return np.count_nonzero(weights, axis=1) > 0
    return np.ones(n_columns, np.bool_)


def count_players_read(setting: Setting) -> int:
    """How many players could differ from a reference row."""
    players = setting.references.player_of_column
    return len(np.unique(players[columns_read(setting.scorer.head, len(players))]))


class GameSolver(RowSolver):
    """Hands each row's game to `solve`."""

    def __init__(self, setting: Setting, solve: Callable[[Game, Budget], Solution]) -> None:
        self._setting = setting
        self._solve = solve
        self._read = columns_read(setting.scorer.head, setting.references.rows.shape[1])

    def solve(self, row: Rows, prediction: float, budget: Budget) -> Solution:
        return self._solve(self.game(row, prediction), budget)

    def game(self, row: Rows, prediction: float) -> Game:
        """`row` is one encoded row, and `prediction` is the explained output on it."""
        scorer, target, background, reference_outputs, _ = self._setting
        step = max(_CELLS_PER_BLOCK // row.values.size, 1)

        def evaluate(references: Integers, coalitions: Flags) -> Floats:
            outputs = np.empty(len(references))
            for start in range(0, len(references), step):
                block = slice(start, start + step)
                from_row = coalitions[block][:, background.player_of_column]
                hybrids = np.where(from_row, row.values, background.rows[references[block]])
                scores = scorer.scores(Rows(np.ascontiguousarray(hybrids), row.unseen))
                outputs[block] = scorer.link.apply(scores)[:, target]
            return outputs

        return Game(evaluate, self._differs(row), background.weights, prediction, reference_outputs)

    def _differs(self, row: Rows) -> Flags:
        rows, _, player_of_column, n_players = self._setting.references
        same = (rows == row.values) | (np.isnan(rows) & np.isnan(row.values))
        references, columns = np.nonzero(~same & self._read)
        differs = np.zeros((len(rows), n_players), np.bool_)
        differs[references, player_of_column[columns]] = True
        return differs
