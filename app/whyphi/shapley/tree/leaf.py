"""The Shapley values of one leaf.

A row's *pattern* at a leaf has a bit for each player whose conditions on the path it fails. If the
patterns of x and z overlap, no hybrid reaches the leaf. Otherwise, with a bits in that of z and b
in that of x, each of the a players gains (a-1)! b! / (a+b)! of the leaf's value, and each of the b
players loses a! (b-1)! / (a+b)! of it (Laberge and Pequignot, arXiv 2209.15123).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley.arrays import Floats
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import subroutine
from whyphi.shapley.native.simd import LANES, WORD

Masks = NDArray[np.uint32]
# numba compiles a function anew for each literal that it is passed, but not for np.int64(0).
Index = int | np.int64

MAX_SLOTS = 32  # the bits in a pattern
MAX_VECTORS = MAX_SLOTS // LANES


def gain_shares(max_players: int) -> Floats:
    """[b, a] is (a-1)! b! / (a+b)!, or 0 where a is 0. By symmetry, [a, b] is the share lost."""
    counts = np.arange(1.0, max_players + 1)
    shares = np.zeros((max_players + 1, max_players + 1))
    shares[0, 1:] = 1 / counts
    shares[1:, 1:] = np.cumprod(counts[:, None] / (counts[:, None] + counts), axis=0) / counts
    return shares


class Constants(NamedTuple):
    shares: Floats
    bits_of_byte: Floats  # (256, LANES)


CONSTANTS = Constants(gain_shares(MAX_SLOTS), simd.matrix(256, LANES))
CONSTANTS.bits_of_byte[:] = np.arange(256)[:, None] >> np.arange(LANES) & 1


class Histogram(NamedTuple):
    """Patterns of the references. `patterns` has WORD spare entries, since it is read by words."""

    patterns: Masks
    weights: Floats  # of the references with that pattern, times the leaf's value


@subroutine(forceinline=True)
def leaf_values(
    constants: Constants,
    histogram: Histogram,
    start: Index,
    stop: Index,
    width: np.uint8,
    own: np.uint32,
    values: Floats,
    position: Index,
) -> None:
    """Add the values of `width` slots, for the pattern `own`, to the vectors from `position` on."""
    shares, bits = constants
    failures = simd.count_bits(own)
    first = second = third = fourth = simd.zeros()
    loss, offset = 0.0, start
    while offset < stop:
        survivors = simd.disjoint(histogram.patterns, offset, own) & simd.first_bits(stop - offset)
        while survivors:
            index = np.uint64(offset) + simd.lowest_bit(survivors)
            survivors = simd.without_lowest_bit(survivors)
            theirs, weight = histogram.patterns[index], histogram.weights[index]
            their_failures = simd.count_bits(theirs)
            loss += weight * shares[their_failures, failures]
            gain = weight * shares[failures, their_failures]
            first = simd.add_scaled(first, gain, simd.load(bits, theirs & 255))
            if width > LANES:
                second = simd.add_scaled(second, gain, simd.load(bits, theirs >> 8 & 255))
            if width > 2 * LANES:
                third = simd.add_scaled(third, gain, simd.load(bits, theirs >> 16 & 255))
            if width > 3 * LANES:
                fourth = simd.add_scaled(fourth, gain, simd.load(bits, theirs >> 24))
        offset += WORD
    for part, gains in enumerate((first, second, third, fourth)):
        if width > part * LANES:
            lost = simd.load(bits, own >> LANES * part & 255)
            simd.add_to(values, position + part, simd.add_scaled(gains, -loss, lost))


class Distinct(NamedTuple):
    """Working memory in which rows with the same pattern are gathered."""

    patterns: Masks  # the distinct ones
    of_row: Masks  # each row's position in `patterns`
    by_hash: Masks

    @staticmethod
    def for_rows(count: int) -> "Distinct":
        sizes = (count + WORD, count, 4 << count.bit_length())
        return Distinct(*(np.zeros(size, np.uint32) for size in sizes))


@subroutine()
def find_distinct(patterns: Masks, distinct: Distinct) -> int:
    """Fill in `distinct` and return the number of patterns.

    A collision only lists a pattern twice, which costs time but changes no sum. So there is no
    probing, and no clearing between calls.
    """
    bits, count = simd.lowest_bit(len(distinct.by_hash)), 0
    for row in range(len(patterns)):
        pattern = patterns[row]
        bucket = simd.hash_bits(pattern, bits)
        position = distinct.by_hash[bucket]
        if position >= count or distinct.patterns[position] != pattern:
            position = np.uint32(count)
            distinct.by_hash[bucket] = position
            distinct.patterns[position] = pattern
            count += 1
        distinct.of_row[row] = position
    return count


@subroutine()
def count_patterns(
    distinct: Distinct,
    count: int,
    weights: Floats,
    value: float,
    histogram: Histogram,
    start: Index,
) -> int:
    """Write the patterns that have some weight from `start` on, and return their end."""
    totals = histogram.weights[start:]
    for position in range(count):
        totals[position] = 0.0
    for row in range(len(weights)):
        totals[distinct.of_row[row]] += weights[row]
    stop = start
    for position in range(count):
        if totals[position] > 0:
            histogram.patterns[stop] = distinct.patterns[position]
            histogram.weights[stop] = totals[position] * value
            stop += 1
    return int(stop)


@subroutine()
def distinct_values(
    constants: Constants,
    histogram: Histogram,
    start: Index,
    stop: Index,
    width: np.uint8,
    patterns: Masks,
    values: Floats,
) -> None:
    """Each pattern has MAX_VECTORS vectors of `values`. Set those that `width` slots take."""
    for index in range(len(patterns)):
        position = np.int64(MAX_VECTORS * index)
        for part in range(MAX_VECTORS):
            if width > part * LANES:
                simd.clear(values, position + part)
        leaf_values(constants, histogram, start, stop, width, patterns[index], values, position)


@subroutine()
def add_by_pattern(values: Floats, of_row: Masks, parts: int, totals: Floats) -> None:
    """Add to `totals`, by vector and then by row, the `distinct_values` of each row's pattern."""
    for part in range(parts):
        for row in range(len(of_row)):
            value = simd.load(values, MAX_VECTORS * of_row[row] + part)
            simd.add_to(totals, part * len(of_row) + row, value)
