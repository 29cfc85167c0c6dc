from typing import cast

import numpy as np

from whyphi.explain.recipe import BulkSolver, Recipe, Setting
from whyphi.models.model import OffsetForest, forest_of
from whyphi.shapley import linear
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forest import Forest
from whyphi.shapley.tree import PreparedForest


def _objection(setting: Setting) -> str | None:
    if forest_of(setting.scorer.head) is None:
        return "the model is not a tree ensemble"
    if not setting.scorer.link.is_linear:
        return "the model is a sum of trees only before its link, on the scale `raw`"
    return None


class _Solver(BulkSolver):
    def __init__(self, setting: Setting) -> None:
        forest = cast(Forest, forest_of(setting.scorer.head))
        score, factor = setting.scorer.link.score_of(setting.target)
        self._prepared = PreparedForest(
            forest, score, factor, setting.references, setting.memory_budget
        )
        self.nbytes = self._prepared.nbytes
        self._offset = None
        if isinstance(setting.scorer.head, OffsetForest):
            # Shapley values are additive, so the offset's are those of a linear model.
            coefficients = np.zeros(len(setting.references.player_of_column))
            coefficients[-1] = factor
            self._offset = linear.prepare(coefficients, setting.references)

    def solve(self, rows: Floats, threads: int) -> Floats:
        phi = self._prepared.shapley_values(rows, threads)
        return phi if self._offset is None else phi + linear.shapley_values(self._offset, rows)


RECIPE = Recipe("exact", 1, _objection, lambda setting: 0, _Solver)
