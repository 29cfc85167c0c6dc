"""`kernel`'s regression: one reference row's values from a sample of its pairs.

For a coalition S of s out of d players, with D the output on the row less that on the reference,

    u = 2s/d - 1,    c = (1 for members, else 0) - s/d,    y = v(S) - v(complement) - D u.

Then phi = D/d + the sum over sizes of the stratum's weight times its mean of y c. A surrogate is
fitted to y; its first d terms are 2 c. Its means are known in closed form, so only its residuals
are left to sampling, and as each comes from a fit without that pair, a poor surrogate adds no bias.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.game import list_players
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled, subroutine
from whyphi.shapley.native.matrices import (
    add_product,
    add_row,
    dot_rows,
    invert,
    padded_zeros,
    quadratic_forms,
    weighted_gram,
)
from whyphi.shapley.native.simd import LANES
from whyphi.shapley.sampling.strata import Strata, size_weight, stratify

_SUMS = 3  # of products
_LEADERS = 10  # the players whose triples may enter the surrogate
_TRIPLES = np.array(sorted(combinations(range(_LEADERS), 3), key=max))  # of ranks
_MAX_TRIPLES = 48  # before rounding; the fit's time grows with the square of this
_PAIRS_PER_TRIPLE = 4
_LEAST_STRENGTH = 0.02
_RIDGE = 15.0  # on the terms of third order, divided by the number of pairs


class Ends(NamedTuple):
    """What each player adds (references, players) when it comes first, and when it comes last."""

    first: Floats
    last: Floats
    totals: Floats  # (references,), what they all add together

    def of(self, rows: Integers | slice) -> "Ends":
        return Ends(self.first[rows], self.last[rows], self.totals[rows])


class _PairSample(NamedTuple):
    """A *run*: an independent sample of a reference row's pairs, besides the single players'."""

    players: Integers  # (size,), those that differ
    first: Floats  # (all players,), what each adds when it comes first
    last: Floats  # (all players,), and when it comes last
    total: float  # the output on the row less that on the reference
    coalitions: Flags  # (draws, all players)
    contrasts: Floats  # (draws,), the output on a coalition less that on its complement


class _Design(NamedTuple):
    """A regression's padded matrices. Single players are the first pairs, signs the first terms."""

    terms: Floats  # (pairs, terms + 1); the last column is the contrast, centred like the terms
    loads: Floats  # (terms of third order, size)


class _Fits(NamedTuple):
    """The leave-one-out fits. They stay 0 in a stratum whose pairs are all evaluated."""

    residuals: Floats  # (pairs,), each under the fit without that pair
    means: Floats  # (strata, terms + 1), padded; each stratum's mean of residual times term
    coefficients: Floats  # the same shape; each stratum's mean of those fits, and then -1


@compiled()
def solve_runs(
    differs: Flags,
    ends: Ends,
    n_draws: Integers,
    coalitions: Flags,
    contrasts: Floats,
    with_triples: bool,
) -> Floats:
    """Each run's values, their variances and the fourth powers of `Spread`: (3, runs, players)."""
    results = np.zeros((3, len(differs), differs.shape[1]))
    players, stop = np.empty(differs.shape[1], np.int64), 0
    for index in range(len(differs)):
        size, total = list_players(differs[index], players), ends.totals[index]
        start, stop = stop, stop + n_draws[index]
        result = padded_zeros(3, size)
        if size > 1:
            first, last, draws = ends.first[index], ends.last[index], slice(start, stop)
            run = _PairSample(
                players[:size], first, last, total, coalitions[draws], contrasts[draws]
            )
            design, strata = _make_design(run, with_triples), stratify(size, stop - start)
            fits = _fit_without_each(design, strata)
            _add_surrogate(design, strata, fits, result)
            _add_residuals(design, strata, fits, result)
        for place in range(size):
            result[0, place] += total / size
            for part in range(3):
                results[part, index, players[place]] = result[part, place]
    return results


