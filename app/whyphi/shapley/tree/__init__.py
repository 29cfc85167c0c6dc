"""Interventional TreeSHAP: exact Shapley values of a forest against a background.

`leaf` has the formula. Three strategies apply it: `tables` for shallow trees, `patterns` for deep
ones, and `walk`, which keeps nothing, for whatever those two leave. `stand` chooses between them.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from whyphi.schemas.errors import ModelRefused
from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.forest import LEAF, Forest
from whyphi.shapley.game import EncodedBackground
from whyphi.shapley.native import simd
from whyphi.shapley.tree import tables
from whyphi.shapley.tree.batch import MAX_BLOCK_ROWS, WORKING_BYTES, TreeBatch
from whyphi.shapley.tree.layout import Layout, Problem, lay_out

_MAX_STAND_NODES = 2**19  # which bounds the memory that preparing takes
_MIN_ROWS_PER_THREAD = 128


class PreparedForest:
    """Explains `factor` times one score of a forest. Safe to use from several threads.

    What it keeps fits `memory_budget`, apart from a few numbers for each tree.
    """

    def __init__(
        self,
        forest: Forest,
        score: int,
        factor: float,
        references: EncodedBackground,
        memory_budget: int,
    ) -> None:
        _check_links(forest)
        references = references._replace(
            rows=np.require(references.rows, np.float64, ["C", "W"]),
            weights=np.require(references.weights, np.float64, ["C", "W"]),
            n_players=int(references.n_players),
            player_of_column=np.require(references.player_of_column, np.int64, ["C", "W"]),
        )
        problem = Problem(forest, score, references)
        outputs, sizes = problem.outputs(np.arange(len(forest.roots))), problem.tree_sizes()
        trees = np.flatnonzero((outputs >= 0) & (outputs < forest.value.shape[1]))
        self.stands: list[TreeBatch] = []
        self.nbytes, nodes_left, rank_bytes = 0, int(sizes[trees].sum()), 0
        for layout in _divide(problem, trees):
            nodes = int(sizes[layout.trees].sum())
            share = (memory_budget - self.nbytes) * nodes // nodes_left
            self.stands.append(TreeBatch(problem, layout, share))
            self.nbytes, nodes_left = self.nbytes + self.stands[-1].nbytes, nodes_left - nodes
            rank_bytes = max(rank_bytes, layout.splits.rank_bytes(1))
        self._factor, self._n_players = factor, references.n_players
        # Rows share more of the work of a deep tree in larger blocks.
        most = MAX_BLOCK_ROWS if any(stand.deep for stand in self.stands) else tables.ROWS_PER_PASS
        self._block_rows = min(most, WORKING_BYTES // (8 * self._n_players + rank_bytes + 1) + 1)

    def shapley_values(self, rows: Floats, threads: int = 1) -> Floats:
        """(n, columns) to (n, players)."""
        if not (rows.flags.c_contiguous and rows.flags.writeable):
            rows = rows.copy()
        phi = np.empty((len(rows), self._n_players))
        if len(rows) < simd.LANES:
            self._solve(rows, phi)
            return phi
        # As few blocks as keep the threads busy, of about equal size and in whole cache lines.
        threads = max(1, min(threads, len(rows) // _MIN_ROWS_PER_THREAD))
        n_blocks = threads * -(-len(rows) // (threads * self._block_rows))
        size = 2 * simd.LANES * -(-len(rows) // (2 * simd.LANES * n_blocks))
        cuts = range(size, len(rows), size)
        blocks = np.split(rows, cuts), np.split(phi, cuts)
        if threads == 1:
            list(map(self._solve, *blocks))
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(self._solve, *blocks))
        return phi

    def _solve(self, rows: Floats, phi: Floats) -> None:
        by_player = simd.matrix(self._n_players, len(rows))
        for stand in self.stands:
            stand.add_values(rows, by_player)
        # Adding 0 mends the -0.0 that a negative factor makes.
        phi[:] = by_player.T if self._factor == 1 else by_player.T * self._factor + 0.0


def _check_links(forest: Forest) -> None:
    is_inner = forest.left != LEAF
    links = np.concatenate([forest.roots, forest.left[is_inner], forest.right[is_inner]])
    if np.bincount(links).max(initial=0) > 1:
        raise ModelRefused("The model is not a set of trees: a node has two parents.")


def _divide(problem: Problem, trees: Integers) -> Iterator[Layout]:
    """Halve the trees until each part can be prepared within the working memory."""
    if len(trees) == 1 or 0 < problem.tree_sizes()[trees].sum() <= _MAX_STAND_NODES:
        layout, rows = lay_out(problem, trees), problem.references.rows
        # Every set of categories is a family, so ranks can outgrow the background many times.
        room = max(WORKING_BYTES, rows.nbytes)
        if len(trees) == 1 or layout.splits.rank_bytes(len(rows)) <= room:
            yield layout
            return
    if len(trees):
        for half in np.array_split(trees, 2):
            yield from _divide(problem, half)
