"""Chooses the method and the budget for a request. Neither depends on the rows or on load."""

from typing import Literal, NamedTuple

from whyphi.explain.methods import EXACT_METHODS, RECIPES
from whyphi.explain.methods.games import count_players_differing, count_players_read
from whyphi.explain.methods.recipe import SolverContext
from whyphi.schemas.base import Method, Scale
from whyphi.schemas.decisions import DecisionRule
from whyphi.schemas.errors import invalid_field
from whyphi.schemas.explanations import Options
from whyphi.schemas.specs import ReasonCatalogue
from whyphi.shapley.pairs import MAX_DENSE_PLAYERS
from whyphi.shapley.sampling import best_estimator


class Choice(NamedTuple):
    """A method, with its budget for one row."""

    method: Method
    max_evaluations: int
    cost: int  # the most model evaluations that a row can take, or their equal in time
    why: str


class Plan(NamedTuple):
    """A request's options, checked against a model and with their defaults filled in."""

    options: Options
    scale: Scale
    target: int | None  # None: the class that is predicted for each row
    choice: Choice
    catalogue: ReasonCatalogue | None = None
    # A second computation, if catalogued reasons can't be read from this plan's own values.
    adverse: "Plan | None" = None
    rule: DecisionRule | None = None

    @property
    def parts(self) -> "tuple[Plan, ...]":
        """Each computation that a row needs: this plan, and `adverse` if there is one."""
        return (self,) if self.adverse is None else (self, self.adverse)


def choose(
    context: SolverContext,
    explainer: Method | Literal["auto"],
    *,
    cap: int | None,
    default: int,
    skip: Method | None = None,
) -> Choice:
    """Pick the method for `auto`, or check that the named one fits the model.

    `cap` is the caller's own limit on evaluations, and is never exceeded. Without one the budget is
    `default`, raised to the method's minimum if need be. `auto` passes over the method `skip`.
    """
    budget = default if cap is None else cap
    if explainer == "auto":
        reach = cap or default * context.scorer.traits.enumeration_discount
        method, why = _choose_for_auto(context, budget, reach, skip)
    else:
        method, why = explainer, "It was asked for."
    recipe = RECIPES[method]
    if objection := recipe.objection(context):
        offered = ", ".join(["auto", *fitting_methods(context)])
        message = f"{method!r} does not fit, because {objection}. These fit: {offered}."
        raise invalid_field("explainer", message, code="explainer_does_not_fit")
    cost = recipe.cost(context)
    if recipe.kind != "exact":
        if cap is not None and cap < cost:
            message = f"{method!r} needs at least {cost} evaluations for this model."
            raise invalid_field("max_evaluations", message, code="budget_too_small")
        cost = budget = max(budget, cost)
    if recipe.kind == "estimate" and cap is not None:  # it enumerates if it can afford to
        cost = min(cost, RECIPES["exact"].cost(context))
    return Choice(method, budget, cost, why)


def check_pairs(context: SolverContext, method: Method) -> None:
    """Raise unless the method can find this model's pairs."""
    recipe, n_players = RECIPES[method], context.references.n_players
    if recipe.cost_with_pairs is None:
        message = f"{method!r} gives no pairs. Use the explainer 'auto'."
        raise invalid_field("interactions", message, code="explainer_does_not_fit")
    if n_players > MAX_DENSE_PLAYERS and not (recipe.is_bulk and context.mixed_reads is None):
        message = (
            f"For this model and explainer, pairs are found among up to {MAX_DENSE_PLAYERS:,} "
            f"features or groups, and there are {n_players:,}. Put some features in groups."
        )
        raise invalid_field("interactions", message, code="too_costly")


def fitting_methods(context: SolverContext) -> list[Method]:
    """The methods that may be asked for by name, in alphabetical order."""
    return sorted(method for method, recipe in RECIPES.items() if not recipe.objection(context))


def estimator_for(context: SolverContext, budget: int) -> Method:
    """The sampling method with the smallest error for this model and budget."""
    n_players, n_differing = count_players_read(context), count_players_differing(context)
    return best_estimator(n_players, n_differing, len(context.references.weights), budget)


def _choose_for_auto(
    context: SolverContext, budget: int, reach: int, skip: Method | None
) -> tuple[Method, str]:
    """The first exact method that costs at most `reach`, or else an estimator, with the reason."""
    cause = context.scorer.traits.why_no_closed_form
    for method in EXACT_METHODS:
        recipe = RECIPES[method]
        if method != skip and not recipe.objection(context) and recipe.cost(context) <= reach:
            enumerable = f"{cause} Every coalition can be enumerated within {reach:,} evaluations."
            return method, recipe.why or enumerable
    why = f"{cause} Enumeration could take more than {reach:,} evaluations, so it is sampled."
    return estimator_for(context, budget), why
