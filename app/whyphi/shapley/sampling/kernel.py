"""Shapley values from pairs of complementary coalitions, with a surrogate per reference row.

First each player is switched alone, at both ends. That shows which rows are far from additive,
and so get more of the budget, and which players matter, and so enter the surrogate. Then pairs
are drawn (`strata`) and the values estimated (`surrogate`).
"""

from functools import cache

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.game import Game
from whyphi.shapley.sampling.allocation import share
from whyphi.shapley.sampling.estimation import Estimator, Sample, all_hybrids, calls, evaluate_pairs
from whyphi.shapley.sampling.strata import MAX_PLAYERS, draw_pairs
from whyphi.shapley.sampling.surrogate import Ends, solve_runs
from whyphi.shapley.sampling.variance import Spread

_MAX_DRAWS_PER_RUN = 1 << 14  # bounds the fit's memory; a row with more is split into runs
# Fewer probes than this often miss a feature that a tree reads only deep down.
_FEWEST_PROBES, _MOST_PROBES = 512, 4096
# Triples take most of a cheap game's time. They are kept if, on a few runs, the error without them
# is this many times larger: twice for a shallow booster, but hardly larger for a deep one.
_TRIAL_RUNS, _LEAST_GAIN = 6, 1.2


def _sample(
    game: Game, references: Integers, allowances: Integers, generator: np.random.Generator
) -> Sample:
    sizes, allowance = game.differs[references].sum(axis=1), int(allowances.sum())
    ends, spent = _evaluate_ends(game, references, sizes), 2 * int(sizes.sum())
    ignored, probes = _find_ignored(game, references, ends, allowance, generator)
    if probes:
        game = game._replace(differs=game.differs & ~ignored)
        sizes, spent = game.differs[references].sum(axis=1), spent + probes
    bounds = _bounds_on_draws().take(sizes, axis=1)
    n_draws = share((allowance - spent) // 2, allowances * sizes * _roughness(ends), *bounds)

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


@cache
def _bounds_on_draws() -> Floats:
    """The fewest and the most, by the players that differ: (2, players + 1)."""
    sizes = np.arange(MAX_PLAYERS + 1)
    most = np.maximum(all_hybrids(sizes) / 2 - sizes, 0)
    return np.stack([np.minimum(np.maximum(sizes // 4, 2), most), most])


def _evaluate_ends(game: Game, references: Integers, sizes: Integers) -> Ends:
    differs, origins = game.differs[references], game.reference_outputs[references]
    first, last = np.zeros((2, *differs.shape))
    for call in calls(2 * sizes, differs.shape[1]):
        owners, cells = references[call].repeat(sizes[call]), differs[call]
        singles = np.eye(cells.shape[1], dtype=np.bool_).take(cells.nonzero()[1], axis=0)
        alone, without = evaluate_pairs(game, owners, singles)
        first[call][cells] = alone - game.reference_outputs[owners]
        last[call][cells] = game.prediction - without
    return Ends(first, last, game.prediction - origins)


def _roughness(ends: Ends) -> Floats:
    """Each row's claim (references,) on the budget, by how far its game is from additive.

    Large effects count a little too, since interactions come with them.
    """
    first, last, totals = ends
    shortfall = totals - (first + last).sum(axis=1) / 2
    squares = ((first - last) ** 2 + 0.1 * (first + last) ** 2).sum(axis=1) + 4 * shortfall**2
    distance = np.sqrt(squares)
    # The ends see only part of a row's interactions, so they are heeded only in part.
    return np.asarray(np.sqrt(distance / (distance.mean() or 1.0) + 0.003))


def _find_ignored(
    game: Game, references: Integers, ends: Ends, allowance: int, generator: np.random.Generator
) -> tuple[Flags, int]:
    """The players that the model seems never to read, and the evaluations spent to check that.

    A regression would give them noise in place of 0. They did nothing at either end for any row,
    and taking them all out of random coalitions changes no output.
    """
    origins = game.reference_outputs[references]
    rounding = 1e-14 * max(abs(game.prediction), np.abs(origins).max())
    silent: Flags = np.maximum(np.abs(ends.first), np.abs(ends.last)).max(axis=0) <= rounding
    if silent.any():
        differs = game.differs[references]
        silent &= differs.any(axis=0)
    if not silent.any():
        return silent, 0
    unexplained = (origins != game.prediction) & ~(differs & ~silent).any(axis=1)
    spare = allowance - 3 * int(differs.sum())
    count = min(max(allowance // 32, _FEWEST_PROBES), _MOST_PROBES)
    if unexplained.any() or 4 * count > spare:
        return np.zeros_like(silent), 0
    rows = np.sort(generator.choice(references[(differs & silent).any(axis=1)], count))
    coalitions = generator.random((count, len(silent))) < generator.random((count, 1))
    coalitions &= game.differs[rows]
    both = np.hstack([coalitions, coalitions & ~silent]).reshape(2 * count, -1)
    outputs = game.evaluate(rows.repeat(2), both)
    return silent & (np.abs(outputs[::2] - outputs[1::2]) <= rounding).all(), 2 * count


def _run_all(
    game: Game, references: Integers, ends: Ends, n_draws: Integers, generator: np.random.Generator
) -> Floats:
    """One run for each reference: see `solve_runs`."""
    n_players, with_triples = game.differs.shape[1], True
    results: list[Floats] = []
    for call in calls(2 * (n_draws + n_players), n_players):
        differs, counts = game.differs[references[call]], n_draws[call]
        coalitions = draw_pairs(differs, counts, generator)
        inside, outside = evaluate_pairs(game, references[call].repeat(counts), coalitions)
        runs = differs, ends.of(call), counts, coalitions, inside - outside
        if game.is_cheap and not results:
            with_triples = _triples_pay(*runs)
        results.append(solve_runs(*runs, with_triples))
    return np.concatenate(results, axis=1)


def _triples_pay(
    differs: Flags, ends: Ends, n_draws: Integers, coalitions: Flags, contrasts: Floats
) -> bool:
    """Whether triples remove enough of the variance of the first few runs to be worth fitting."""
    if len(n_draws) < 4 * _TRIAL_RUNS:
        return True
    few = slice(_TRIAL_RUNS)
    trial = differs[few], ends.of(few), n_draws[few], coalitions, contrasts
    without, fitted = (np.sqrt(solve_runs(*trial, each)[1].sum(axis=1)) for each in (False, True))
    return bool(without.sum() > _LEAST_GAIN * fitted.sum())


def _safe_cost(sizes: Integers) -> Floats:
    """Two for each player's ends, and more pairs than the regression has terms."""
    return np.floor(sizes.astype(np.float64) * (5 + sizes / 64))


def _least_cost(sizes: Integers) -> Floats:
    """The ends, and about the fewest pairs with which the error is below `permutation`'s."""
    return np.minimum(np.floor(sizes * (3 + sizes / 25)), _safe_cost(sizes))


ESTIMATOR = Estimator(
    max_players=MAX_PLAYERS,
    bare_cost=_least_cost,
    least_cost=_least_cost,
    safe_cost=_safe_cost,
    fewest_per_player=40,
    sample=_sample,
)
