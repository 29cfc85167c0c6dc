"""One search's question, the budget that it has left, and the plans that it has found."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from whyphi.explain.decision import Boundary
from whyphi.models.model import Scorer
from whyphi.recourse.moves import Move
from whyphi.schemas.errors import InvalidInput
from whyphi.shapley.arrays import Flags, Floats
from whyphi.tables.rows import Rows

_CELLS_PER_CALL = 1 << 20
_LEAST_CHARGE = 16  # evaluations for one call, so that a budget also bounds the calls


class Found(NamedTuple):
    cost: float
    point: Floats  # a value for each move
    is_changed: Flags


class SearchProblem:
    """A *point* has one value for each move. All other features stay as they are in `row`."""

    def __init__(
        self,
        scorer: Scorer,
        goal: Boundary,
        row: Rows,
        moves: Sequence[Move],
        *,
        max_changes: int,
        n_plans: int,
        budget: int,
        gap: float | None,
    ) -> None:
        self.scorer, self.goal, self.row, self.moves = scorer, goal, row, list(moves)
        self.max_changes, self.n_plans = min(max_changes, len(moves)), n_plans
        self.budget, self.spent = budget, 0
        self.gap = gap  # a number that the model takes for a missing value
        self.present = np.array([move.present for move in moves])
        # Every plan that costs less than this is known. Infinite once the search is complete.
        self.proved_below = 0.0
        self.was_cut_short = False  # some point had to go without an answer
        self._cheapest: dict[bytes, Found] = {}  # for each set of features

    @property
    def left(self) -> int:
        return self.budget - self.spent

    def rows(self, points: Floats) -> Rows:
        values = self.row.values.repeat(len(points), axis=0)
        values[:, [move.column for move in self.moves]] = points
        return self.row._replace(values=values)

    def costs(self, points: Floats) -> Floats:
        """Each move's part of each point's cost."""
        return np.column_stack([m.cost(v) for m, v in zip(self.moves, points.T, strict=True)])

    def evaluate(self, points: Floats) -> Floats:
        """Ask the model how far past the cutoff each point is, and keep those that are past it.

        The margin is -inf where the model has no answer or the budget has ended.
        """
        margins = np.full(len(points), -np.inf)
        size = max(_CELLS_PER_CALL // self.row.values.size, 1)
        spans = [(at, min(at + size, len(points))) for at in range(0, len(points), size)][::-1]
        while spans:
            start, stop = spans.pop()
            if stop - start > self.left:
                self.was_cut_short, stop, spans = True, start + self.left, []
            if stop <= start:
                break
            self.spent += min(max(stop - start, _LEAST_CHARGE), self.left)
            try:
                outputs = self.scorer.predict(self.rows(points[start:stop]))[:, self.goal.target]
                margins[start:stop] = self.goal.sign * (self.goal.cutoff - outputs)
            except InvalidInput:  # halve the batch, to find the points that the model refuses
                if (middle := (start + stop) // 2) > start:
                    spans += [(middle, stop), (start, middle)]
        is_changed = points != self.present
        makes_gap = ((points == self.gap) & is_changed).any(axis=1)
        margins[makes_gap | ~np.isfinite(margins)] = -np.inf
        self.keep(points[(margins > 0) & (is_changed.sum(axis=1) <= self.max_changes)])
        return margins

    def keep(self, points: Floats) -> None:
        """Remember favourable points, if they are the cheapest for their sets of features."""
        costs, is_changed = self.costs(points).sum(axis=1), points != self.present
        order = np.argsort(costs, kind="stable")
        keys = np.packbits(is_changed[order], axis=1)
        for at in order[np.unique(keys.view(f"V{keys.shape[1]}"), return_index=True)[1]].tolist():
            known = self._cheapest.get(key := is_changed[at].tobytes())
            if known is None or costs[at] < known.cost:
                self._cheapest[key] = Found(float(costs[at]), points[at].copy(), is_changed[at])

    def plans(self, extra: int = 0) -> list[Found]:
        """The cheapest so far, without any that changes all the features of a cheaper one."""
        plans: list[Found] = []
        for found in sorted(self._cheapest.values(), key=lambda f: (f.cost, f.is_changed.sum())):
            if len(plans) == self.n_plans + extra:
                break
            if not any(found.is_changed[plan.is_changed].all() for plan in plans):
                plans.append(found)
        return plans
