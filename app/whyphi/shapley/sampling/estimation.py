"""What every estimator shares: spending a budget on reference rows, and when to stop.

The game is a weighted mean of games with one reference row each. A row that the budget allows is
enumerated. An `Estimator` says only how to sample the others.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from whyphi.schemas.errors import invalid_field
from whyphi.shapley import enumeration
from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.game import Budget, Game, Solution
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.sampling.allocation import Costs, allocate, extrapolate
from whyphi.shapley.sampling.variance import Spread

_CELLS_PER_CALL = 1 << 23  # hybrids times players
_HYBRIDS_PER_CALL = 1 << 17
# An error worked out from a skewed sample is most often too small when the estimate is furthest
# off. This factor restores the coverage; docs/sampling-error.md says how it was set.
_CALIBRATION = 1.06
_FEWEST_REFERENCES = 24  # that a minimum budget allows for
_FIRST_ROUND = 2000  # evaluations, when a tolerance is given
_LARGEST_GROWTH = 8  # from one round to the next


class Sample(NamedTuple):
    """The estimated values of the games of n reference rows."""

    values: Floats  # (n, players)
    spread: Spread  # (n, players)
    evaluations: int


def all_hybrids(sizes: Integers) -> Floats:
    """The evaluations to enumerate each row, capped far above any budget."""
    return np.maximum(2.0 ** np.minimum(sizes, 100) - 2, 0)


class Estimator(NamedTuple):
    """How a method samples one reference row's game. By default it can only enumerate it."""

    max_players: int
    # From the number of players that differ from a row to the fewest evaluations for an estimate,
    # and to the fewest for an estimate with its variance.
    bare_cost: Callable[[Integers], Floats] = all_hybrids
    least_cost: Callable[[Integers], Floats] = all_hybrids
    # The standard errors need this many for each of a few rows, and this many for each player.
    safe_cost: Callable[[Integers], Floats] = all_hybrids
    fewest_per_player: int = 0
    # Takes n reference rows, and for each a number of evaluations too small to enumerate it.
    sample: Callable[[Game, Integers, Integers, np.random.Generator], Sample] | None = None

    def per_reference(self, n_differing: int) -> int:
        """The fewest evaluations for one reference row's values and their variance."""
        return int(_costs_by_size(self)[1, n_differing])

    def minimum(self, n_players: int, n_references: int) -> int:
        """The smallest budget that serves any row, with up to `max_players` players."""
        per_reference = int(_costs_by_size(self)[3, n_players])
        sampled = max(
            per_reference * min(n_references, _FEWEST_REFERENCES),
            self.fewest_per_player * n_players,
        )
        return min(sampled, n_references * enumeration.count_hybrids(n_players))

    def solve(self, game: Game, budget: Budget) -> Solution:
        """Estimate the values within the budget. They are exact if it covers every hybrid."""
        sizes = game.differs.sum(axis=1)
        widest = int(sizes.max())
        if widest > self.max_players:
            raise invalid_field("explainer", f"It serves up to {self.max_players:,} players.")
        minimum = self.minimum(widest, len(sizes))
        everything = enumeration.count_evaluations(game.differs)
        if budget.max_evaluations < min(minimum, everything):
            message = f"This row needs at least {min(minimum, everything)} evaluations."
            raise invalid_field("max_evaluations", message, code="budget_too_small")
        game, costs = _finite_only(game), Costs(*_costs_by_size(self)[:3].take(sizes, axis=1))
        generator = np.random.default_rng(budget.seed)

        def estimate(allowance: int) -> Solution:
            if everything <= allowance:
                return enumeration.solve(game)
            return self._estimate(game, costs, allowance, generator)

        cap = min(budget.max_evaluations, 1 << 53)
        try:
            if budget.tolerance is None:
                return estimate(cap)
            return _until(budget.tolerance, estimate, max(minimum, _FIRST_ROUND), cap, everything)
        except _NotFinite:
            return Solution(np.full(game.differs.shape[1], np.nan), converged=False)

    def _estimate(
        self, game: Game, costs: Costs, total: int, generator: np.random.Generator
    ) -> Solution:
        drawn, allowances = allocate(game, costs, total, generator)
        chosen = drawn.references
        sample = self._sample(game, chosen, allowances, allowances >= costs.most[chosen], generator)
        if costs.least.sum() <= total:
            phi = game.weights @ sample.values
            spread = sample.spread.total((_CALIBRATION * game.weights) ** 2)
        else:
            # A row's own variance stands for the share of it that is certain, and the scatter
            # between the rows for the rest.
            certain = np.where(allowances < costs.least[chosen], 0, drawn.chances)
            phi, influence, spread = extrapolate(game, drawn, sample.values, 1 - certain)
            spread += sample.spread.total((_CALIBRATION * influence) ** 2 * certain)
        can_matter = np.asarray(game.differs.any(axis=0))
        return Solution(phi, spread.standard_error(can_matter), sample.evaluations)

    def _sample(
        self,
        game: Game,
        references: Integers,
        allowances: Integers,
        whole: Flags,
        generator: np.random.Generator,
    ) -> Sample:
        if self.sample is not None and not whole.any():
            return self.sample(game, references, allowances, generator)
        values, variance, fourth_powers = np.zeros((3, len(references), game.differs.shape[1]))
        values[whole] = enumeration.reference_values(game, references[whole])
        evaluations = int(allowances[whole].sum())
        if self.sample is not None and not whole.all():
            part = self.sample(game, references[~whole], allowances[~whole], generator)
            values[~whole] = part.values
            variance[~whole] = part.spread.variance
            fourth_powers[~whole] = part.spread.fourth_powers
            evaluations += part.evaluations
        return Sample(values, Spread(variance, fourth_powers), evaluations)


