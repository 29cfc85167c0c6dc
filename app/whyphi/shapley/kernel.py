"""Shapley values from pairs of complementary coalitions, with a surrogate per reference row.

First each player is switched alone, at both ends. That shows which rows are far from additive,
and so get more of the budget, and which players matter, and so enter the surrogate. Then pairs
are drawn (`strata`) and the values estimated (`surrogate`).
"""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.allocation import share
from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.estimation import Estimator, Sample, all_hybrids, calls, evaluate_pairs
from whyphi.shapley.game import Game
from whyphi.shapley.spread import Spread
from whyphi.shapley.strata import MAX_PLAYERS, draw_pairs
from whyphi.shapley.surrogate import Runs, solve_runs

_MAX_DRAWS_PER_RUN = 1 << 14  # bounds the fit's memory; a row with more is split into runs
# Fewer probes than this often miss a feature that a tree reads only deep down.
_FEWEST_PROBES, _MOST_PROBES = 512, 4096


class _Ends(NamedTuple):
    """What each player adds (references, players) when it comes first, and when it comes last."""

    first: Floats
    last: Floats

    def of(self, rows: Integers | slice) -> "_Ends":
        return _Ends(self.first[rows], self.last[rows])


def _sample(
    game: Game, references: Integers, allowances: Integers, generator: np.random.Generator
) -> Sample:
    ends = _evaluate_ends(game, references)
    spent = 2 * int(game.differs[references].sum())
    ignored, probes = _find_ignored(game, references, ends, int(allowances.sum()), generator)
    if ignored.any():
        game = game._replace(differs=game.differs & ~ignored)
    spent += probes

    sizes = game.differs[references].sum(axis=1)
    most = np.maximum(all_hybrids(sizes) / 2 - sizes, 0)
    claims = allowances * _roughness(game, references, ends)
    n_draws = share((int(allowances.sum()) - spent) // 2, claims, np.minimum(sizes, most), most)

    if n_draws.max() <= _MAX_DRAWS_PER_RUN:
        values, variance, fourth_powers = _run_all(game, references, ends, n_draws, generator)
    else:  # a row's values are the mean of its runs'
        n_runs = np.maximum(-(-n_draws // _MAX_DRAWS_PER_RUN), 1)
        rows = np.repeat(np.arange(len(references)), n_runs)
        n_draws = (n_draws // n_runs)[rows]
        results = _run_all(game, references[rows], ends.of(rows), n_draws, generator)
        sums = np.add.reduceat(results, np.cumsum(n_runs) - n_runs, axis=1)
        runs = n_runs[:, None].astype(np.float64)
        values, variance, fourth_powers = sums / [runs, runs**2, runs**4]
    return Sample(values, Spread(variance, fourth_powers), spent + 2 * int(n_draws.sum()))


def _evaluate_ends(game: Game, references: Integers) -> _Ends:
    n_players = game.differs.shape[1]
    first, last = np.zeros((2, len(references), n_players))
    all_rows, all_players = np.nonzero(game.differs[references])
    for call in calls(np.full(len(all_rows), 2), n_players):
        rows, players = all_rows[call], all_players[call]
        singles = np.zeros((len(rows), n_players), np.bool_)
        singles[np.arange(len(rows)), players] = True
        alone, without = evaluate_pairs(game, references[rows], singles)
        first[rows, players] = alone - game.reference_outputs[references[rows]]
        last[rows, players] = game.prediction - without
    return _Ends(first, last)


def _find_ignored(
    game: Game, references: Integers, ends: _Ends, allowance: int, generator: np.random.Generator
) -> tuple[Flags, int]:
    """The players that the model seems never to read, and the evaluations spent to check that.

    A regression would give them noise in place of 0. They did nothing at either end for any row,
    and taking them all out of random coalitions changes no output.
    """
    differs, origins = game.differs[references], game.reference_outputs[references]
    rounding = 1e-14 * max(abs(game.prediction), np.abs(origins).max())
    silent: Flags = differs.any(axis=0) & (np.abs(ends).max(axis=(0, 1)) <= rounding)
    if not silent.any():
        return silent, 0
    unexplained = (origins != game.prediction) & ~(differs & ~silent).any(axis=1)
    spare = allowance - 4 * int(differs.sum())
    count = min(max(allowance // 32, _FEWEST_PROBES), _MOST_PROBES)
    if unexplained.any() or 4 * count > spare:
        return np.zeros_like(silent), 0
    rows = np.sort(generator.choice(references[(differs & silent).any(axis=1)], count))
    coalitions = generator.random((count, len(silent))) < generator.random((count, 1))
    coalitions &= game.differs[rows]
    both = np.hstack([coalitions, coalitions & ~silent]).reshape(2 * count, -1)
    outputs = game.evaluate(rows.repeat(2), both)
    return silent & (np.abs(outputs[::2] - outputs[1::2]) <= rounding).all(), 2 * count


def _roughness(game: Game, references: Integers, ends: _Ends) -> Floats:
    """Each row's claim on the budget, by how far from additive its ends show it to be."""
    totals = game.prediction - game.reference_outputs[references]
    shortfall = totals - (ends.first + ends.last).sum(axis=1) / 2
    distance = np.sqrt(((ends.first - ends.last) ** 2).sum(axis=1) + shortfall**2)
    # The ends see only part of a row's interactions, so they are heeded only in part.
    return np.asarray((distance / (distance.mean() or 1) + 0.1) ** 0.7)


def _run_all(
    game: Game, references: Integers, ends: _Ends, n_draws: Integers, generator: np.random.Generator
) -> Floats:
    """One run for each reference: see `solve_runs`."""
    results = np.empty((3, *ends.first.shape))
    n_players = game.differs.shape[1]
    for call in calls(2 * (n_draws + n_players), n_players):
        runs = _plan(game, references[call], ends.of(call), n_draws[call])
        coalitions = draw_pairs(runs.ranked, runs.sizes, runs.n_draws, generator)
        inside, outside = evaluate_pairs(game, references[call].repeat(runs.n_draws), coalitions)
        results[:, call] = solve_runs(runs, coalitions, inside - outside)
    return results


def _plan(game: Game, references: Integers, ends: _Ends, n_draws: Integers) -> Runs:
    """Rank the players, by how much they matter at the ends."""
    differs = game.differs[references]
    strength = (_unit(np.abs(ends.first) + np.abs(ends.last)) + 0.02) * differs
    ranked = np.argsort(-strength, axis=1, kind="stable")
    cells = ranked + np.arange(0, ranked.size, ranked.shape[1])[:, None]
    strength, first, last = (part.take(cells) for part in (strength, *ends))
    # A smooth function of a sum, such as a probability, bends along the players' own effects.
    directions = 2 * _unit(np.stack([first, last, first + last], axis=1))
    totals = game.prediction - game.reference_outputs[references]
    singles = first + last - totals[:, None]
    parts = ranked, differs.sum(axis=1), n_draws, totals, singles, directions, strength
    return Runs._make(np.ascontiguousarray(part) for part in parts)


def _unit(vectors: Floats) -> Floats:
    lengths = np.sqrt(np.einsum("...p,...p", vectors, vectors))[..., None]
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1))


def _least_cost(sizes: Integers) -> Floats:
    """Two for each player's ends, and enough pairs for the regression to pay for itself."""
    return np.floor(sizes.astype(np.float64) * (5 + sizes / 64))


ESTIMATOR = Estimator(
    max_players=MAX_PLAYERS,
    bare_cost=_least_cost,
    least_cost=_least_cost,
    safe_cost=_least_cost,
    fewest_per_player=40,
    sample=_sample,
)
