"""The search for trees and linear heads, which proves its answers.

Each feature's values are grouped into *cells* that no tree tells apart. For trees alone, a cell's
nearest value stands for it. A linear term differs within a cell, so the cell is first given its
least cost together with its greatest gain. That bounds the answer, and the cells that the bound
relies on are divided until a real plan meets it.
"""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from whyphi.explain.decision import Boundary
from whyphi.models.encoders import Steps
from whyphi.models.links import Link
from whyphi.models.model import OffsetForest, Scorer, forest_of
from whyphi.models.trees import build_forest
from whyphi.recourse.branch_and_bound import Candidates, Columns, cheapest, restate
from whyphi.recourse.moves import Move
from whyphi.recourse.pieces import Trace, piece_starts
from whyphi.recourse.problem import SearchProblem
from whyphi.schemas.errors import InvalidInput
from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.forms import Linear

_WORK_PER_EVALUATION = 100  # the kernel's steps that take as long as one row through a forest
_EVALUATIONS_PER_ROUND = 200  # what setting up one run of the kernel is charged
_EVALUATIONS_PER_MOVE = 5  # and what laying out one move's cells anew is
_FEW_VALUES = 64  # so few are not worth grouping
_MAX_LISTED_VALUES, _MAX_LISTED_CELLS = 100_000, 10_000_000  # each is encoded in a whole row
_PARTS, _NEIGHBOURS = 16, 4  # a cell is divided into so many, along with its neighbours
# With a continuous linear term the least cost is only approached, and this is near enough.
_TOLERANCE = 1e-7
# Charged for such a change, or a plan could use a useless one that is smaller than the tolerance.
_CHARGE = 10 * _TOLERANCE

Pieces = dict[int, Floats | None]
"""By feature, the `piece_starts` of one scorer. It is filled as features are asked for."""


class _Cells(NamedTuple):
    """One move's cells. Cost never falls with distance from the cell `present`."""

    near: Floats  # each cell's value that is closest to the present one
    far: Floats
    at_near: Floats  # (cells, the feature's encoded columns)
    at_far: Floats
    present: int
    is_straight: bool  # within a cell, the encoded columns are linear


def solve(problem: SearchProblem, pieces: Pieces) -> bool:
    """Search, if the model's form allows it. Otherwise return False, having spent nothing."""
    scorer, head = problem.scorer, problem.scorer.head
    if not isinstance(head, Linear) and forest_of(head) is None:
        return False
    cells = []
    for move in problem.moves:
        if (found := _first_cells(problem, move, pieces)) is None:
            return False
        cells.append(found)
    encoded = scorer.encoder.encode(problem.row)
    n_scores = scorer.scores(encoded).shape[1]
    if (threshold := _threshold(scorer.link, problem.goal, n_scores)) is not None:
        _Search(problem, cells, encoded.values[0], *threshold).run()
        return True
    for place, (move, each) in enumerate(zip(problem.moves, cells, strict=True)):
        if not _has_linear_term(scorer, move):  # another search need only try one value a cell
            problem.moves[place] = replace(move, listed=np.sort(each.near))
    return False


def _threshold(link: Link, goal: Boundary, n_scores: int) -> tuple[Floats, float] | None:
    """Weights and a level such that the goal is `scores @ weights > level`, if there are any."""
    weights = np.zeros(n_scores)
    score, factor = link.score_of(goal.target)
    weights[score] = factor
    with np.errstate(all="ignore"):
        if link.is_linear:
            level = goal.cutoff
        elif link.kind == "exp":
            level = np.log(goal.cutoff)
        elif link.kind in ("logistic", "sigmoid"):
            level = logit(goal.cutoff)
        elif link.kind == "softmax" and n_scores == 2:
            weights[1 - score], level = -factor, logit(goal.cutoff)
        else:
            return None
    return (-goal.sign * weights, -goal.sign * float(level)) if np.isfinite(level) else None


def _has_linear_term(scorer: Scorer, move: Move) -> bool:
    is_offset = isinstance(scorer.head, OffsetForest) and scorer.encoder.sources[-1] == move.column
    return bool(is_offset) or isinstance(scorer.head, Linear)


