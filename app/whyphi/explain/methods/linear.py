from typing import cast

from whyphi.explain.recipe import BulkSolver, Recipe, Setting
from whyphi.shapley import linear
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forms import Linear


def _objection(setting: Setting) -> str | None:
    if not isinstance(setting.scorer.head, Linear):
        return "the model is not linear"
    if not setting.scorer.link.is_linear:
        return "the model is linear only before its link, on the scale `raw`"
    return None


class _Solver(BulkSolver):
    def __init__(self, setting: Setting) -> None:
        score, factor = setting.scorer.link.score_of(setting.target)
        coefficients = factor * cast(Linear, setting.scorer.head).coefficients[:, score]
        self._prepared = linear.prepare(coefficients, setting.references)

    def solve(self, rows: Floats, threads: int) -> Floats:
        return linear.shapley_values(self._prepared, rows)


RECIPE = Recipe("exact", 1, _objection, lambda setting: 0, _Solver)
