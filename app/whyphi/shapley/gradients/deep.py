"""DeepLIFT's rescale rule, averaged over the reference rows.

The values add up, but they are not Shapley values: the rule shares each unit's change between its
inputs in proportion, however they interact.
"""

import numpy as np

from whyphi.shapley.arrays import Floats
from whyphi.shapley.game import EncodedBackground, Solution
from whyphi.shapley.gradients.slopes import Chain


def solve(chain: Chain, references: EncodedBackground, row: Floats) -> Solution:
    rows, weights, player_of_column, n_players = references
    own, step = chain.trace(row[None]), chain.rows_per_block
    by_column = np.zeros(len(row))
    for start in range(0, len(rows), step):
        block = slice(start, start + step)
        slopes = chain.slopes(chain.trace(rows[block]), own)
        by_column += weights[block] @ (slopes * (row - rows[block]))
    phi = np.bincount(player_of_column, by_column, n_players)
    return Solution(np.asarray(phi, np.float64), evaluations=len(rows))
