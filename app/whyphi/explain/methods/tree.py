from typing import cast

from whyphi.explain.recipe import BulkSolver, Recipe, Setting
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forest import Forest
from whyphi.shapley.tree import PreparedForest


def _objection(setting: Setting) -> str | None:
    if not isinstance(setting.scorer.head, Forest):
        return "the model is not a tree ensemble"
    if not setting.scorer.link.is_linear:
        return "the model is a sum of trees only before its link, on the scale `raw`"
    return None


class _Solver(BulkSolver):
    def __init__(self, setting: Setting) -> None:
        forest = cast(Forest, setting.scorer.head)
        score, factor = setting.scorer.link.score_of(setting.target)
        self._prepared = PreparedForest(
            forest, score, factor, setting.references, setting.memory_budget
        )
        self.nbytes = self._prepared.nbytes

    def solve(self, rows: Floats, threads: int) -> Floats:
        return self._prepared.shapley_values(rows, threads)


RECIPE = Recipe("exact", 1, _objection, lambda setting: 0, _Solver)
