from whyphi.explain.networks import NetworkSolver, objection
from whyphi.explain.recipe import Recipe
from whyphi.shapley import gradient

RECIPE = Recipe(
    "approximate",
    2,
    objection,
    lambda setting: gradient.FEWEST_ROUNDS,
    lambda setting: NetworkSolver(setting, gradient.solve),
)
