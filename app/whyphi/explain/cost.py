"""Estimates the work in a plan without running it. The estimate never depends on load."""

import math
from typing import NamedTuple

import numpy as np

from whyphi.explain.engine import Engine
from whyphi.explain.methods import RECIPES
from whyphi.explain.plan import Plan
from whyphi.models.model import forests_in
from whyphi.shapley.enumeration import count_evaluations
from whyphi.shapley.forest import LEAF
from whyphi.shapley.pairs import count_pairs
from whyphi.tables.rows import ParsedRows

# A model's default budget is sized to take this long on one core.
_SECONDS_PER_BUDGET = 0.1
# `tree` weighs each leaf against the distinct ways in which background rows meet its path. They
# grow about as the root of the background's size, until they fill a tree of that size.
_SECONDS_PER_LEAF_AND_PATTERN = 1e-9
_REFERENCES_PER_LEAF = 8
# Behind a front that mixes features there are no tables, and each background row takes its share.
_SECONDS_PER_LEAF_AND_MIXED_ROW = 4e-9
_SECONDS_PER_FRONT_ROW = 1e-6
_TREE_TIME_WITH_PAIRS = 5  # times that without
_SECONDS_PER_PAIR_RETURNED = 2e-6
_SECONDS_PER_HYBRID_AND_PAIR = 4e-10


def evaluations_by_row(engine: Engine, plan: Plan, parsed: ParsedRows) -> list[int]:
    """The most model evaluations that each row can take for one part of a plan."""
    if plan.choice.method != "exact" or plan.choice.cost <= engine.budgets[plan.scale]:
        factor = RECIPES[plan.choice.method].cost_with_pairs if plan.options.interactions else 1
        return [plan.choice.cost * (factor or 1)] * len(parsed.rows.values)
    # Only the players that differ from a background row are enumerated, so count those.
    rows = engine.background.stand_in(parsed.rows, parsed.errors)
    return [count_evaluations(game.differs) for game in engine.games(plan, rows, predict=False)]


def evaluations_per_second(engine: Engine, plan: Plan) -> int:
    """On one core, for a typical model of this one's family."""
    seconds = _SECONDS_PER_BUDGET
    if plan.options.interactions:  # each hybrid is then added to every pair
        n_pairs = count_pairs(len(engine.players.names))
        seconds += _SECONDS_PER_HYBRID_AND_PAIR * n_pairs * engine.budgets[plan.scale]
    return max(round(engine.budgets[plan.scale] / seconds), 1)


def tree_seconds_per_row(engine: Engine, plan: Plan) -> float:
    """What `tree`, and a front, take for each row of a batch on one core. It errs high."""
    seconds = 0.0
    for part in plan.parts:
        prepared = engine.prepared(part.scale)
        for forest in forests_in(prepared.scorer.head) if part.choice.method == "tree" else ():
            leaves = int(np.count_nonzero(forest.left == LEAF))
            enough = _REFERENCES_PER_LEAF * leaves / max(len(forest.first_output), 1)
            references = min(len(prepared.references.rows), enough)
            seconds += _SECONDS_PER_LEAF_AND_PATTERN * leaves * math.sqrt(references)
            if prepared.front and prepared.front.mixed_reads is not None:
                seconds += _SECONDS_PER_LEAF_AND_MIXED_ROW * leaves * len(prepared.references.rows)
        if prepared.front:
            seconds += _SECONDS_PER_FRONT_ROW * prepared.front.rows_per_row
    if n_pairs := engine.count_pairs(plan):
        return _TREE_TIME_WITH_PAIRS * seconds + _SECONDS_PER_PAIR_RETURNED * n_pairs
    return seconds


class CostEstimate(NamedTuple):
    """The work in some rows, in rough seconds of one core."""

    rows: int
    model_seconds: float = 0.0  # spent evaluating the model
    tree_seconds: float = 0.0  # spent in the method `tree`, if there are several rows
    evaluations: int = 0  # the most that the model is asked for


def estimate_cost(engine: Engine, plan: Plan, parsed: ParsedRows) -> CostEstimate:
    rows = len(parsed.rows.values)
    evaluations = sum(sum(evaluations_by_row(engine, part, parsed)) for part in plan.parts)
    # An enumeration's count can be too large for a float.
    model_seconds = min(evaluations, 10**30) / evaluations_per_second(engine, plan)
    tree_seconds = rows * tree_seconds_per_row(engine, plan) if rows > 1 else 0.0
    return CostEstimate(rows, model_seconds, tree_seconds, evaluations)
