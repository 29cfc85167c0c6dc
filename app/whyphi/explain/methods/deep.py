from whyphi.explain.networks import NetworkSolver, objection
from whyphi.explain.recipe import Recipe, Setting
from whyphi.shapley import deep


def _prepare(setting: Setting) -> NetworkSolver:
    return NetworkSolver(
        setting, lambda chain, references, row, budget: deep.solve(chain, references, row)
    )


RECIPE = Recipe("approximate", 1, objection, lambda setting: len(setting.references.rows), _prepare)
