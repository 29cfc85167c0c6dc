"""One module for each method, named as on the wire, which joins `shapley` to a `Scorer`."""

from importlib import import_module
from pkgutil import iter_modules
from typing import cast

from whyphi.explain.recipe import Recipe
from whyphi.schemas.base import Method

RECIPES: dict[Method, Recipe] = {
    cast(Method, module.name): import_module(f"{__name__}.{module.name}").RECIPE
    for module in iter_modules(__path__)
}
