"""Estimates interaction indices: a surrogate for each reference row, and a sample of its errors.

Only v(S) + v(complement) bears on the indices, and an estimator of phi uses only their difference.
So its draws are free data, to which each reference row's surrogate is fitted. The surrogate's
indices are known in closed form. What it misses is estimated from a second, independent sample,
so a poor surrogate costs accuracy but adds no bias, and phi is what it would be without pairs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from whyphi.shapley import enumeration
from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.game import Budget, Game, Solution
from whyphi.shapley.pairs import weigh_hybrids
from whyphi.shapley.sampling.estimation import Estimator, all_hybrids, calls, evaluate_pairs
from whyphi.shapley.sampling.variance import Spread

_FEWEST_DRAWS = 100
_MOST_CELLS = 1 << 25  # draws times players, in either sample
_MOST_FITTED = 600  # draws of one reference row
_MOST_TERMS = 160  # single pairs in one surrogate
_PENALTY = 0.2


class _Draws(NamedTuple):
    """Coalitions that were evaluated together with their complements."""

    references: Integers  # (n,)
    coalitions: Flags  # (n, players)
    outputs: Floats  # (n, 2)


class _Surrogate(NamedTuple):
    """With signs of 1 inside a coalition and -1 outside it, a weighted sum of products of signs.

    The terms are single pairs, and then the sums over all sets of two and of four players of the
    products of their signed effects. Those are how a smooth function of a sum bends.
    """

    players: Integers  # those that differ from the reference row
    effects: Floats  # (players,), of length 1
    first: Integers  # (single pairs,), places in `players`
    second: Integers
    coefficients: Floats = np.empty(0)

    def terms(self, coalitions: Flags) -> Floats:
        """(terms, n), each less its value on the full coalition."""
        signs = np.ones((len(self.players), len(coalitions) + 1))
        signs[:, 1:] = 2.0 * coalitions[:, self.players].T - 1
        total, cubes = self.effects @ signs, self.effects**3 @ signs
        square = total * total
        fours = (square * (square - 6) + 8 * total * cubes) / 24  # by Newton's identities
        terms = np.vstack([signs[self.first] * signs[self.second], square / 2, fours])
        return np.asarray(terms[:, 1:] - terms[:, :1])

    def indices(self) -> Floats:
        """A product of k signs gives each of its pairs 4 / (k - 1), and the surrogate is 2 v."""
        effects, (twos, fours) = self.effects, self.coefficients[-2:]
        indices = np.outer(effects, effects) * (2 * twos + 2 / 3 * fours * _two_of_others(effects))
        indices[self.first, self.second] += 2 * self.coefficients[:-2]
        indices[self.second, self.first] += 2 * self.coefficients[:-2]
        return np.asarray(indices)


def _two_of_others(effects: Floats) -> Floats:
    """For each pair, the sum of the products of two of the other effects."""
    rest, squares = effects.sum() - effects[:, None] - effects, effects**2
    return np.asarray((rest**2 - (squares.sum() - squares[:, None] - squares)) / 2)


def solve_with_pairs(estimator: Estimator, game: Game, budget: Budget) -> Solution:
    """The estimator's own solution, with pairs. They take as many evaluations again, at most."""
    everything = enumeration.count_evaluations(game.differs)
    if everything <= budget.max_evaluations and budget.tolerance is None:
        return enumeration.solve_with_pairs(game)
    seen: list[_Draws] = []

    def observe(references: Integers, coalitions: Flags, outputs: Floats) -> None:
        if sum(each.coalitions.size for each in seen) < _MOST_CELLS:
            seen.append(_Draws(references, coalitions, outputs.T))

    solution = estimator.solve(game._replace(observe=observe), budget)
    if not np.isfinite(solution.phi).all():
        return solution
    if everything <= solution.evaluations:
        pairs, errors, spent = enumeration.solve_with_pairs(game).pairs, None, everything
    else:
        generator = np.random.default_rng([budget.seed, 1])
        allowance = min(max(solution.evaluations, 2 * _FEWEST_DRAWS), budget.max_evaluations)
        pairs, errors, spent = _estimate(game, seen, allowance, generator)
    return solution._replace(
        evaluations=solution.evaluations + spent, pairs=pairs, pair_errors=errors
    )


