from whyphi.explain.estimates import estimator_recipe
from whyphi.shapley import kernel

RECIPE = estimator_recipe(kernel.ESTIMATOR, version=3)