@subroutine()
def _add_surrogate(design: _Design, strata: Strata, fits: _Fits, result: Floats) -> None:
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


@subroutine()
def _add_residuals(design: _Design, strata: Strata, fits: _Fits, result: Floats) -> None:
    """Add what the surrogate leaves, its variance and its fourth powers to `result` (3, size)."""
    terms, stop = design.terms, 0
    width, stride = result.shape[1] // LANES, terms.shape[1] // LANES
    for stratum in range(len(strata.drawn)):
        drawn, weight = strata.drawn[stratum], strata.weight[stratum]
        start, stop = stop, stop + drawn
        undrawn, share = 1 - drawn / strata.population[stratum], 0.5 / strata.population[stratum]
        for pair in range(start, stop):
            unexplained = -dot_rows(fits.coefficients, stratum, terms, pair)
            add_row(result, 0, weight * share * unexplained, terms, pair)
        if undrawn > 0:
            # The drawn pairs' residuals stand for those of the pairs that were not drawn.
            add_row(result, 0, weight * undrawn / 2, fits.means, stratum)
            factor = weight * weight * undrawn / (4 * drawn * (drawn - 1))
            for vector in range(width):
                squares = fourth_powers = zeros = simd.zeros()
                mean = simd.load(fits.means, stratum * stride + vector)
                for pair in range(start, stop):
                    signs = simd.load(terms, pair * stride + vector)
                    deviation = simd.add_scaled(mean, -fits.residuals[pair], signs)
                    square = simd.multiply_add(zeros, deviation, deviation)
                    term = simd.add_scaled(zeros, factor, square)
                    squares = simd.add_scaled(squares, factor, square)
                    fourth_powers = simd.multiply_add(fourth_powers, term, term)
                simd.add_to(result, width + vector, squares)
                simd.add_to(result, 2 * width + vector, fourth_powers)


@subroutine()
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