@cache
def _costs_by_size(estimator: Estimator) -> Floats:
    """The fields of `Costs`, then the safe cost, by the players that differ: (4, players + 1)."""
    sizes = np.arange(estimator.max_players + 1)
    most = all_hybrids(sizes)
    costs = [estimator.bare_cost(sizes), estimator.least_cost(sizes), most]
    return np.asarray(np.clip([*costs, estimator.safe_cost(sizes)], 0, most))


def evaluate_pairs(game: Game, references: Integers, coalitions: Flags) -> Floats:
    """The outputs (2, n) on n coalitions and on their complements."""
    both = np.empty((2 * len(coalitions), coalitions.shape[1]), np.bool_)
    _pair_up(game.differs, references, coalitions, both)
    outputs = game.evaluate(references.repeat(2), both).reshape(-1, 2).T
    if game.observe:
        game.observe(references, coalitions, outputs)
    return outputs


@compiled(_nrt=False)
def _pair_up(differs: Flags, references: Integers, coalitions: Flags, both: Flags) -> None:
    """A kernel, since NumPy here makes `permutation` 7% slower on a small network."""
    for pair in range(len(coalitions)):
        held, possible = coalitions[pair], differs[references[pair]]
        inside, outside = both[2 * pair], both[2 * pair + 1]
        # Apart, so that both loops are vectorised.
        for player in range(len(held)):
            inside[player] = held[player]
        for player in range(len(held)):
            outside[player] = possible[player] & ~held[player]


def calls(evaluations: Integers, n_players: int) -> Iterable[slice]:
    """Group items with these costs into a few calls of bounded memory."""
    limit = min(_CELLS_PER_CALL // n_players, _HYBRIDS_PER_CALL)
    if evaluations.sum() <= limit:
        return [slice(None)]
    call = (np.cumsum(evaluations) - evaluations) // limit
    edges = [0, *(np.flatnonzero(np.diff(call)) + 1).tolist(), len(call)]
    return map(slice, edges[:-1], edges[1:])


class _NotFinite(Exception):
    """The model has no number for some hybrid, so the game has no values."""


def _finite_only(game: Game) -> Game:
    def evaluate(references: Integers, coalitions: Flags) -> Floats:
        # A model is never called without rows, which many refuse.
        outputs = game.evaluate(references, coalitions) if len(references) else np.empty(0)
        if not np.isfinite(outputs).all():
            raise _NotFinite
        return outputs

    return game._replace(evaluate=evaluate)


def _until(
    tolerance: float, estimate: Callable[[int], Solution], first: int, cap: int, everything: int
) -> Solution:
    """Estimate afresh with growing allowances until no standard error is above the tolerance.

    Each round is sized by the error of the one before, and shares no draws with it. So a run
    can't stop on the first lucky dip of a running error, which would make that error too small.
    """
    spent, allowance = 0, first
    while True:
        remaining = cap - spent
        # A round that might fail must leave room for a larger one, and for enumeration if it fits.
        is_last = 3 * allowance > remaining or everything <= min(2 * allowance, remaining)
        is_last |= remaining - allowance < everything <= remaining
        solution = estimate(remaining if is_last else allowance)
        spent += solution.evaluations
        error = 0.0 if solution.standard_error is None else float(solution.standard_error.max())
        if is_last or error <= tolerance:
            return solution._replace(evaluations=spent, converged=error <= tolerance)
        excess = error / max(tolerance, error / _LARGEST_GROWTH)
        allowance = int(allowance * np.clip(1.3 * excess**2, 2, _LARGEST_GROWTH))
