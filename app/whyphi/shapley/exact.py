"""Shapley values by enumeration.

Against a reference row from which d players differ there are 2^d hybrids. Two of them are the
reference and the row itself, whose outputs are known. The others are numbered reference by
reference, and each adds to phi on its own, so any range of numbers is a unit of work.
"""

from collections.abc import Iterator

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.compiled import compiled
from whyphi.shapley.game import Game, Solution

_CELLS_PER_CALL = 1 << 20  # hybrids times players


def count_hybrids(n_players: int) -> int:
    """The evaluations for one reference row from which this many players differ."""
    return max((1 << n_players) - 2, 0)


def count_evaluations(differs: Flags) -> int:
    """The evaluations that `solve` makes, given `Game.differs`."""
    by_size = np.bincount(differs.sum(axis=1)).tolist()
    return sum(count * count_hybrids(size) for size, count in enumerate(by_size) if count)


def solve(game: Game) -> Solution:
    count = count_evaluations(game.differs)
    return Solution(solve_block(game, 0, count), evaluations=count)


def solve_block(game: Game, start: int, stop: int) -> Floats:
    """The part of phi (players,) that is due to hybrids `start` up to `stop`.

    Blocks that tile the range from 0 to `count_evaluations` sum to phi. The block that starts
    at 0 also carries the part due to the known outputs.
    """
    return game.weights @ _values(game, np.arange(len(game.weights)), start, stop)


def reference_values(game: Game, references: Integers) -> Floats:
    """The unweighted values (n, players) of the games of n reference rows, given by index.

    Takes `count_evaluations(game.differs[references])` evaluations.
    """
    return _values(game, references, 0, count_evaluations(game.differs[references]))


def _values(game: Game, references: Integers, start: int, stop: int) -> Floats:
    differs = game.differs[references]
    sizes = differs.sum(axis=1)
    origins = game.reference_outputs[references]
    values = np.zeros(differs.shape)
    if start == 0:
        values += differs * ((game.prediction - origins) / np.maximum(sizes, 1))[:, None]
    for owners, coalitions in _calls(differs, sizes, int(start), int(stop)):
        # Measured from the reference's own output, so that a large offset costs no digits.
        gains = game.evaluate(references[owners], coalitions) - origins[owners]
        _credit(differs, owners, coalitions, gains, values)
    return values


def _calls(
    differs: Flags, sizes: Integers, start: int, stop: int
) -> Iterator[tuple[Integers, Flags]]:
    """The hybrids in a range, a bounded number at a time, as (row of `differs`, coalition)."""
    if not 0 <= start <= stop <= count_evaluations(differs) < 1 << 62:
        raise ValueError("The hybrids asked for can't be numbered.")
    firsts = np.concatenate([[0], np.cumsum(np.maximum((1 << sizes) - 2, 0))])
    step = 1 << max((_CELLS_PER_CALL // differs.shape[1]).bit_length() - 1, 0)
    while start < stop:
        end = min(start + step, stop)
        if end < stop:
            # End on a round mask. Few players then vary within a call, which forests gain from.
            mask = end - int(firsts[np.searchsorted(firsts, end, side="right") - 1]) + 1
            end -= min(mask % step, mask - 1)
        yield _hybrids(differs, firsts, start, end)
        start = end


@compiled()
def _hybrids(differs: Flags, firsts: Integers, start: int, stop: int) -> tuple[Integers, Flags]:
    """A hybrid's place among its owner's is a mask, with a bit for each player that differs."""
    owners = np.empty(stop - start, np.int64)
    coalitions = np.empty((stop - start, differs.shape[1]), np.bool_)
    owner = 0
    for hybrid in range(stop - start):
        while start + hybrid >= firsts[owner + 1]:
            owner += 1
        owners[hybrid], mask = owner, start + hybrid - firsts[owner] + 1
        for player in range(differs.shape[1]):
            takes_bit = int(differs[owner, player])
            coalitions[hybrid, player] = mask & takes_bit
            mask >>= takes_bit
    return owners, coalitions


@compiled()
def _credit(
    differs: Flags, owners: Integers, coalitions: Flags, gains: Floats, values: Floats
) -> None:
    """Add each hybrid's gain to its members and take it from the others, by Shapley's weights."""
    n_players = differs.shape[1]
    # shares[s] = s! (d - s - 1)! / d!, the chance that a player comes right after a given s.
    shares = np.empty(n_players)
    owner = -1
    for hybrid in range(len(owners)):
        if owners[hybrid] != owner:
            owner = owners[hybrid]
            count = 0
            for player in range(n_players):
                count += differs[owner, player]
            shares[0] = 1 / count
            for size in range(1, count):
                shares[size] = shares[size - 1] * size / (count - size)
        size = 0
        for player in range(n_players):
            size += coalitions[hybrid, player]
        inside, outside = shares[size - 1] * gains[hybrid], -shares[size] * gains[hybrid]
        for player in range(n_players):
            share = inside if coalitions[hybrid, player] else outside
            values[owner, player] += share * differs[owner, player]
