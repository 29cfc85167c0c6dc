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

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.compiled import compiled
from whyphi.shapley.leave_one_out import dot, fit_without_each
from whyphi.shapley.strata import Strata, stratify

_PAIRS_PER_TRIPLE = 4


class Runs(NamedTuple):
    """Independent samples, each of one reference row. Players are in order of rank."""

    ranked: Integers  # (runs, players); the first `sizes` differ
    sizes: Integers  # (runs,)
    n_draws: Integers  # (runs,), the pairs besides those of single players
    totals: Floats  # (runs,), D
    singles: Floats  # (runs, players), v({player}) - v(all but player)
    directions: Floats  # (runs, sums, players); a product's weight is that of its players
    triples: Integers  # (runs, triples, 3), ranks, the most promising first


class _Design(NamedTuple):
    terms: Floats  # (terms, pairs); the first `size` are 2 c
    targets: Floats  # (pairs,), y
    loads: Floats  # (terms, size)


@compiled()
def solve_runs(runs: Runs, coalitions: Flags, contrasts: Floats) -> Floats:
    """Each run's values, their variances and the fourth powers of `Spread`: (3, runs, players)."""
    results = np.zeros((3, len(runs.sizes), runs.ranked.shape[1]))
    stop = 0
    for run in range(len(runs.sizes)):
        size = runs.sizes[run]
        start, stop = stop, stop + runs.n_draws[run]
        result = np.zeros((3, size))
        if size > 1:
            design = _design(runs, run, coalitions[start:stop], contrasts[start:stop])
            _estimate(design, stratify(size, stop - start), result)
        for rank in range(size):
            result[0, rank] += runs.totals[run] / size
            for part in range(3):
                results[part, run, runs.ranked[run, rank]] = result[part, rank]
    return results


@compiled()
def _design(runs: Runs, run: int, coalitions: Flags, contrasts: Floats) -> _Design:
    size, directions, triples = runs.sizes[run], runs.directions[run], runs.triples[run]
    n_pairs, first_triple = size + len(contrasts), size + len(directions)
    n_triples = max(n_pairs - 2 * size, 0) // _PAIRS_PER_TRIPLE
    n_triples = min(n_triples, len(triples), size * (size - 1) * (size - 2) // 6)
    terms, targets = np.empty((first_triple + n_triples, n_pairs)), np.empty(n_pairs)
    loads, on_all = np.zeros((len(terms), size)), np.empty(len(terms))

    balance = np.zeros(n_pairs)  # u
    for rank in range(size):
        for pair in range(size):
            terms[rank, pair] = 2.0 * (pair == rank) - 1
        player = runs.ranked[run, rank]
        for draw in range(len(contrasts)):
            terms[rank, size + draw] = 2.0 * coalitions[draw, player] - 1
        for pair in range(n_pairs):
            balance[pair] += terms[rank, pair]
        loads[rank, rank] = on_all[rank] = 1
    for index in range(len(directions)):
        term = size + index
        on_all[term] = _sum_products(directions[index], terms[:size], terms[term], loads[term])
    for index in range(n_triples):
        term = first_triple + index
        one, two, three = triples[index, 0], triples[index, 1], triples[index, 2]
        for pair in range(n_pairs):
            terms[term, pair] = terms[one, pair] * terms[two, pair] * terms[three, pair]
        loads[term, one] = loads[term, two] = loads[term, three] = on_all[term] = 1

    for pair in range(n_pairs):
        balance[pair] /= size
        contrast = runs.singles[run, pair] if pair < size else contrasts[pair - size]
        targets[pair] = contrast - runs.totals[run] * balance[pair]
    for term in range(len(terms)):
        full = on_all[term]
        for pair in range(n_pairs):
            terms[term, pair] -= full * balance[pair]
    return _Design(terms, targets, loads)


@compiled()
def _sum_products(weights: Floats, signs: Floats, term: Floats, loads: Floats) -> float:
    """Fill in a term that sums, over all sets of three players, their signed weights' product.

    Returns its value on the full coalition. By Newton's identities the sum needs only the sums of
    the first three powers.
    """
    size, n_pairs = signs.shape
    sums, cubes = np.zeros(n_pairs), np.zeros(n_pairs)
    total = squares = on_all = 0.0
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
        on_all += loads[rank] / 3
    return on_all


@compiled(fastmath={"reassoc", "contract"})
def _estimate(design: _Design, strata: Strata, result: Floats) -> None:
    """Add the sum over the strata, its variance and its fourth powers to `result` (3, size)."""
    terms, targets, loads = design
    n_terms, size = loads.shape
    residuals, fits = fit_without_each(terms, targets, strata, size)
    credits = np.zeros(n_terms)  # what each term's load is worth
    start = 0
    for stratum in range(len(strata.drawn)):
        drawn, weight = strata.drawn[stratum], strata.weight[stratum]
        pairs = slice(start, start + drawn)
        start += drawn
        unexplained = targets[pairs].copy()
        undrawn = 1 - drawn / strata.population[stratum]
        if undrawn > 0:
            first_order, third_order = _moments(size, stratum + 1)
            for term in range(n_terms):
                coefficient, values = fits[stratum, term], terms[term, pairs]
                credits[term] += (
                    weight * coefficient * (first_order if term < size else third_order)
                )
                for pair in range(drawn):
                    unexplained[pair] -= coefficient * values[pair]
        for rank in range(size):
            doubled = terms[rank, pairs]
            known = dot(doubled, unexplained) / 2 / strata.population[stratum]
            result[0, rank] += weight * known
            if undrawn > 0:
                # The drawn pairs' residuals stand for those of the pairs that were not drawn.
                mean, squares, fourth_powers = _scatter(doubled, residuals[pairs])
                factor = weight * weight * undrawn / (drawn * (drawn - 1))
                result[0, rank] += weight * undrawn * mean
                result[1, rank] += factor * squares
                result[2, rank] += factor * factor * fourth_powers
    loaded = credits @ loads
    mean_load = loaded.sum() / size
    for rank in range(size):
        result[0, rank] += loaded[rank] - mean_load


@compiled()
def _moments(n_players: int, size: int) -> tuple[float, float]:
    """A stratum's mean of c times a term, per unit of centred load, at first and third order."""
    # The means of the products of one to four signs, by Krawtchouk's recurrence.
    one = 2 * size / n_players - 1
    two = (n_players * one * one - 1) / (n_players - 1)
    three = (n_players * one * two - 2 * one) / (n_players - 2)
    four = (n_players * one * three - 3 * two) / (n_players - 3)
    return (1 - two) / 2, (two - four) / 2


@compiled(fastmath={"reassoc", "contract"})
def _scatter(doubled: Floats, residuals: Floats) -> tuple[float, float, float]:
    """The mean of c times the residual, and the sums of its deviations' 2nd and 4th powers."""
    mean = dot(doubled, residuals) / 2 / len(residuals)
    squares = fourth_powers = 0.0
    for pair in range(len(residuals)):
        deviation = doubled[pair] * residuals[pair] / 2 - mean
        squares += deviation * deviation
        fourth_powers += deviation * deviation * deviation * deviation
    return mean, squares, fourth_powers
