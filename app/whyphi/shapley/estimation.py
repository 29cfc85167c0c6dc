"""What every estimator shares: spending a budget on reference rows, and when to stop.

The game is a weighted mean of games with one reference row each. A row that the budget allows is
enumerated. An `Estimator` says only how to sample the others.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from whyphi.schemas.errors import invalid_field
from whyphi.shapley import draws, exact
from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.game import Budget, Game, Solution
from whyphi.shapley.spread import Spread

_CELLS_PER_CALL = 1 << 23  # hybrids times players
_HYBRIDS_PER_CALL = 1 << 17
# Leaving a row out costs more accuracy than sampling it thinly, so a heavy row is given more
# than its least only once it is this many times past being certain to be drawn.
_BREADTH_FIRST = 8
_FIRST_ROUND = 2000  # evaluations, when a tolerance is given
_LARGEST_GROWTH = 8  # from one round to the next


class Sample(NamedTuple):
    """The estimated values of the games of n reference rows."""

    values: Floats  # (n, players)
    spread: Spread  # (n, players)
    evaluations: int


class Estimator(NamedTuple):
    max_players: int
    # From the number of players that differ from a row to the fewest evaluations for it.
    least_per_reference: Callable[[Integers], Floats]
    # With fewer drawn rows, or fewer evaluations for each player, the errors don't hold.
    fewest_references: int
    fewest_per_player: int
    # From n rows, and an allowance for each that is too small to enumerate it.
    sample: Callable[[Game, Integers, Integers, np.random.Generator], Sample] | None

    def minimum(self, n_players: int, n_references: int) -> int:
        """The smallest budget that serves any row."""
        per_reference = int(self._least(np.array([n_players]))[0])
        sampled = max(
            per_reference * min(n_references, self.fewest_references),
            self.fewest_per_player * n_players,
        )
        return min(sampled, n_references * exact.count_hybrids(n_players))

    def solve(self, game: Game, budget: Budget) -> Solution:
        sizes = game.differs.sum(axis=1)
        minimum = self.minimum(int(sizes.max()), len(sizes))
        everything = exact.count_evaluations(game.differs)
        if budget.max_evaluations < min(minimum, everything):
            raise invalid_field("max_evaluations", f"this row needs at least {minimum}.")
        generator = np.random.default_rng(budget.seed)

        def estimate(allowance: int) -> Solution:
            if everything <= allowance:
                return exact.solve(game)
            return self._estimate(game, sizes, allowance, generator)

        cap = min(budget.max_evaluations, 1 << 53)
        if budget.tolerance is None:
            return estimate(cap)
        return _until(budget.tolerance, estimate, max(minimum, _FIRST_ROUND), cap, everything)

    def _least(self, sizes: Integers) -> Floats:
        return np.minimum(self.least_per_reference(sizes), all_hybrids(sizes))

    def _estimate(
        self, game: Game, sizes: Integers, allowance: int, generator: np.random.Generator
    ) -> Solution:
        least, most = self._least(sizes), all_hybrids(sizes)
        drawn = _choose(game, least, most, allowance, generator)
        chosen = drawn.references
        expanded = game.weights[chosen] / drawn.chances
        allowances = share(allowance, expanded * least[chosen], least[chosen], most[chosen])
        sample = self._sample(game, chosen, allowances, allowances >= most[chosen], generator)
        if len(chosen) == len(sizes):
            phi, spread = game.weights @ sample.values, sample.spread.total(game.weights**2)
        else:
            phi, influence, spread = draws.extend(game, drawn, sample.values)
            # The scatter between the drawn rows already holds the rest of their own variance.
            spread += sample.spread.total(influence**2 * drawn.chances)
        return Solution(phi, spread.standard_error(), sample.evaluations)

    def _sample(
        self,
        game: Game,
        references: Integers,
        allowances: Integers,
        whole: Flags,
        generator: np.random.Generator,
    ) -> Sample:
        values, variance, fourth_powers = np.zeros((3, len(references), game.differs.shape[1]))
        values[whole] = exact.reference_values(game, references[whole])
        evaluations = int(allowances[whole].sum())
        if self.sample is not None and not whole.all():
            part = self.sample(game, references[~whole], allowances[~whole], generator)
            values[~whole] = part.values
            variance[~whole] = part.spread.variance
            fourth_powers[~whole] = part.spread.fourth_powers
            evaluations += part.evaluations
        return Sample(values, Spread(variance, fourth_powers), evaluations)


def all_hybrids(sizes: Integers) -> Floats:
    """The evaluations to enumerate each row, capped far above any budget."""
    return np.maximum(2.0 ** np.minimum(sizes, 100) - 2, 0)


def evaluate_pairs(game: Game, references: Integers, coalitions: Flags) -> Floats:
    """The outputs (2, n) on n coalitions and on their complements."""
    both = np.concatenate([coalitions, game.differs[references] & ~coalitions])
    return game.evaluate(np.tile(references, 2), both).reshape(2, -1)


def share(total: int, claims: Floats, least: Floats, most: Floats) -> Integers:
    """Split a total in proportion to the claims, handing on whatever a row can't use."""

    def shares(level: float) -> Floats:
        return np.floor(np.clip(level * claims, least, most))

    unit = claims[claims > 0]
    low, high = 1 / unit.max(initial=1), (total + 1) / unit.min(initial=1)
    return shares(_largest(lambda level: shares(level).sum(), total, low / 2, high)).astype(
        np.int64
    )


def calls(evaluations: Integers, n_players: int) -> Iterator[slice]:
    """Group items with these costs into a few calls of bounded memory."""
    call = (np.cumsum(evaluations) - evaluations) // min(
        _CELLS_PER_CALL // n_players, _HYBRIDS_PER_CALL
    )
    edges = [0, *(np.flatnonzero(np.diff(call)) + 1).tolist(), len(call)]
    return map(slice, edges[:-1], edges[1:])


def _choose(
    game: Game, least: Floats, most: Floats, allowance: int, generator: np.random.Generator
) -> draws.Draw:
    """Every row if the allowance covers them, or else as many as it is sure to cover."""
    if least.sum() <= allowance:
        return draws.Draw(np.arange(len(least)), np.ones_like(least), game.weights)
    priorities = draws.priorities(game, least)
    ceilings = np.divide(most, least, out=np.ones_like(least), where=least > 0)

    def cost(level: float) -> float:
        wanted = level * priorities
        depth = np.clip(wanted / _BREADTH_FIRST, 1, ceilings)
        return float(least @ (np.minimum(wanted, 1) * depth))

    room = allowance - least.max()
    level = _largest(cost, room, room / (least @ priorities), 1 / priorities.min())
    chances = np.where(least > 0, np.minimum(level * priorities, 1), 1)
    chosen = draws.draw(chances, least, generator)
    return draws.Draw(chosen, chances[chosen], priorities[chosen])


def _largest(cost: Callable[[float], float], limit: float, low: float, high: float) -> float:
    """The largest level, to a thousandth, at which a rising cost is within the limit."""
    while high > 1.001 * low:
        middle = float(np.sqrt(low) * np.sqrt(high))
        low, high = (middle, high) if cost(middle) <= limit else (low, middle)
    return low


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