def _first_cells(problem: SearchProblem, move: Move, pieces: Pieces) -> _Cells | None:
    """None if the move has too many values to list, and the encoder can't be seen through."""
    encoder, starts = problem.scorer.encoder, None
    if move.listed is None and move.count > _FEW_VALUES and isinstance(encoder, Steps):
        if move.column not in pieces:
            forest, row = forest_of(problem.scorer.head), problem.row.values[0]
            pieces[move.column] = piece_starts(encoder, forest, row, move.column)
        starts = pieces[move.column]
    if starts is None:
        if move.count > min(_MAX_LISTED_VALUES, _MAX_LISTED_CELLS // problem.row.values.size):
            return None
        return _cells(problem, move, move.values(), move.values())
    if _has_linear_term(problem.scorer, move):
        starts = np.append(starts, np.linspace(move.low, move.high, _FEW_VALUES)[:-1])
        starts = np.unique(np.append(starts, [move.present, np.nextafter(move.present, np.inf)]))
    ends = np.append(np.nextafter(starts[1:], -np.inf), np.inf)
    is_other = (starts > move.present) | (ends < move.present)
    return _cells(problem, move, starts[is_other], ends[is_other])


def _cells(problem: SearchProblem, move: Move, low: Floats, high: Floats) -> _Cells | None:
    """Cells from ascending ranges that don't hold the present value, which is added."""
    if move.listed is None:
        low, high = move.at_least(low.clip(min=move.low)), move.at_most(high.clip(max=move.high))
    is_kept = (low <= high) & ((low != problem.gap) | (high != problem.gap))
    low, high = low[is_kept], high[is_kept]
    # All other labels cost the same, so they go on one side.
    present = 0 if move.spread is None else int(np.searchsorted(low, move.present))
    near = np.concatenate([high[:present], [move.present], low[present:]])
    far = np.concatenate([low[:present], [move.present], high[present:]])
    values = np.append(near, far) if _has_linear_term(problem.scorer, move) else near
    encoder, row = problem.scorer.encoder, problem.row
    if isinstance(encoder, Steps):
        trace = Trace(encoder, row.values[0], move.column, values)
        columns, is_kept = trace.columns, ~trace.is_refused[: len(near)]
        is_straight = trace.is_straight
    else:
        rows = row.values.repeat(len(values), axis=0)
        rows[:, move.column] = values
        try:
            encoded = encoder.encode(row._replace(values=rows)).values
        except InvalidInput:
            return None
        columns, is_kept = encoded[:, encoder.sources == move.column], np.ones(len(near), bool)
        is_straight = False
    at_near, at_far = columns[: len(near)], columns[-len(near) :]
    if isinstance(problem.scorer.head, Linear):
        is_kept &= np.isfinite(at_near).all(axis=1)
    present = int(is_kept[:present].sum())
    near, far, at_near, at_far = (each[is_kept] for each in (near, far, at_near, at_far))
    return _Cells(near, far, at_near, at_far, present, is_straight)


class _Search:
    def __init__(
        self,
        problem: SearchProblem,
        cells: list[_Cells],
        row: Floats,
        weights: Floats,
        level: float,
    ) -> None:
        self.problem, self.cells, self.row, self.weights = problem, cells, row, weights
        head, sources = problem.scorer.head, problem.scorer.encoder.sources
        self.own = [np.flatnonzero(sources == move.column) for move in problem.moves]
        self.slopes = np.zeros(len(row))
        if isinstance(head, Linear):
            self.forest, self.slopes = build_forest([], head.intercept), head.coefficients @ weights
        elif forest := forest_of(head):
            self.forest = forest
            self.slopes[-1] = weights[0] if isinstance(head, OffsetForest) else 0.0
        is_linear = self.slopes != 0
        self.goal = level - self.forest.offset @ weights - row[is_linear] @ self.slopes[is_linear]
        self.is_continuous = [
            move.count == np.inf and bool(is_linear[own].any())
            for move, own in zip(problem.moves, self.own, strict=True)
        ]
        self.layouts = self._layouts()
        self._lay_out(self.layouts[0])

    def _layouts(self) -> list[list[_Cells]]:
        """Sets of cells that hold the best plan between them.

        Some best solution of a linear program has at most one value that is not at an end of its
        range. So continuous, straight terms take turns to be that one, which converges far sooner.
        """
        ends, rates = {}, {}
        for place, (move, cells) in enumerate(zip(self.problem.moves, self.cells, strict=True)):
            if self.is_continuous[place] and cells.is_straight:
                values = np.setdiff1d(np.append(cells.near, cells.far), move.present)
                ends[place] = _cells(self.problem, move, values, values) or cells
                gains = np.abs((cells.at_far - cells.at_near) @ self.slopes[self.own[place]])
                rates[place] = gains.sum() / (move.cost(cells.far) - move.cost(cells.near)).sum()
        return [
            [c if place == free else ends.get(place, c) for place, c in enumerate(self.cells)]
            for free in sorted(ends, key=rates.__getitem__, reverse=True) or [-1]
        ]

    def run(self) -> None:
        """Find the plans one after another, each among the sets of features that are left."""
        problem = self.problem
        taken, is_proved = np.zeros((0, len(self.cells)), bool), True
        for remaining in range(problem.n_plans, 0, -1):
            # The first plans matter most, and some budget is left for polishing unproved ones.
            share = 0.9 if remaining == 1 else 0.6
            point, is_complete = self._next_plan(taken, problem.spent + int(share * problem.left))
            is_proved &= is_complete
            if point is None:
                problem.proved_below = np.inf if is_proved else problem.proved_below
                return
            problem.keep(point[None])
            if is_proved:
                cost = problem.costs(point[None]).sum(axis=1)[0]
                problem.proved_below = max(problem.proved_below, cost)
            taken = np.vstack([taken, point != problem.present])

    def _next_plan(self, taken: Flags, until: int) -> tuple[Floats | None, bool]:
        """The cheapest point that was found, and whether there is none cheaper."""
        best, limit, is_proved = None, np.inf, True
        tolerance = _TOLERANCE if any(self.is_continuous) else 0.0
        waiting = deque(self.layouts)
        while waiting and self.problem.spent < until:
            if (cells := waiting.popleft()) is not self.cells:
                self._lay_out(cells)
                self.problem.spent += min(_EVALUATIONS_PER_MOVE * len(cells), self.problem.left)
            bound, cost, is_complete = self._run(self.hopeful, taken, limit - tolerance, until)
            is_proved &= is_complete
            if bound is not None and self.is_exact[bound].all():
                best, limit = self.values[bound], cost
            elif bound is not None:
                real, limit, _ = self._run(self.real, taken, limit, until)
                best = best if real is None else self.values[real]
                if finer := self._divided(bound):
                    waiting.append(finer)
                is_proved &= finer is not None
        return best, is_proved and not waiting

    def _run(
        self, candidates: Candidates, taken: Flags, limit: float, until: int
    ) -> tuple[Integers | None, float, bool]:
        problem = self.problem
        point, cost, is_complete, work = cheapest(
            self.forest,
            self.columns,
            self.trees,
            candidates,
            float(self.goal),
            problem.max_changes,
            taken,
            float(limit),
            (until - problem.spent) * _WORK_PER_EVALUATION,
        )
        charge = work // _WORK_PER_EVALUATION + min(_EVALUATIONS_PER_ROUND, problem.budget // 200)
        problem.spent += min(charge + 1, problem.left)
        return point if cost < limit else None, cost, is_complete

    def _lay_out(self, layout: list[_Cells]) -> None:
        """Number the cells through all moves, as the kernel takes them."""
        self.cells = layout
        start = np.cumsum([0, *(len(cells.near) for cells in self.cells)])
        present = start[:-1] + [cells.present for cells in self.cells]
        feature, offset = np.full(len(self.row), -1), np.zeros(len(self.row), np.int64)
        is_monotone, size, parts = np.zeros(len(self.row), bool), 0, []
        for place, (move, cells) in enumerate(zip(self.problem.moves, self.cells, strict=True)):
            own, count = self.own[place], len(cells.near)
            feature[own], offset[own] = place, size + count * np.arange(len(own)) - start[place]
            size += cells.at_near.size
            before, after = cells.at_near[:-1], cells.at_near[1:]
            is_monotone[own] = (before <= after).all(axis=0) | (before >= after).all(axis=0)
            is_monotone[own] &= ~np.isnan(cells.at_near[0])
            is_linear = self.slopes[own] != 0
            near, far = (
                (ends - self.row[own])[:, is_linear] * self.slopes[own][is_linear]
                for ends in (cells.at_near, cells.at_far)
            )
            hope = np.maximum(near, far).sum(axis=1)
            near, far = near.sum(axis=1), far.sum(axis=1)
            values = np.where(near >= far, cells.near, cells.far)
            charge = _CHARGE * self.is_continuous[place] * (values != move.present)
            costs = move.cost(cells.near) + charge, move.cost(values) + charge
            parts.append([values, hope == near, costs[0], hope, costs[1], np.maximum(near, far)])
        self.values, self.is_exact, *numbers = map(np.concatenate, zip(*parts, strict=True))
        self.hopeful = Candidates(start, present, *numbers[:2])
        self.real = Candidates(start, present, *numbers[2:])
        encoded = np.concatenate([cells.at_near.T.ravel() for cells in self.cells])
        self.columns = Columns(self.row, feature, offset, is_monotone, encoded)
        self.trees = restate(self.forest, self.weights, self.columns, start)

    def _divided(self, bound: Integers) -> list[_Cells] | None:
        """The cells, with those around a point divided. None if that makes no more."""
        layout = self.cells.copy()
        for place, (move, cells) in enumerate(zip(self.problem.moves, self.cells, strict=True)):
            at = bound[place] - self.hopeful.start[place]
            low, high = np.minimum(cells.near, cells.far), np.maximum(cells.near, cells.far)
            is_wide = (low < high) & (np.abs(np.arange(len(low)) - at) <= _NEIGHBOURS)
            if at == cells.present or not is_wide.any():
                continue
            cuts = np.linspace(low[is_wide], high[is_wide], _PARTS + 1)[1:].ravel()
            cuts = np.setdiff1d(cuts, low)
            low = np.sort(np.append(np.delete(low, cells.present), cuts))
            high = np.sort(np.append(np.delete(high, cells.present), np.nextafter(cuts, -np.inf)))
            layout[place] = _cells(self.problem, move, low, high) or cells
        return layout if sum(len(cells.near) for cells in layout) > len(self.values) else None
