"""The compiled half of `kernel`: one reference row's values from a sample of its pairs.

For a coalition S of s out of d players, with D the output on the row less that on the reference,

    u = 2s/d - 1,    c = (1 for members, else 0) - s/d,    y = v(S) - v(complement) - D u.

Then phi = D/d + the sum over sizes of the stratum's weight times its mean of y c. A surrogate is
fitted to y. Its means are known in closed form, so only its residuals are left to sampling, and
as each residual comes from a fit without that pair, a poor surrogate adds no bias.

With signs of 1 for members and -1 for the others, the surrogate's terms are each sign, products
of three signs, and a few weighted sums of all such products, each less its value times u on the
full coalition. A term's load on a player is the weight of the products that hold that player.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.compiled import compiled
from whyphi.shapley.leave_one_out import dot, fit_without_each
from whyphi.shapley.strata import Strata, stratify

_LEADERS = 10  # the players whose triples may enter the surrogate
_TRIPLES = np.array(sorted(combinations(range(_LEADERS), 3), key=max))  # of ranks
_MAX_TRIPLES = 48  # the fit's time grows with the square of this
_PAIRS_PER_TRIPLE = 4


class Runs(NamedTuple):
    """Independent samples, each of one reference row. Players are in order of rank."""

    ranked: Integers  # (runs, players); the first `sizes` differ
    sizes: Integers  # (runs,)
    n_draws: Integers  # (runs,), the pairs besides those of single players
    totals: Floats  # (runs,), D
    singles: Floats  # (runs, players), v({player}) - v(all but player)
    directions: Floats  # (runs, sums, players); a product's weight is that of its players
    strengths: Floats  # (runs, players); a triple's promise is the product of its players'


class _Design(NamedTuple):
    terms: Floats  # (terms, pairs); the first `size` are 2 c
    targets: Floats  # (pairs,), y
    loads: Floats  # (terms, size)


def solve_runs(runs: Runs, coalitions: Flags, contrasts: Floats) -> Floats:
    """Each run's values, their variances and the fourth powers of `Spread`: (3, runs, players)."""
    results = np.zeros((3, *runs.ranked.shape))
    _solve_runs(runs, coalitions, contrasts, results)
    return results


@compiled()
def _solve_runs(runs: Runs, coalitions: Flags, contrasts: Floats, results: Floats) -> None:
    promises = np.empty(len(_TRIPLES))
    stop = 0
    for run in range(len(runs.sizes)):
        size = runs.sizes[run]
        start, stop = stop, stop + runs.n_draws[run]
        result = np.zeros((3, size))
        if size > 1:
            n_pairs, leaders = size + stop - start, min(size, _LEADERS)
            candidates = leaders * (leaders - 1) * (leaders - 2) // 6
            affordable = max(n_pairs - 2 * size, 0) // _PAIRS_PER_TRIPLE
            n_terms = size + runs.directions.shape[1] + min(affordable, candidates, _MAX_TRIPLES)
            design = _Design(
                np.empty((n_terms, n_pairs)), np.empty(n_pairs), np.zeros((n_terms, size))
            )
            work = np.zeros((2, max(n_pairs, n_terms)))
            _fill_terms(runs, run, coalitions[start:stop], promises[:candidates], work, design)
            _centre(runs, run, contrasts[start:stop], work[0], design)
            strata = stratify(size, stop - start)
            residuals, fits = fit_without_each(design.terms, design.targets, strata, size)
            _estimate(design, strata, residuals, fits, work[0], result)
        for rank in range(size):
            result[0, rank] += runs.totals[run] / size
            for part in range(3):
                results[part, run, runs.ranked[run, rank]] = result[part, rank]


@compiled(_nrt=False)
def _fill_terms(
    runs: Runs, run: int, coalitions: Flags, promises: Floats, work: Floats, design: _Design
) -> None:
    """The signs, the sums of products and the most promising triples, with their loads."""
    terms, _, loads = design
    size, directions, strengths = runs.sizes[run], runs.directions[run], runs.strengths[run]
    for rank in range(size):
        for pair in range(size):
            terms[rank, pair] = 2.0 * (pair == rank) - 1
        player, drawn = runs.ranked[run, rank], terms[rank][size:]
        for draw in range(len(drawn)):
            drawn[draw] = 2.0 * coalitions[draw, player] - 1
        loads[rank, rank] = 1
    for index in range(len(directions)):
        _sum_products(
            directions[index], terms[:size], work, terms[size + index], loads[size + index]
        )
    for index in range(len(promises)):
        one, two, three = _TRIPLES[index, 0], _TRIPLES[index, 1], _TRIPLES[index, 2]
        promises[index] = strengths[one] * strengths[two] * strengths[three]
    for term in range(size + len(directions), len(terms)):
        best, most = 0, 0.0
        for index in range(len(promises)):
            if promises[index] > most:
                best, most = index, promises[index]
        promises[best] = 0.0
        one, two, three = _TRIPLES[best, 0], _TRIPLES[best, 1], _TRIPLES[best, 2]
        for pair in range(terms.shape[1]):
            terms[term, pair] = terms[one, pair] * terms[two, pair] * terms[three, pair]
        loads[term, one] = loads[term, two] = loads[term, three] = 1


