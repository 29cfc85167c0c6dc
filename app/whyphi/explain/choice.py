"""Which method answers a question, and with what budget. Never depends on the row or on load."""

from typing import Literal, NamedTuple

from whyphi.explain.games import count_players_differing, count_players_read
from whyphi.explain.methods import RECIPES
from whyphi.explain.recipe import Setting
from whyphi.models.model import BlackBox, Head, OffsetForest, forest_of
from whyphi.schemas.base import Method
from whyphi.schemas.errors import invalid_field
from whyphi.shapley.estimators import best_estimator
from whyphi.shapley.forest import Forest
from whyphi.shapley.forms import Linear, Network, RbfMachine

_EXACT_METHODS: tuple[Method, ...] = ("linear", "tree", "quadrature", "exact")

# Model evaluations per row: about 100 ms of work for a typical model of each family.
_LOCAL_BUDGETS = {
    Linear: 150_000,
    Forest: 120_000,
    OffsetForest: 120_000,
    Network: 100_000,
    RbfMachine: 30_000,
    BlackBox: 50_000,
}
_REMOTE_BUDGET = 10_000
# Enumerated hybrids share most of their paths through a tree, and sampled ones don't.
_FOREST_ENUMERATION_DISCOUNT = 8


class Choice(NamedTuple):
    method: Method
    max_evaluations: int
    why: str


def default_budget(head: Head) -> int:
    if isinstance(head, BlackBox) and head.is_remote:
        return _REMOTE_BUDGET
    return _LOCAL_BUDGETS[type(head)]


def choose(
    setting: Setting,
    explainer: Method | Literal["auto"],
    *,
    cap: int | None,
    default: int,
    skip: Method | None = None,
) -> Choice:
    """`cap` is the caller's own limit, which is hard; `default` rises to a method's minimum."""
    budget = default if cap is None else cap
    if explainer == "auto":
        is_discounted = cap is None and forest_of(setting.scorer.head) is not None
        reach = budget * _FOREST_ENUMERATION_DISCOUNT if is_discounted else budget
        method = _first_that_fits(setting, budget, reach, skip)
        why = _why(setting, method, reach)
    else:
        method, why = explainer, "It was asked for."
    if method not in RECIPES:
        raise invalid_field("explainer", f"There is no explainer {method!r}. {_offer(setting)}")
    recipe = RECIPES[method]
    if objection := recipe.objection(setting):
        message = f"{method!r} does not fit, because {objection}. {_offer(setting)}"
        raise invalid_field("explainer", message, code="explainer_does_not_fit")
    if recipe.kind != "exact":
        minimum = recipe.cost(setting)
        if cap is not None and cap < minimum:
            message = f"{method!r} needs at least {minimum} evaluations for this model."
            raise invalid_field("max_evaluations", message, code="budget_too_small")
        budget = max(budget, minimum)
    return Choice(method, budget, why)


def fitting_methods(setting: Setting) -> list[Method]:
    return [method for method, recipe in RECIPES.items() if recipe.objection(setting) is None]


def _offer(setting: Setting) -> str:
    return f"These fit: {', '.join(['auto', *fitting_methods(setting)])}."


def _first_that_fits(setting: Setting, budget: int, reach: int, skip: Method | None) -> Method:
    """An exact method may cost up to `reach`, and an estimator gets `budget`."""
    for method in _EXACT_METHODS:
        recipe = RECIPES[method]
        if method != skip and not recipe.objection(setting) and recipe.cost(setting) <= reach:
            return method
    return estimator_for(setting, budget)


def estimator_for(setting: Setting, budget: int) -> Method:
    n_players, n_differing = count_players_read(setting), count_players_differing(setting)
    return best_estimator(n_players, n_differing, len(setting.references.weights), budget)


def _why(setting: Setting, method: Method, reach: int) -> str:
    if method == "linear":
        return "The model is linear on this scale, so the values have a closed form."
    if method == "tree":
        return "The model is a sum of trees on this scale, so the values are computed exactly."
    if method == "quadrature":
        return "The model is a sum of products, so the values are integrated exactly."
    head = setting.scorer.head
    cause = head.reason if isinstance(head, BlackBox) else "No closed form applies on this scale."
    if method == "exact":
        return f"{cause} Every coalition can be enumerated within {reach:,} evaluations."
    return f"{cause} Enumeration could take more than {reach:,} evaluations, so it is sampled."
