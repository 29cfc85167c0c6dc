"""Every method, by its name on the wire. Each joins some mathematics in `shapley` to a model."""

from whyphi.explain.methods import closed_forms, games, networks
from whyphi.explain.methods.recipe import Recipe
from whyphi.explain.methods.sums import over_members
from whyphi.schemas.base import Method
from whyphi.shapley.sampling import ESTIMATORS

RECIPES: dict[Method, Recipe] = {
    "linear": over_members(closed_forms.LINEAR),
    "tree": over_members(closed_forms.TREE, [closed_forms.LINEAR]),
    "quadrature": over_members(closed_forms.QUADRATURE, [closed_forms.LINEAR, closed_forms.TREE]),
    "exact": games.ENUMERATION,
    "kernel": games.estimator_recipe(ESTIMATORS["kernel"], version=4),
    "permutation": games.estimator_recipe(ESTIMATORS["permutation"], version=2),
    "sampling": games.estimator_recipe(ESTIMATORS["sampling"], version=2),
    "deep": networks.DEEP,
    "gradient": networks.GRADIENT,
}

EXACT_METHODS = tuple(method for method, recipe in RECIPES.items() if recipe.kind == "exact")
"""In the order in which `auto` tries them, the cheapest first."""
