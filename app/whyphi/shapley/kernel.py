"""Shapley values from pairs of complementary coalitions, with a surrogate per reference row.

First each player is switched alone, at both ends. That shows which rows are far from additive,
and so get more of the budget, and which players matter, and so enter the surrogate. Then pairs
are drawn (`strata`) and the values estimated (`surrogate`).

Leaving a reference row out costs more accuracy than a surrogate wins back. So a budget too thin
to fit one for every row is spent on orderings (`permutation`), which reach more rows.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from whyphi.shapley import permutation
from whyphi.shapley.allocation import share
from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.estimation import (
    Estimator,
    Sample,
    all_hybrids,
    calls,
    evaluate_pairs,
)
from whyphi.shapley.game import Game
from whyphi.shapley.spread import Spread
from whyphi.shapley.strata import MAX_PLAYERS, draw_pairs
from whyphi.shapley.surrogate import Runs, solve_runs

_LEADERS = 10  # the players whose triples may enter the surrogate
_TRIPLES = np.array(sorted(combinations(range(_LEADERS), 3), key=max))
_MAX_TRIPLES = 48  # the fit's time grows with the square of this
_MAX_DRAWS_PER_RUN = 1 << 14  # bounds the fit's memory; a row with more is split into runs
# Fewer probes than this often miss a feature that a tree reads only deep down.
_FEWEST_PROBES, _MOST_PROBES = 512, 4096


class _Ends(NamedTuple):
    """What each player adds (references, players) when it comes first, and when it comes last."""

    first: Floats
    last: Floats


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

    n_runs = np.maximum(-(-n_draws // _MAX_DRAWS_PER_RUN), 1)
    owners = np.repeat(np.arange(len(references)), n_runs)
    n_draws = (n_draws // n_runs)[owners]
    results = np.zeros((3, *ends.first.shape))
    for call in calls(2 * (n_draws + sizes[owners]), game.differs.shape[1]):
        rows = owners[call]
        their_ends = _Ends(ends.first[rows], ends.last[rows])
        part = _run(game, references[rows], their_ends, n_draws[call], generator)
        distinct, starts = np.unique(rows, return_index=True)
        results[:, distinct] += np.add.reduceat(part, starts, axis=1)
    runs = n_runs[:, None].astype(np.float64)
    spread = Spread(results[1] / runs**2, results[2] / runs**4)
    return Sample(results[0] / runs, spread, spent + 2 * int(n_draws.sum()))


def _evaluate_ends(game: Game, references: Integers) -> _Ends:
    n_players = game.differs.shape[1]
    first, last = np.zeros((2, len(references), n_players))
    all_rows, all_players = np.nonzero(game.differs[references])
    for call in calls(np.full(len(all_rows), 2), n_players):
        rows, players = all_rows[call], all_players[call]
        singles = np.arange(n_players) == players[:, None]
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
    unexplained = (origins != game.prediction) & ~(differs & ~silent).any(axis=1)
    spare = allowance - 4 * int(differs.sum())
    count = min(max(allowance // 32, _FEWEST_PROBES), _MOST_PROBES)
    if not silent.any() or unexplained.any() or 4 * count > spare:
        return np.zeros_like(silent), 0
    rows = generator.choice(references[(differs & silent).any(axis=1)], count)
    coalitions = generator.random((count, len(silent))) < generator.random((count, 1))
    coalitions &= game.differs[rows]
    outputs = game.evaluate(np.tile(rows, 2), np.concatenate([coalitions, coalitions & ~silent]))
    return silent & (np.abs(outputs[:count] - outputs[count:]) <= rounding).all(), 2 * count


def _roughness(game: Game, references: Integers, ends: _Ends) -> Floats:
    """Each row's claim on the budget, by how far from additive its ends show it to be."""
    totals = game.prediction - game.reference_outputs[references]
    shortfall = totals - (ends.first + ends.last).sum(axis=1) / 2
    distance = np.sqrt(((ends.first - ends.last) ** 2).sum(axis=1) + shortfall**2)
    # The ends see only part of a row's interactions, so they are heeded only in part.
    return np.asarray((distance / (distance.mean() or 1) + 0.1) ** 0.7)


def _run(
    game: Game, references: Integers, ends: _Ends, n_draws: Integers, generator: np.random.Generator
) -> Floats:
    runs = _plan(game, references, ends, n_draws)
    coalitions = draw_pairs(runs.ranked, runs.sizes, runs.n_draws, generator)
    inside, outside = evaluate_pairs(game, np.repeat(references, n_draws), coalitions)
    return solve_runs(runs, coalitions, inside - outside)


def _plan(game: Game, references: Integers, ends: _Ends, n_draws: Integers) -> Runs:
    """Rank the players, and choose the surrogate's terms of third order."""
    differs = game.differs[references]
    strength = np.abs(ends.first) + np.abs(ends.last)
    strength = (_unit(strength) + 0.02) * differs
    ranked = np.argsort(-strength, axis=1, kind="stable")
    strength, first, last = (np.take_along_axis(part, ranked, axis=1) for part in (strength, *ends))
    triples = _TRIPLES[_TRIPLES[:, 2] < differs.shape[1]]
    promise = strength[:, triples[:, 0]] * strength[:, triples[:, 1]] * strength[:, triples[:, 2]]
    best = np.argsort(-promise, axis=1, kind="stable")[:, :_MAX_TRIPLES]
    triples = triples.take(best, axis=0)
    # A smooth function of a sum, such as a probability, bends along the players' own effects.
    directions = 2 * _unit(np.stack([first, last, first + last], axis=1))
    totals = game.prediction - game.reference_outputs[references]
    singles = first + last - totals[:, None]
    parts = ranked, differs.sum(axis=1), n_draws, totals, singles, directions, triples
    return Runs._make(np.ascontiguousarray(part) for part in parts)


def _unit(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1))


def _least_cost(sizes: Integers) -> Floats:
    """Two for each player's ends, and enough pairs for the regression to pay for itself."""
    return np.floor(sizes.astype(np.float64) * (5 + sizes / 64))


ESTIMATOR = Estimator(
    max_players=MAX_PLAYERS,
    bare_cost=_least_cost,
    least_cost=_least_cost,
    fewest_references=24,
    fewest_per_player=32,
    sample=_sample,
    lighter=permutation.ESTIMATOR,
)
