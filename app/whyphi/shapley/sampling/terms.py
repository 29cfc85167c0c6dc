"""The terms of `kernel`'s surrogate, on one reference row's sample of pairs.

With signs of 1 for a coalition's members and -1 for the others, the terms are each sign, a few
weighted sums of all products of three signs, and single such products. From each is taken its
value on the full coalition times the mean sign. A term's load on a player is the weight of the
products that hold that player.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.native.matrices import add_product, add_row, padded_zeros

_SUMS = 3  # of products
_LEADERS = 10  # the players whose triples may enter the surrogate
_TRIPLES = np.array(sorted(combinations(range(_LEADERS), 3), key=max))  # of ranks
_MAX_TRIPLES = 48  # the fit's time grows with the square of this
_PAIRS_PER_TRIPLE = 4
_LEAST_STRENGTH = 0.02


class Run(NamedTuple):
    """An independent sample of one reference row's pairs, besides those of single players."""

    players: Integers  # (size,), those that differ
    first: Floats  # (all players,), what each adds when it comes first
    last: Floats  # (all players,), and when it comes last
    total: float  # the output on the row less that on the reference
    coalitions: Flags  # (draws, all players)
    contrasts: Floats  # (draws,), the output on a coalition less that on its complement


class Design(NamedTuple):
    """Padded. Single players come first among the pairs, and signs among the terms."""

    terms: Floats  # (pairs, terms + 1); the last column is the contrast, centred like the terms
    loads: Floats  # (terms of third order, size)


@compiled()
def make_design(run: Run) -> Design:
    size, n_pairs = len(run.players), len(run.players) + len(run.contrasts)
    affordable = max(n_pairs - 2 * size, 0) // _PAIRS_PER_TRIPLE
    count = min(affordable, _count_triples(min(size, _LEADERS)), _MAX_TRIPLES)
    # One more row, for the full coalition.
    design = Design(
        padded_zeros(n_pairs + 1, size + _SUMS + count + 1), padded_zeros(_SUMS + count, size)
    )
    powers, sums = padded_zeros(size, 2 * _SUMS + 1), padded_zeros(n_pairs + 1, 2 * _SUMS + 1)
    _fill_signs(run, design)
    _fill_sums(run, powers, sums, design)
    if count:
        _fill_triples(
            run, np.empty(size, np.int64), np.empty(size), np.empty(len(_TRIPLES)), design
        )
    for pair in range(n_pairs):
        add_row(design.terms, pair, -sums[pair, 2 * _SUMS] / size, design.terms, n_pairs)
    return Design(design.terms[:n_pairs], design.loads)


@compiled(_nrt=False)
def _fill_signs(run: Run, design: Design) -> None:
    """And the contrasts."""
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


@compiled(_nrt=False)
def _fill_sums(run: Run, powers: Floats, sums: Floats, design: Design) -> None:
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


@compiled(_nrt=False)
def _fill_triples(
    run: Run, ranked: Integers, strengths: Floats, promises: Floats, design: Design
) -> None:
    """The triples whose players' strengths have the largest products. The arrays are for room."""
    (terms, loads), size = design, len(run.players)
    _rank(run, ranked, strengths)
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
        one, two, three = (
            ranked[_TRIPLES[best, 0]],
            ranked[_TRIPLES[best, 1]],
            ranked[_TRIPLES[best, 2]],
        )
        for pair in range(len(terms)):
            terms[pair, size + term] = terms[pair, one] * terms[pair, two] * terms[pair, three]
        loads[term, one] = loads[term, two] = loads[term, three] = 1


@compiled(_nrt=False)
def _rank(run: Run, ranked: Integers, strengths: Floats) -> None:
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
