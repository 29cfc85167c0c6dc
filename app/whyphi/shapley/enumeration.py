"""Shapley values by enumeration.

Against a reference row from which d players differ there are 2^d hybrids. Two of them are the
reference and the row itself, whose outputs are known. The others are numbered reference by
reference, and each adds to phi on its own, so any range of numbers is a unit of work.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.game import Game, Solution, list_players
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.pairs import weigh_hybrids

_CELLS_PER_CALL = 1 << 20  # hybrids times players
_HYBRIDS_PER_STRIP = 256


class _Span(NamedTuple):
    """A range of hybrids, by reference. A mask has a bit for each player that differs."""

    owners: Integers  # (n,), rows of `differs`
    masks: Integers  # (n,), of each one's first hybrid; those of the others count up from it
    edges: Integers  # (n + 1,), where each one's hybrids start and stop in the range


def count_hybrids(n_players: int) -> int:
    """The evaluations for one reference row from which this many players differ."""
    return max((1 << n_players) - 2, 0)


def count_evaluations(differs: Flags) -> int:
    """The evaluations that `solve` makes, given `Game.differs`."""
    by_size = np.bincount(differs.sum(axis=1)).tolist()
    return sum(count * count_hybrids(size) for size, count in enumerate(by_size) if count)


def solve(game: Game) -> Solution:
    """The exact values, from every hybrid."""
    count = count_evaluations(game.differs)
    return Solution(solve_block(game, 0, count), evaluations=count)


def solve_block(game: Game, start: int, stop: int) -> Floats:
    """The part of phi (players,) that is due to hybrids `start` up to `stop`.

    Blocks that tile the range from 0 to `count_evaluations` sum to phi. The block that starts
    at 0 also carries the part due to the known outputs.
    """
    return game.weights @ _values(game, np.arange(len(game.weights)), start, stop)


def solve_with_pairs(game: Game, start: int = 0, stop: int | None = None) -> Solution:
    """Like `solve`, or `solve_block` if given a range, with the pairs from the same hybrids."""
    pairs = np.zeros((game.differs.shape[1],) * 2)

    def add(references: Integers, coalitions: Flags, outputs: Floats) -> Floats:
        gains = game.weights[references] * (outputs - game.reference_outputs[references])
        pairs[:] += weigh_hybrids(game.differs, references, coalitions, gains)
        return outputs

    stop = count_evaluations(game.differs) if stop is None else stop
    watched = game._replace(evaluate=lambda rows, held: add(rows, held, game.evaluate(rows, held)))
    phi = solve_block(watched, start, stop)
    if start == 0:
        add(np.arange(len(game.weights)), game.differs, np.array(game.prediction))
    return Solution(phi, evaluations=stop - start, pairs=pairs)


def reference_values(game: Game, references: Integers) -> Floats:
    """The unweighted values (n, players) of the games of n reference rows, given by index.

    Takes `count_evaluations(game.differs[references])` evaluations.
    """
    return _values(game, references, 0, count_evaluations(game.differs[references]))


def _values(game: Game, references: Integers, start: int, stop: int) -> Floats:
    differs = game.differs[references]
    if not 0 <= start <= stop <= count_evaluations(differs) < 1 << 62:
        raise ValueError("The hybrids asked for can't be numbered.")
    sizes, origins = differs.sum(axis=1), game.reference_outputs[references]
    firsts = np.concatenate([[0], np.cumsum(np.maximum((1 << sizes) - 2, 0))])
    values = np.zeros(differs.shape)
    for first, last in _calls(firsts, differs.shape[1], int(start), int(stop)):
        span = _span(firsts, first, last)
        _credit(differs, origins, span, game.evaluate(*_hybrids(differs, references, span)), values)
    if start == 0:
        values += differs * ((game.prediction - origins) / np.maximum(sizes, 1))[:, None]
    return values


def _calls(firsts: Integers, n_players: int, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Cut a range into bounded ones. `firsts` is the number of each reference's first hybrid."""
    step = 1 << max((_CELLS_PER_CALL // n_players).bit_length() - 1, 0)
    while start < stop:
        end = min(start + step, stop)
        if end < stop:
            # End on a round mask. Few players then vary within a call, which forests gain from.
            mask = end - int(firsts[np.searchsorted(firsts, end, side="right") - 1]) + 1
            end -= min(mask % step, mask - 1)
        yield start, end
        start = end


def _span(firsts: Integers, start: int, stop: int) -> _Span:
    low, high = np.searchsorted(firsts, [start, stop - 1], side="right") - 1
    edges = np.clip(firsts[low : high + 2], start, stop)
    return _Span(np.arange(low, high + 1), edges[:-1] - firsts[low : high + 1] + 1, edges - start)


@compiled()
def _hybrids(differs: Flags, references: Integers, span: _Span) -> tuple[Integers, Flags]:
    """The arguments of `Game.evaluate`."""
    chosen = np.empty(span.edges[-1], np.int64)
    coalitions = np.empty((len(chosen), differs.shape[1]), np.bool_)
    for index, owner in enumerate(span.owners):
        start, stop = span.edges[index], span.edges[index + 1]
        for hybrid in range(start, stop):
            chosen[hybrid] = references[owner]
        # Each strip starts as a copy of the one before, from which few players' columns differ.
        for first in range(start, stop, _HYBRIDS_PER_STRIP):
            strip = coalitions[first : min(first + _HYBRIDS_PER_STRIP, stop)]
            cells, before = strip.ravel(), coalitions[max(first - _HYBRIDS_PER_STRIP, 0) :].ravel()
            for cell in range(len(cells) if first > start else 0):
                cells[cell] = before[cell]
            mask, place = span.masks[index] + first - start, 0
            changing = (mask - _HYBRIDS_PER_STRIP) ^ (mask + _HYBRIDS_PER_STRIP - 1)
            for player in range(differs.shape[1]):
                bit = np.int64(differs[owner, player]) << place
                place += differs[owner, player]
                if first == start or _HYBRIDS_PER_STRIP <= bit <= changing:
                    for hybrid in range(len(strip)):
                        strip[hybrid, player] = (mask + hybrid) & bit
    return chosen, coalitions


@compiled()
def _credit(differs: Flags, origins: Floats, span: _Span, outputs: Floats, values: Floats) -> None:
    """Add each hybrid's gain to its members and take it from the others, by Shapley's weights."""
    # shares[s] = s! (d - s - 1)! / d!, the chance that a player comes right after a given s.
    shares, players = np.empty(differs.shape[1]), np.empty(differs.shape[1], np.int64)
    amounts = np.empty(len(outputs))
    for index, owner in enumerate(span.owners):
        own, mask = outputs[span.edges[index] : span.edges[index + 1]], span.masks[index]
        n_players, count, taken = list_players(differs[owner], players), len(own), 0.0
        for size in range(n_players):
            shares[size] = shares[size - 1] * size / (n_players - size) if size else 1 / n_players
        for hybrid in range(count):
            held = np.int64(simd.count_bits(np.uint64(mask + hybrid)))
            # Measured from the reference's own output, so that a large offset costs no digits.
            gain = own[hybrid] - origins[owner]
            taken += shares[held] * gain  # from every player, so members get it back
            amounts[hybrid] = (shares[held - 1] + shares[held]) * gain
        for player in players[: n_players if count else 0]:
            values[owner, player] += _fold(amounts[:count], mask & 1) - taken
            mask, count = mask >> 1, ((mask & 1) + count + 1) // 2


@compiled(_nrt=False)
def _fold(amounts: Floats, starts_odd: int) -> float:
    """Return the sum for the odd masks. Then, at the front, add each to the even one before it."""
    odd_total = amounts[0] if starts_odd else 0.0
    for even in range(starts_odd, len(amounts), 2):
        odd = amounts[even + 1] if even + 1 < len(amounts) else 0.0
        odd_total += odd
        amounts[(even + starts_odd) // 2] = amounts[even] + odd
    return odd_total
