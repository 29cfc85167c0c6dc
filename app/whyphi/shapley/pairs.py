"""The Shapley interaction index of two players, and how the largest pairs of a row are kept.

The index of i and j is v(S + i + j) - v(S + i) - v(S + j) + v(S), averaged over the sets S of the
other players with Shapley's weights (Grabisch and Roubens, 1999). The pair i < j has the *code*
i * players + j.
"""

from collections.abc import Sequence
from math import comb
from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.native.matrices import add_row

# A method that isn't `tree` or `linear` holds a few (players, players) arrays for the row at hand.
MAX_DENSE_PLAYERS = 1000

_BINOMIALS = np.array([[float(comb(n, k)) for k in range(simd.WORD)] for n in range(simd.WORD)])


def count_pairs(n_players: int) -> int:
    return n_players * (n_players - 1) // 2


class Pairs(NamedTuple):
    """The same number of pairs for each of n rows. The arrays are (n, pairs), in no set order."""

    codes: Integers
    values: Floats
    errors: Floats  # standard errors; NaN where nothing was sampled

    @staticmethod
    def blank(n_rows: int, count: int) -> "Pairs":
        """To be filled in with `put`."""
        shape = n_rows, count
        return Pairs(np.zeros(shape, np.int64), np.zeros(shape), np.full(shape, np.nan))

    @staticmethod
    def zeros(n_rows: int, count: int, n_players: int) -> "Pairs":
        """The pairs of an additive model."""
        return largest(np.empty(0, np.int64), np.empty((n_rows, 0)), count, n_players)

    @staticmethod
    def join(parts: "Sequence[Pairs]") -> "Pairs":
        """The rows of several, one after another."""
        return (
            parts[0] if len(parts) == 1 else Pairs(*map(np.concatenate, zip(*parts, strict=True)))
        )

    def put(self, rows: Integers | slice | int, found: "Pairs") -> None:
        for own, theirs in zip(self, found, strict=True):
            own[rows] = theirs

    def ranked(self) -> "Pairs":
        """Each row's pairs by falling absolute value, and equal ones in the players' order."""
        order = np.lexsort((self.codes, -np.abs(self.values)))
        return Pairs._make(np.take_along_axis(array, order, axis=1) for array in self)

    def matrices(self, phi: Floats) -> Floats:
        """(n, players, players): half of each index on each side, and lines that sum to phi."""
        halves, diagonal = self.halves(self.values, phi.shape[1]), np.arange(phi.shape[1])
        halves[:, diagonal, diagonal] = phi - halves.sum(axis=2)
        return halves

    def halves(self, numbers: Floats, n_players: int) -> Floats:
        """(n, players, players), with half of each pair's number on each side of zeros."""
        halves = np.zeros((len(numbers), n_players, n_players))
        rows, (first, second) = np.arange(len(numbers))[:, None], np.divmod(self.codes, n_players)
        halves[rows, first, second] = halves[rows, second, first] = numbers / 2
        return halves


def largest(
    codes: Integers, values: Floats, count: int, n_players: int, errors: Floats | None = None
) -> Pairs:
    """Each row's `count` largest of the (n, pairs) values. A pair that isn't in `codes` is 0."""
    if (missing := count - len(codes)) > 0:
        first = _first_codes(count, n_players)
        is_spare = np.ones(first[-1] + 1, np.bool_)  # `np.setdiff1d` takes longer than a row does
        is_spare[codes[codes < len(is_spare)]] = False
        codes = np.concatenate([codes, first[is_spare[first]][:missing]])
        values = np.concatenate([values, np.zeros((len(values), missing))], axis=1)
    if count == len(codes):
        chosen: tuple[slice | Integers, ...] = (slice(None), slice(None))
        codes = codes[None].repeat(len(values), axis=0)
    else:
        # NaN sorts last, so it is kept, and the caller sees that the row failed.
        places = np.abs(values).argpartition(-count, axis=1)[:, -count:]
        chosen, codes = (np.arange(len(values))[:, None], places), codes[places]
    return Pairs(
        codes, values[chosen], np.full(codes.shape, np.nan) if errors is None else errors[chosen]
    )


def largest_of_matrix(indices: Floats, errors: Floats | None, count: int) -> Pairs:
    """One row's largest pairs, from symmetric (players, players) arrays."""
    codes = _first_codes(count_pairs(len(indices)), len(indices))
    upper = None if errors is None else errors.take(codes)[None]
    return largest(codes, indices.take(codes)[None], count, len(indices), upper)


def _first_codes(count: int, n_players: int) -> Integers:
    enough = min(2 * count // max(n_players - 1, 1) + 1, n_players)  # of the first players
    return np.flatnonzero(np.arange(enough)[:, None] < np.arange(n_players))[:count]


def cube_shares(max_players: int) -> Floats:
    """Each pair's share of a value that needs a players from x and b from z.

    [a, b] holds the shares of two of the a, of one of each, and of two of the b. With
    w(a, b) = a! b! / (a + b + 1)!, they are w(a - 2, b), -w(a - 1, b - 1) and w(a, b - 2).
    """
    counts = np.arange(max_players + 1.0)
    steps = np.vstack([1 / (counts + 1), counts[1:, None] / (counts[1:, None] + counts + 1)])
    weights = np.cumprod(steps, axis=0)
    shares = np.zeros((max_players + 1, max_players + 1, 3))
    shares[2:, :, 0], shares[1:, 1:, 1] = weights[:-2], -weights[:-1, :-1]
    shares[:, 2:, 2] = weights[:, :-2]
    return shares


def weigh_hybrids(
    differs: Flags,
    references: Integers,
    coalitions: Flags,
    amounts: Floats,
    *,
    is_sample: bool = False,
    power: int = 1,
) -> Floats:
    """The sum (players, players) of each hybrid's amount times its weight in each pair's index.

    The first three arguments are as in `Game`. If `is_sample`, a hybrid stands for all those of its
    size. Each term is raised to `power`. The diagonal means nothing.
    """
    n_players = differs.shape[1]
    padded = -(-n_players // simd.LANES) * simd.LANES
    sums, lines = simd.matrix(n_players, padded), simd.matrix(2, padded)
    _add_hybrids(differs, references, coalitions, amounts, is_sample, power, lines, sums)
    return sums[:, :n_players]


@compiled(_nrt=False)
def _add_hybrids(
    differs: Flags,
    references: Integers,
    coalitions: Flags,
    amounts: Floats,
    is_sample: bool,
    power: int,
    lines: Floats,
    sums: Floats,
) -> None:
    """`lines` is scratch for what a player outside the coalition gets, and one inside it."""
    for hybrid in range(len(amounts)):
        playing, held = differs[references[hybrid]], coalitions[hybrid]
        size = inside = 0
        for player in range(len(held)):
            size += playing[player]
            inside += playing[player] & held[player]
        outside = size - inside
        amount = size * amounts[hybrid] / (1.0 if is_sample else _BINOMIALS[size, inside])
        both = (amount / max(inside * (inside - 1), 1)) ** power
        one = (-amount / max(inside * outside, 1)) ** power
        neither = (amount / max(outside * (outside - 1), 1)) ** power
        for player in range(len(held)):
            lines[0, player] = playing[player] * (one if held[player] else neither)
            lines[1, player] = playing[player] * (both if held[player] else one)
        for player in range(len(held)):
            if playing[player]:
                add_row(sums, player, 1.0, lines, 1 if held[player] else 0)