@compiled(_nrt=False)
def _sum_products(
    weights: Floats, signs: Floats, work: Floats, term: Floats, loads: Floats
) -> None:
    """Fill in a term that sums, over all sets of three players, their signed weights' product.

    By Newton's identities the sum needs only the sums of the first three powers.
    """
    size, n_pairs = signs.shape
    sums, cubes = work[0], work[1]
    for pair in range(n_pairs):
        sums[pair] = cubes[pair] = 0.0
    total = squares = 0.0
    for rank in range(size):
        weight = weights[rank]
        total += weight
        squares += weight * weight
        for pair in range(n_pairs):
            sums[pair] += weight * signs[rank, pair]
            cubes[pair] += weight * weight * weight * signs[rank, pair]
    for pair in range(n_pairs):
        term[pair] = (sums[pair] * (sums[pair] * sums[pair] - 3 * squares) + 2 * cubes[pair]) / 6
    for rank in range(size):
        weight, others = weights[rank], total - weights[rank]
        loads[rank] = weight * (others * others - squares + weight * weight) / 2


@compiled(_nrt=False)
def _centre(runs: Runs, run: int, contrasts: Floats, balance: Floats, design: _Design) -> None:
    """Fill in the targets, and take from each term u times its value on the full coalition."""
    terms, targets, loads = design
    size, n_pairs = runs.sizes[run], len(targets)
    for pair in range(n_pairs):
        balance[pair] = 0.0
    for rank in range(size):
        for pair in range(n_pairs):
            balance[pair] += terms[rank, pair]
    for pair in range(n_pairs):
        balance[pair] /= size  # u
        contrast = runs.singles[run, pair] if pair < size else contrasts[pair - size]
        targets[pair] = contrast - runs.totals[run] * balance[pair]
    for term in range(len(terms)):
        full = 1.0
        if term >= size:  # each product loads three players
            full = 0.0
            for rank in range(size):
                full += loads[term, rank]
            full /= 3
        for pair in range(n_pairs):
            terms[term, pair] -= full * balance[pair]


@compiled(_nrt=False, fastmath={"reassoc", "contract"})
def _estimate(
    design: _Design,
    strata: Strata,
    residuals: Floats,
    fits: Floats,
    credits: Floats,
    result: Floats,
) -> None:
    """Add the sum over the strata, its variance and its fourth powers to `result` (3, size).

    Takes the fits out of the design's targets. `credits` is room for each term's worth per load.
    """
    terms, targets, loads = design
    n_terms, size = loads.shape
    for term in range(n_terms):
        credits[term] = 0.0
    stop = 0
    for stratum in range(len(strata.drawn)):
        drawn, weight = strata.drawn[stratum], strata.weight[stratum]
        start, stop = stop, stop + drawn
        unexplained, missed = targets[start:stop], residuals[start:stop]
        undrawn = 1 - drawn / strata.population[stratum]
        if undrawn > 0:
            first_order, third_order = _moments(size, stratum + 1)
            for term in range(n_terms):
                coefficient, values = fits[stratum, term], terms[term][start:]
                moment = first_order if term < size else third_order
                credits[term] += weight * coefficient * moment
                for pair in range(drawn):
                    unexplained[pair] -= coefficient * values[pair]
        share = weight / 2 / strata.population[stratum]
        factor = weight * weight * undrawn / (drawn * (drawn - 1))
        for rank in range(size):
            doubled = terms[rank][start:stop]
            result[0, rank] += share * dot(doubled, unexplained)
            if undrawn > 0:
                # The drawn pairs' residuals stand for those of the pairs that were not drawn.
                mean, squares, fourth_powers = _scatter(doubled, missed)
                result[0, rank] += weight * undrawn * mean
                result[1, rank] += factor * squares
                result[2, rank] += factor * factor * fourth_powers
    mean_load = 0.0
    for term in range(n_terms):
        for rank in range(size):
            load = credits[term] * loads[term, rank]
            result[0, rank] += load
            mean_load += load / size
    for rank in range(size):
        result[0, rank] -= mean_load


@compiled(_nrt=False)
def _moments(n_players: int, size: int) -> tuple[float, float]:
    """A stratum's mean of c times a term, per unit of centred load, at first and third order."""
    # The means of the products of one to four signs, by Krawtchouk's recurrence.
    one = 2 * size / n_players - 1
    two = (n_players * one * one - 1) / (n_players - 1)
    three = (n_players * one * two - 2 * one) / (n_players - 2)
    four = (n_players * one * three - 3 * two) / (n_players - 3)
    return (1 - two) / 2, (two - four) / 2


@compiled(_nrt=False, forceinline=True, fastmath={"reassoc", "contract"})
def _scatter(doubled: Floats, residuals: Floats) -> tuple[float, float, float]:
    """The mean of c times the residual, and the sums of its deviations' 2nd and 4th powers."""
    mean = dot(doubled, residuals) / 2 / len(residuals)
    squares = fourth_powers = 0.0
    for pair in range(len(residuals)):
        deviation = doubled[pair] * residuals[pair] / 2 - mean
        squares += deviation * deviation
        fourth_powers += deviation * deviation * deviation * deviation
    return mean, squares, fourth_powers