def _estimate(
    game: Game, seen: list[_Draws], allowance: int, generator: np.random.Generator
) -> tuple[Floats, Floats, int]:
    """The indices, their standard errors, and the evaluations spent."""
    sizes, n_players = game.differs.sum(axis=1), game.differs.shape[1]
    # A reference row is enumerated if that costs no more than its share.
    is_whole = all_hybrids(sizes) <= allowance * game.weights / 2
    whole = game._replace(differs=game.differs & is_whole[:, None])
    exact = enumeration.solve_with_pairs(whole)
    assert exact.pairs is not None
    indices, surrogates, roughness = exact.pairs, {}, np.full(len(sizes), np.nan)
    for reference, draws in _by_reference(seen):
        if not is_whole[reference]:
            surrogate, roughness[reference] = _fit(game, reference, draws)
            players, surrogates[reference] = surrogate.players, surrogate
            indices[np.ix_(players, players)] += game.weights[reference] * surrogate.indices()

    typical = np.nanmean(roughness) if np.nansum(roughness) > 0 else 1.0
    chances = game.weights * ~is_whole * (np.nan_to_num(roughness / typical, nan=1.0) + 0.3)
    chances /= chances.sum()
    count = max(min((allowance - exact.evaluations) // 2, _MOST_CELLS // n_players), 2)
    marks = (generator.random() + np.arange(count)) / count * chances.cumsum()[-1]
    references = np.searchsorted(chances.cumsum(), marks, side="right")
    coalitions, residuals = np.empty((count, n_players), np.bool_), np.empty(count)
    for call in calls(np.full(count, 2), n_players):
        coalitions[call] = _draw(game.differs[references[call]], generator)
        residuals[call] = evaluate_pairs(game, references[call], coalitions[call]).sum(axis=0)
    residuals -= game.prediction + game.reference_outputs[references]
    for reference, surrogate in surrogates.items():
        own = slice(*np.searchsorted(references, [reference, reference + 1]))
        residuals[own] -= surrogate.coefficients @ surrogate.terms(coalitions[own])

    # Each size has one chance in `sizes - 1`, and a residual is that of two coalitions.
    shares = game.weights[references] / (count * chances[references])
    amounts = shares * (sizes[references] - 1) * residuals / 2
    missed, errors = _weigh_sample(
        game.differs & ~is_whole[:, None], references, coalitions, amounts
    )
    return indices + missed, errors, exact.evaluations + 2 * count


def _weigh_sample(
    differs: Flags, references: Integers, coalitions: Flags, amounts: Floats
) -> tuple[Floats, Floats]:
    """What a sample adds to the indices, and the standard errors of that."""
    scale = np.abs(amounts).max() or 1.0  # keeps the fourth powers in range
    sums, squares, fourth_powers = (
        weigh_hybrids(differs, references, coalitions, amounts / scale, is_sample=True, power=power)
        for power in (1, 2, 4)
    )
    upper, playing = np.triu_indices(len(sums), 1), differs.astype(np.float32)
    spread = Spread(np.maximum(squares - sums**2 / len(amounts), 0)[upper], fourth_powers[upper])
    errors = np.zeros_like(sums)
    errors[upper] = scale * spread.standard_error((playing.T @ playing > 0)[upper])
    return scale * sums, errors + errors.T


def _by_reference(seen: list[_Draws]) -> Iterator[tuple[int, _Draws]]:
    if seen:
        draws = _Draws(*map(np.concatenate, zip(*seen, strict=True)))
        order = np.argsort(draws.references, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(draws.references[order])) + 1):
            if len(own):
                yield int(draws.references[own[0]]), _Draws._make(each[own] for each in draws)


def _draw(differs: Flags, generator: np.random.Generator) -> Flags:
    """For each line, some but not all of the players that differ. Every size is equally likely."""
    keys = np.where(differs, generator.random(differs.shape), 2.0)
    sizes = generator.integers(1, differs.sum(axis=1))
    return np.asarray(keys < np.take_along_axis(np.sort(keys, axis=1), sizes[:, None], axis=1))


def _fit(game: Game, reference: int, draws: _Draws) -> tuple[_Surrogate, float]:
    """One reference row's surrogate, and how far the row's game is from additive."""
    players, origin = np.flatnonzero(game.differs[reference]), game.reference_outputs[reference]
    step = -(-len(draws.outputs) // _MOST_FITTED)
    coalitions, (inside, outside) = draws.coalitions[::step], draws.outputs[::step].T
    held, sums = coalitions[:, players].T, inside + outside - game.prediction - origin
    effects = _unit(_ridge(2.0 * held - 1, inside - outside))
    # The sum for a single player is the total of its pairs' indices, negated.
    is_single = held.sum(axis=0) == 1
    totals = _unit(held[:, is_single] @ np.abs(sums[is_single]))
    # A pair is given more room in the fit the more its players matter, alone and with others.
    strengths = ((np.abs(effects) + totals) / 2 + 0.1 / np.sqrt(len(players))) ** 0.7
    leaders = np.argsort(-strengths)[: _MOST_TERMS // 4]
    first, second = leaders[np.array(np.tril_indices(len(leaders), -1))]
    room = strengths[first] * strengths[second]
    best = np.argsort(-room)[:_MOST_TERMS]
    surrogate, room = (
        _Surrogate(players, effects, first[best], second[best]),
        np.append(room[best], [2, 2]),
    )
    fitted = room * _ridge(surrogate.terms(coalitions) * room[:, None], sums)
    return surrogate._replace(coefficients=fitted), float(np.sqrt(np.mean(sums**2)))


def _ridge(terms: Floats, targets: Floats) -> Floats:
    """The coefficients of (terms, n), by whichever system of equations is smaller."""
    if len(terms) <= len(targets):
        gram = terms @ terms.T + _PENALTY * np.eye(len(terms))
        return np.asarray(np.linalg.solve(gram, terms @ targets))
    return terms @ np.linalg.solve(terms.T @ terms + _PENALTY * np.eye(len(targets)), targets)


def _unit(vector: Floats) -> Floats:
    return vector / (float(np.linalg.norm(vector)) or 1.0)
