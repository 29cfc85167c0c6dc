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
from whyphi.shapley.strata import Strata, stratify

_PAIRS_PER_TRIPLE = 4
_RIDGE = 15.0  # on the terms of third order, divided by the number of pairs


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
    terms: Floats  # (pairs, terms); the first `size` columns are 2 c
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


@compiled(fastmath={"reassoc", "contract"})
def _design(runs: Runs, run: int, coalitions: Flags, contrasts: Floats) -> _Design:
    size, directions, triples = runs.sizes[run], runs.directions[run], runs.triples[run]
    n_pairs, first_triple = size + len(contrasts), size + len(directions)
    n_triples = max(n_pairs - 2 * size, 0) // _PAIRS_PER_TRIPLE
    n_triples = min(n_triples, len(triples), size * (size - 1) * (size - 2) // 6)
    terms, targets = np.empty((n_pairs, first_triple + n_triples)), np.empty(n_pairs)
    loads = np.zeros((terms.shape[1], size))

    signs, on_all = np.ones(size), np.empty(len(directions))
    for rank in range(size):
        loads[rank, rank] = 1
    for index in range(len(directions)):
        on_all[index] = _sum_of_products(directions[index], signs)
        for rank in range(size):
            signs[rank] = -1
            flipped = _sum_of_products(directions[index], signs)
            loads[size + index, rank] = (on_all[index] - flipped) / 2
            signs[rank] = 1
    for index in range(n_triples):
        for member in range(3):
            loads[first_triple + index, triples[index, member]] = 1

    for pair in range(n_pairs):
        balance = 0.0  # u
        for rank in range(size):
            inside = (
                rank == pair if pair < size else coalitions[pair - size, runs.ranked[run, rank]]
            )
            signs[rank] = 2.0 * inside - 1
            balance += signs[rank]
        balance /= size
        contrast = runs.singles[run, pair] if pair < size else contrasts[pair - size]
        targets[pair] = contrast - runs.totals[run] * balance
        for rank in range(size):
            terms[pair, rank] = signs[rank] - balance
        for index in range(len(directions)):
            products = _sum_of_products(directions[index], signs)
            terms[pair, size + index] = products - on_all[index] * balance
        for index in range(n_triples):
            product = signs[triples[index, 0]] * signs[triples[index, 1]] * signs[triples[index, 2]]
            terms[pair, first_triple + index] = product - balance
    return _Design(terms, targets, loads)


@compiled()
def _sum_of_products(weights: Floats, signs: Floats) -> float:
    """The sum, over all sets of three players, of the product of their signed weights."""
    ones = twos = threes = 0.0
    for rank in range(len(signs)):
        value = weights[rank] * signs[rank]
        threes += twos * value
        twos += ones * value
        ones += value
    return threes


@compiled(fastmath={"reassoc", "contract"})
def _fit(design: _Design, strata: Strata) -> tuple[Floats, Floats]:
    """Weighted ridge regression, with each pair left out in turn.

    Returns each pair's residual (pairs,) under the fit without it, and each stratum's mean of
    those fits (strata, terms).
    """
    terms, targets = design.terms, design.targets
    (n_pairs, n_terms), size = terms.shape, design.loads.shape[1]
    weighted = np.empty_like(terms)
    stratum_of = np.empty(n_pairs, np.int64)
    pair = 0
    for stratum in range(len(strata.drawn)):
        weight = strata.weight[stratum] / strata.drawn[stratum]
        for _ in range(strata.drawn[stratum]):
            stratum_of[pair] = stratum
            for term in range(n_terms):
                weighted[pair, term] = weight * terms[pair, term]
            pair += 1
    gram = weighted.T @ terms
    for term in range(size, n_terms):
        gram[term, term] += _RIDGE / n_pairs
    # The first-order terms sum to zero, so pin the sum of their coefficients.
    for term in range(size):
        for other in range(size):
            gram[term, other] += 1 / size
    pulls = weighted @ np.linalg.inv(gram)  # how far each pair's target moves each coefficient
    fit = targets @ pulls

    residuals, fits = np.empty(n_pairs), np.zeros((len(strata.drawn), n_terms))
    for pair in range(n_pairs):
        fitted = leverage = 0.0
        for term in range(n_terms):
            fitted += terms[pair, term] * fit[term]
            leverage += terms[pair, term] * pulls[pair, term]
        residuals[pair] = (targets[pair] - fitted) / max(1 - leverage, 1e-9)
        stratum = stratum_of[pair]
        share = 1 / strata.drawn[stratum]
        for term in range(n_terms):
            fits[stratum, term] += share * (fit[term] - pulls[pair, term] * residuals[pair])
    return residuals, fits


@compiled(fastmath={"reassoc", "contract"})
def _estimate(design: _Design, strata: Strata, result: Floats) -> None:
    """Add the sum over the strata, its variance and its fourth powers to `result` (3, size)."""
    terms, targets, loads = design
    n_terms, size = loads.shape
    residuals, fits = _fit(design, strata)
    credits = np.zeros(n_terms)  # what each term's load is worth
    stop = 0
    for stratum in range(len(strata.drawn)):
        drawn, weight = strata.drawn[stratum], strata.weight[stratum]
        start, stop = stop, stop + drawn
        is_sampled = drawn < strata.population[stratum]
        for pair in range(start, stop):
            known = targets[pair]
            for term in range(n_terms if is_sampled else 0):
                known -= terms[pair, term] * fits[stratum, term]
            known *= weight / strata.population[stratum] / 2
            for rank in range(size):
                result[0, rank] += known * terms[pair, rank]
        if is_sampled:
            first_order, third_order = _moments(size, stratum + 1)
            for term in range(n_terms):
                moment = first_order if term < size else third_order
                credits[term] += weight * moment * fits[stratum, term]
            undrawn = 1 - drawn / strata.population[stratum]
            _add_undrawn(terms[start:stop], residuals[start:stop], weight, undrawn, result)
    loaded = credits @ loads
    mean = loaded.sum() / size
    for rank in range(size):
        result[0, rank] += loaded[rank] - mean


@compiled()
def _moments(n_players: int, size: int) -> tuple[float, float]:
    """A stratum's mean of c times a term, per unit of centred load, at first and third order."""
    # The means of the products of one to four signs, by Krawtchouk's recurrence.
    one = 2 * size / n_players - 1
    two = (n_players * one * one - 1) / (n_players - 1)
    three = (n_players * one * two - 2 * one) / (n_players - 2)
    four = (n_players * one * three - 3 * two) / (n_players - 3)
    return (1 - two) / 2, (two - four) / 2


@compiled()
def _add_undrawn(
    terms: Floats, residuals: Floats, weight: float, undrawn: float, result: Floats
) -> None:
    """Let the drawn pairs' residuals stand for those of the share of a stratum not drawn."""
    drawn, size = len(residuals), result.shape[1]
    means = np.zeros(size)
    for pair in range(drawn):
        for rank in range(size):
            means[rank] += terms[pair, rank] * (residuals[pair] / (2 * drawn))
    for rank in range(size):
        result[0, rank] += weight * undrawn * means[rank]
    factor = weight**2 * undrawn / (drawn * (drawn - 1))
    for pair in range(drawn):
        for rank in range(size):
            square = factor * (terms[pair, rank] * residuals[pair] / 2 - means[rank]) ** 2
            result[1, rank] += square
            result[2, rank] += square * square
