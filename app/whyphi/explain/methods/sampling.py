from whyphi.explain.estimates import estimator_recipe
from whyphi.shapley import sampling

RECIPE = estimator_recipe(sampling.ESTIMATOR, version=2)
