from whyphi.explain.estimates import estimator_recipe
from whyphi.shapley import permutation

RECIPE = estimator_recipe(permutation.ESTIMATOR, version=2)
