"""Interventional TreeSHAP: exact Shapley values of a forest against a background.

`leaf` has the formula. Three strategies apply it: `tables` for shallow trees, `patterns` for deep
ones, and `walk` for whatever those two leave. `stand` chooses between them.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.forest import Forest
from whyphi.shapley.game import References
from whyphi.shapley.tree.layout import lay_out
from whyphi.shapley.tree.stand import WORKING_BYTES, Stand

_MAX_BLOCK_ROWS = 2**14
_MIN_ROWS_PER_THREAD = 128


class PreparedForest:
    """Explains `factor` times one score of a forest. Safe to use from several threads.

    What it keeps fits `memory_budget`, unless the trees' own layout (48 bytes a node) does not.
    """

    def __init__(
        self, forest: Forest, score: int, factor: float, references: References, memory_budget: int
    ) -> None:
        def divide(trees: Integers, budget: int) -> list[Stand]:
            layout, splits = lay_out(forest, trees, score, factor, references)
            # Every set of categories is a family, so ranks can outgrow the background many times.
            too_many = splits.rank_bytes(len(references.rows)) > max(
                WORKING_BYTES, references.rows.nbytes
            )
            if too_many and len(trees) > 1:
                halves = np.array_split(trees, 2)
                return [stand for half in halves for stand in divide(half, budget // 2)]
            return [Stand(forest, layout, splits, references, budget)]

        outputs = score - forest.first_output
        trees = np.flatnonzero((outputs >= 0) & (outputs < forest.value.shape[1]))
        self.stands = divide(trees, memory_budget)
        self.nbytes = sum(stand.nbytes for stand in self.stands)
        self._n_players = references.n_players
        bytes_per_row = 8 * self._n_players + max(s.splits.rank_bytes(1) for s in self.stands)
        self._block_rows = min(_MAX_BLOCK_ROWS, WORKING_BYTES // (bytes_per_row + 1) + 1)

    def shapley_values(self, rows: Floats, threads: int = 1) -> Floats:
        """(n, columns) to (n, players)."""
        rows = np.require(rows, np.float64, ["C", "W"])
        phi = np.empty((len(rows), self._n_players))
        threads = max(1, min(threads, len(rows) // _MIN_ROWS_PER_THREAD))
        # Rows share more work in larger blocks, so there are as few as keep the threads busy.
        n_blocks = threads * -(-len(rows) // (threads * self._block_rows))

        def solve(block: int) -> None:
            span = slice(block * len(rows) // n_blocks, (block + 1) * len(rows) // n_blocks)
            by_player = np.zeros((self._n_players, span.stop - span.start))
            for stand in self.stands:
                stand.add_values(rows[span], by_player)
            phi[span] = by_player.T

        if threads == 1:
            for block in range(n_blocks):
                solve(block)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(solve, range(n_blocks)))
        return phi
