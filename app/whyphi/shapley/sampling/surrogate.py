"""The compiled half of `kernel`: one reference row's values from a sample of its pairs.

For a coalition S of s out of d players, with D the output on the row less that on the reference,

    u = 2s/d - 1,    c = (1 for members, else 0) - s/d,    y = v(S) - v(complement) - D u.

Then phi = D/d + the sum over sizes of the stratum's weight times its mean of y c. A surrogate is
fitted to y; its first d `terms` are 2 c. Its means are known in closed form, so only its residuals
are left to sampling, and as each comes from a fit without that pair, a poor surrogate adds no bias.
"""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.game import list_players
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.native.matrices import add_row, dot, padded_zeros
from whyphi.shapley.sampling.leave_one_out import Fits, fit_without_each
from whyphi.shapley.sampling.strata import Strata, size_weight, stratify
from whyphi.shapley.sampling.terms import Design, Run, make_design


class Runs(NamedTuple):
    """Independent samples, each of one reference row: see `Run`."""

    differs: Flags  # (runs, players)
    first: Floats  # (runs, players)
    last: Floats  # (runs, players)
    totals: Floats  # (runs,)
    n_draws: Integers  # (runs,)


@compiled()
def solve_runs(runs: Runs, coalitions: Flags, contrasts: Floats) -> Floats:
    """Each run's values, their variances and the fourth powers of `Spread`: (3, runs, players)."""
    results = np.zeros((3, len(runs.differs), runs.differs.shape[1]))
    players, stop = np.empty(runs.differs.shape[1], np.int64), 0
    for index in range(len(runs.differs)):
        size, total = list_players(runs.differs[index], players), runs.totals[index]
        start, stop = stop, stop + runs.n_draws[index]
        result = padded_zeros(3, size)
        if size > 1:
            first, last, draws = runs.first[index], runs.last[index], slice(start, stop)
            run = Run(players[:size], first, last, total, coalitions[draws], contrasts[draws])
            design, strata = make_design(run), stratify(size, stop - start)
            fits = fit_without_each(design, strata)
            _add_surrogate(design, strata, fits, result)
            _add_residuals(design, strata, fits, padded_zeros(len(strata.drawn), size), result)
        for place in range(size):
            result[0, place] += total / size
            for part in range(3):
                results[part, index, players[place]] = result[part, place]
    return results


@compiled(_nrt=False)
def _add_surrogate(design: Design, strata: Strata, fits: Fits, result: Floats) -> None:
    """Add to the values, `result[0]`, the surrogate's own over each stratum that is sampled."""
    size = strata.drawn[0]
    for stratum in range(1, len(strata.drawn)):
        if strata.drawn[stratum] < strata.population[stratum]:
            largest = stratum + 1 if stratum + 1 < len(strata.drawn) else size // 2
            first_order, third_order = _moments(size, stratum + 1, largest)
            coefficients = fits.coefficients[stratum]
            for place in range(size):
                result[0, place] += first_order * coefficients[place]
            for term in range(len(design.loads)):
                add_row(result, 0, third_order * coefficients[size + term], design.loads, term)
    mean = 0.0
    for place in range(size):
        mean += result[0, place]
    for place in range(size):
        result[0, place] -= mean / size


@compiled(_nrt=False, fastmath={"contract"})
def _add_residuals(
    design: Design, strata: Strata, fits: Fits, means: Floats, result: Floats
) -> None:
    """Add what the surrogate leaves, its variance and its fourth powers to `result` (3, size).

    `means` is room for each stratum's mean of c times the residual.
    """
    terms, size = design.terms, strata.drawn[0]
    n_terms, stop = size + len(design.loads), 0
    for stratum in range(len(strata.drawn)):
        drawn, weight = strata.drawn[stratum], strata.weight[stratum]
        start, stop = stop, stop + drawn
        undrawn, share = 1 - drawn / strata.population[stratum], 0.5 / strata.population[stratum]
        for pair in range(start, stop):
            unexplained = terms[pair, n_terms]
            if undrawn > 0:
                unexplained -= dot(fits.coefficients[stratum, :n_terms], terms[pair])
                add_row(means, stratum, fits.residuals[pair] * (0.5 / drawn), terms, pair)
            add_row(result, 0, weight * share * unexplained, terms, pair)
        if undrawn > 0:
            # The drawn pairs' residuals stand for those of the pairs that were not drawn.
            add_row(result, 0, weight * undrawn, means, stratum)
            factor = weight * weight * undrawn / (drawn * (drawn - 1))
            for place in range(size):
                squares = fourth_powers = 0.0
                for pair in range(np.uint64(start), np.uint64(stop)):
                    deviation = (
                        terms[pair, place] * fits.residuals[pair] / 2 - means[stratum, place]
                    )
                    squares += deviation * deviation
                    fourth_powers += (deviation * deviation) * (deviation * deviation)
                result[1, place] += factor * squares
                result[2, place] += factor * factor * fourth_powers


@compiled(_nrt=False)
def _moments(n_players: int, smallest: int, largest: int) -> tuple[float, float]:
    """The mean of c times a term, per unit of centred load, summed over these sizes by weight.

    For a term of first order, and one of third.
    """
    first_order = third_order = 0.0
    for size in range(smallest, largest + 1):
        # The means of the products of one to four signs, by Krawtchouk's recurrence.
        one = 2 * size / n_players - 1
        two = (n_players * one * one - 1) / (n_players - 1)
        three = (n_players * one * two - 2 * one) / (n_players - 2)
        four = (n_players * one * three - 3 * two) / (n_players - 3)
        weight = size_weight(n_players, size)
        first_order += weight * (1 - two) / 2
        third_order += weight * (two - four) / 2
    return first_order, third_order
