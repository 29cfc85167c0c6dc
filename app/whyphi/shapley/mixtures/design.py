"""Chooses a few mixtures of two rows in which every column takes each of its possible values.

Each player gets a code of c bits. Mixture m, of 2^c, takes a player from x if m and the player's
code share an odd number of bits. Players whose codes are linearly independent (modulo 2) then meet
in every combination. Codes with one bit each are a colouring; allowing every code with an odd
number of bits needs fewer mixtures, such as 32 for all the pairs and triples of 16 players.
"""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Indices

MAX_BITS = 8


class Design(NamedTuple):
    """Mixture 0 is z, and the last mixture is x.

    A column's *pattern* has bit i set if the column's i-th player comes from x.
    """

    coalitions: Flags  # (mixtures, players); true where the mixture takes the player from x
    sizes: Indices  # (columns,); how many players each column depends on
    players: Indices  # (columns, largest size); which ones
    mixture: Indices  # (columns, patterns); a mixture in which the column has that pattern

    @property
    def is_column_wise(self) -> bool:
        """Whether no column depends on more than one player."""
        return len(self.coalitions) == 2


def find_design(reads: Flags) -> Design | None:
    """A design for columns that depend on these (columns, players), or None if it is too large."""
    sizes = reads.sum(axis=1, dtype=np.int32)
    widest = int(sizes.max(initial=1))
    if widest > MAX_BITS:
        return None
    sets = np.unique(reads[sizes > 1], axis=0)
    for bits in range(widest, MAX_BITS + 1):
        if (codes := _assign_codes(sets, bits)) is not None:
            break
    else:
        return None
    mixtures = np.arange(1 << bits, dtype=np.int32)
    coalitions = _is_odd(mixtures[:, None] & codes)
    players = np.zeros((len(reads), widest), np.int32)
    is_used = np.arange(widest) < sizes[:, None]
    players[is_used] = np.nonzero(reads)[1]
    patterns = (coalitions[:, players] & is_used) @ (1 << np.arange(widest))
    # Any mixture with the pattern would do. Taking z and x where they fit keeps a column that
    # depends on one player to the very numbers that the predictions were made from.
    mixture = np.zeros((len(reads), 1 << widest), np.int32)
    for each in [*mixtures[1:], 0]:
        mixture[np.arange(len(reads)), patterns[each]] = each
    return Design(coalitions, sizes, players, mixture)


def _assign_codes(sets: Flags, bits: int) -> Indices | None:
    """Greedily, the most entangled player first. None if some player is left without a code."""
    every_code = np.arange(1 << bits, dtype=np.int32)
    codes = np.ones(sets.shape[1], np.int32)
    # For each set, the sums of the codes that its players have so far.
    spans = np.tile(every_code == 0, (len(sets), 1))
    entanglement = sets.sum(axis=1) @ sets
    for player in np.argsort(-entanglement, kind="stable")[: np.count_nonzero(entanglement)]:
        own = sets[:, player]
        is_free = _is_odd(every_code) & ~spans[own].any(axis=0)
        if not is_free.any():
            return None
        codes[player] = is_free.argmax()
        spans[own] |= spans[own][:, every_code ^ codes[player]]
    return codes


def _is_odd(words: Indices) -> Flags:
    """Whether each has an odd number of bits set."""
    return np.asarray(np.unpackbits(words.astype(np.uint8)[..., None], axis=-1).sum(-1) % 2 == 1)
