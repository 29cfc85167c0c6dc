"""What a plan will take, worked out without running it. Never depends on load."""

import math
from typing import TYPE_CHECKING

import numpy as np

from whyphi.explain.games import GameSolver
from whyphi.explain.methods import RECIPES
from whyphi.models.model import forest_of
from whyphi.shapley.exact import count_evaluations
from whyphi.shapley.forest import LEAF
from whyphi.tables.rows import Rows

if TYPE_CHECKING:
    from whyphi.explain.engine import Engine, Plan

# What a default budget is sized to take.
_SECONDS_PER_BUDGET = 0.1
# `tree` weighs each leaf against the distinct ways in which reference rows meet its path. They
# grow about as the root of the background's size, until they fill a tree of that size.
_SECONDS_PER_LEAF_AND_PATTERN = 1e-9
_REFERENCES_PER_LEAF = 8


def evaluations_by_row(engine: "Engine", plan: "Plan", rows: Rows) -> list[int]:
    """The most model evaluations that each row can take, or their equal in time."""
    (method, budget, _), prepared = plan.choice, engine.prepared(plan.scale)
    if RECIPES[method].kind != "exact":
        if RECIPES[method].kind == "estimate" and plan.options.max_evaluations is not None:
            # An estimator enumerates if it can afford to.
            budget = min(budget, RECIPES["exact"].cost(prepared.setting(0)))
        return [budget] * len(rows.values)
    at_worst = RECIPES[method].cost(prepared.setting(0))
    if method != "exact" or at_worst <= engine.budgets[plan.scale]:
        return [at_worst] * len(rows.values)
    solver = prepared.solver(method, engine.solved_targets(plan)[0])
    assert isinstance(solver, GameSolver)
    encoded = prepared.scorer.encoder.encode(rows)
    return [
        count_evaluations(solver.game(Rows(row[None], encoded.unseen), 0.0).differs)
        for row in encoded.values
    ]


def evaluations_per_second(engine: "Engine", plan: "Plan") -> int:
    """On one core, for a typical model of this one's family."""
    return round(engine.budgets[plan.scale] / _SECONDS_PER_BUDGET)


def closed_form_seconds(engine: "Engine", plan: "Plan") -> float:
    """Roughly, for each row of a batch on one core. It errs high for shallow trees."""
    prepared = engine.prepared(plan.scale)
    forest = forest_of(prepared.scorer.head)
    if plan.choice.method != "tree" or forest is None:
        return 0.0
    leaves = int(np.count_nonzero(forest.left == LEAF))
    enough = _REFERENCES_PER_LEAF * leaves / max(len(forest.first_output), 1)
    references = min(len(prepared.setting(0).references.rows), enough)
    return _SECONDS_PER_LEAF_AND_PATTERN * leaves * math.sqrt(references)