@compiled()
def _make_design(run: _PairSample, with_triples: bool) -> _Design:
    """The surrogate's terms, on each pair of a run.

    With signs of 1 for a coalition's members and -1 for the others, the terms are each sign, a few
    weighted sums of all products of three signs, and single such products. From each is taken its
    value on the full coalition times the mean sign. A term's load on a player is the weight of the
    products that hold that player.
    """
    size, n_pairs = len(run.players), len(run.players) + len(run.contrasts)
    affordable = max(n_pairs - 2 * size, 0) // _PAIRS_PER_TRIPLE
    count = min(affordable, _MAX_TRIPLES) if with_triples else 0
    if count:  # round it so that the columns fill whole vectors, since part of one takes as long
        others = size + _SUMS + 1
        count = (others + count + LANES // 2 - 1) // LANES * LANES - others
        count = min(max(count, 0), _count_triples(min(size, _LEADERS)))
    # One more row, for the full coalition.
    design = _Design(
        padded_zeros(n_pairs + 1, size + _SUMS + count + 1), padded_zeros(_SUMS + count, size)
    )
    powers, sums = padded_zeros(size, 2 * _SUMS + 1), padded_zeros(n_pairs + 1, 2 * _SUMS + 1)
    _fill_signs(run, design)
    _fill_sums(run, powers, sums, design)
    if count:
        ranked, strengths, members = (
            np.empty(size, np.int64),
            np.empty(size),
            np.zeros(size, np.int64),
        )
        _rank(run, ranked, strengths)
        _choose_triples(ranked, strengths, np.empty(len(_TRIPLES)), members, design.loads)
        _fill_triples(members, design)
    for pair in range(n_pairs):
        add_row(design.terms, pair, -sums[pair, 2 * _SUMS] / size, design.terms, n_pairs)
    return _Design(design.terms[:n_pairs], design.loads)


@subroutine()
def _fill_signs(run: _PairSample, design: _Design) -> None:
    """Fill in the terms of first order, and the column of contrasts."""
    terms, size = design.terms, len(run.players)
    contrast, full = size + len(design.loads), len(terms) - 1
    for pair in range(size):
        for place in range(size):
            terms[pair, place] = -1.0
        terms[pair, pair] = terms[full, pair] = 1.0
        player = run.players[pair]
        terms[pair, contrast] = run.first[player] + run.last[player] - run.total
    for draw in range(len(run.contrasts)):
        signs, held = terms[size + draw], run.coalitions[draw]
        for place in range(size):
            signs[place] = 2 * np.int64(held[np.uint64(run.players[place])]) - 1
        signs[contrast] = run.contrasts[draw]
    terms[full, contrast] = run.total


@subroutine()
def _fill_sums(run: _PairSample, powers: Floats, sums: Floats, design: _Design) -> None:
    """The terms that sum, over all sets of three players, the product of their signed weights.

    A smooth function of a sum, such as a probability, bends along the players' own effects, so
    those are the weights. By Newton's identities a term needs only the sums of their first three
    powers. `sums` is left with each pair's sums of signed weights, of their cubes, and of signs.
    """
    (terms, loads), size = design, len(run.players)
    for place in range(size):
        first, last = run.first[run.players[place]], run.last[run.players[place]]
        powers[place, 0], powers[place, 1], powers[place, 2] = first, last, first + last
        powers[place, 2 * _SUMS] = 1.0
    for term in range(_SUMS):
        squares = total = 0.0
        for place in range(size):
            squares += powers[place, term] * powers[place, term]
        scale = 2 / np.sqrt(squares) if squares > 0 else 0.0  # so that the squares sum to 4
        for place in range(size):
            weight = scale * powers[place, term]
            powers[place, term], powers[place, _SUMS + term] = weight, weight * weight * weight
            total += weight
        for place in range(size):
            weight, others = powers[place, term], total - powers[place, term]
            loads[term, place] = weight * (others * others - 4 + weight * weight) / 2
    add_product(sums, terms, powers)
    for pair in range(len(terms)):
        for term in range(_SUMS):
            total, cubes = sums[pair, term], sums[pair, _SUMS + term]
            terms[pair, size + term] = (total * (total * total - 12) + 2 * cubes) * (1 / 6)


@subroutine()
def _choose_triples(
    ranked: Integers, strengths: Floats, promises: Floats, members: Integers, loads: Floats
) -> None:
    """Take the triples whose players' strengths have the largest products. `promises` is scratch.

    Sets their loads, and for each player in `members` a bit for each triple that holds it.
    """
    size = len(ranked)
    # The best k triples hold only the best k + 2 players.
    candidates = _count_triples(min(size, _LEADERS, len(loads) - _SUMS + 2))
    for index in range(candidates):
        one, two, three = _TRIPLES[index, 0], _TRIPLES[index, 1], _TRIPLES[index, 2]
        promises[index] = strengths[one] * strengths[two] * strengths[three]
    for term in range(_SUMS, len(loads)):
        best, most = 0, 0.0
        for index in range(candidates):
            if promises[index] > most:
                best, most = index, promises[index]
        promises[best] = 0.0
        for rank in _TRIPLES[best]:
            loads[term, ranked[rank]] = 1
            members[ranked[rank]] |= 1 << term - _SUMS


@subroutine()
def _fill_triples(members: Integers, design: _Design) -> None:
    """A product of three signs is 1 if an odd number of them are."""
    terms, size = design.terms, len(members)
    for pair in range(len(terms)):
        is_odd, products = 0, terms[pair, size + _SUMS : size + len(design.loads)]
        for place in range(size):
            is_odd ^= members[place] * (terms[pair, place] > 0)
        for triple in range(len(products)):
            products[triple] = 1.0 if is_odd >> triple & 1 else -1.0


@subroutine()
def _rank(run: _PairSample, ranked: Integers, strengths: Floats) -> None:
    """Sort the players' places by how much they matter at the ends, the most first."""
    squares = 0.0
    for place in range(len(ranked)):
        strength = abs(run.first[run.players[place]]) + abs(run.last[run.players[place]])
        squares += strength * strength
        rank = place
        while rank and strengths[rank - 1] < strength:
            ranked[rank], strengths[rank] = ranked[rank - 1], strengths[rank - 1]
            rank -= 1
        ranked[rank], strengths[rank] = place, strength
    scale = 1 / np.sqrt(squares) if squares > 0 else 0.0
    for rank in range(len(ranked)):
        strengths[rank] = scale * strengths[rank] + _LEAST_STRENGTH


@compiled(inline="always")
def _count_triples(n_players: int) -> int:
    return n_players * (n_players - 1) * (n_players - 2) // 6


@compiled()
def _fit_without_each(design: _Design, strata: Strata) -> _Fits:
    """Weighted ridge regressions that each leave a pair out, by the Sherman-Morrison formula."""
    terms, size, n_strata = design.terms, strata.drawn[0], len(strata.drawn)
    (n_pairs, width), n_terms = terms.shape, size + len(design.loads)
    fits = _Fits(np.zeros(n_pairs), padded_zeros(n_strata, width), padded_zeros(n_strata, width))
    if n_pairs > size:
        inverse, fit, scratch = (
            padded_zeros(width, width),
            padded_zeros(1, width),
            np.empty(n_pairs),
        )
        _solve(design, strata, scratch, inverse, fit)
        quadratic_forms(terms, inverse, padded_zeros(LANES, width), scratch)
        _leave_out(terms, strata, scratch, inverse, fit, padded_zeros(n_strata, width), fits)
    for stratum in range(n_strata):
        fits.coefficients[stratum, n_terms] = -1.0
    return fits


@subroutine()
def _solve(design: _Design, strata: Strata, weights: Floats, inverse: Floats, fit: Floats) -> None:
    """Fill in the inverse of the normal equations' matrix, and the fit followed by -1."""
    size, stop = strata.drawn[0], 0
    n_terms = size + len(design.loads)
    for stratum in range(len(strata.drawn)):
        start, stop = stop, stop + strata.drawn[stratum]
        for pair in range(start, stop):
            weights[pair] = strata.weight[stratum] / strata.drawn[stratum]
    weighted_gram(inverse, design.terms, weights)
    for term in range(size, n_terms):
        inverse[term, term] += _RIDGE / len(weights)
    # The first-order terms sum to zero, so pin the sum of their coefficients.
    for term in range(size):
        for other in range(size):
            inverse[term, other] += 1 / size
    invert(inverse[:n_terms])
    for term in range(n_terms + 1):
        fit[0, term] = inverse[term, n_terms] if term < n_terms else -1.0
        inverse[term, n_terms] = inverse[n_terms, term] = 0.0


@subroutine()
def _leave_out(
    terms: Floats,
    strata: Strata,
    leverages: Floats,
    inverse: Floats,
    fit: Floats,
    pulls: Floats,
    fits: _Fits,
) -> None:
    """Fill in `fits`, given each pair's leverage for a weight of 1. `pulls` is scratch."""
    stop = strata.drawn[0]
    for stratum in range(1, len(strata.drawn)):
        drawn = strata.drawn[stratum]
        start, stop, weight = stop, stop + drawn, strata.weight[stratum] / drawn
        if drawn < strata.population[stratum]:
            for pair in range(start, stop):
                missed = -dot_rows(fit, 0, terms, pair)
                fits.residuals[pair] = missed / max(1 - weight * leverages[pair], 1e-9)
            for pair in range(start, stop):
                add_row(fits.means, stratum, fits.residuals[pair] / drawn, terms, pair)
            add_row(pulls, stratum, -weight, fits.means, stratum)
            add_row(fits.coefficients, stratum, 1.0, fit, 0)
    add_product(fits.coefficients, pulls, inverse)
