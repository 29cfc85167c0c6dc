"""A setting and a row become a game, for the methods that only evaluate the model."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from whyphi.explain.recipe import RowSolver, Setting
from whyphi.models.links import Link, LinkKind
from whyphi.models.model import BlackBox, Head, OffsetForest
from whyphi.schemas.base import Label
from whyphi.schemas.errors import InvalidInput
from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.forest import LEAF, Forest
from whyphi.shapley.forms import Linear, Network
from whyphi.shapley.game import Budget, Game, Solution
from whyphi.shapley.hybrids import dense, forest
from whyphi.shapley.hybrids.batch import Hybrids, mark_differences, mix
from whyphi.tables.rows import Rows

COUPLING_LINKS = ("softmax", "one_vs_rest")  # in which each target depends on every score

_CELLS_PER_BLOCK = 1 << 20
# A local black box takes time for each call, and often for each column in it. These many rows repay
# that, yet a narrow model's own arrays stay in the cache.
_FEWEST_ROWS_PER_CALL, _MOST_ROWS_PER_CALL = 1 << 12, 1 << 14
_MOST_CELLS_PER_CALL = 3 << 20  # see `_keep_freed_memory`
_ROWS_COMPARED = 128
_ONE_SIDED: dict[LinkKind, LinkKind] = {"margin": "identity", "logistic": "sigmoid"}

Outputs = Callable[[Hybrids, tuple[Label, ...]], Floats]  # also takes the row's unseen labels


def columns_read(head: Head, n_columns: int) -> Flags:
    """False for each encoded column that can't change any score."""
    if isinstance(head, OffsetForest):
        return np.append(columns_read(head.forest, n_columns - 1), True)
    if isinstance(head, Forest):
        return np.bincount(head.column[head.left != LEAF], minlength=n_columns) > 0
    if isinstance(head, Linear | Network):
        weights = head.coefficients if isinstance(head, Linear) else head.layers[0].weights
        return np.asarray(weights.any(axis=1))
    return np.ones(n_columns, np.bool_)


def count_players_read(setting: Setting) -> int:
    """How many players could differ from a reference row."""
    players = setting.references.player_of_column
    return len(set(players[columns_read(setting.scorer.head, len(players))].tolist()))


def count_players_differing(setting: Setting) -> int:
    """How many players differ between two reference rows, on average and rounded up."""
    rows, _, players, n_players = setting.references
    sample = rows[:: math.ceil(len(rows) / _ROWS_COMPARED)].copy()
    # Equal cells lie together, because the rows are sorted. So each meets the one furthest away.
    others = np.roll(sample, len(sample) // 2, axis=0)
    differs = np.zeros((len(sample), n_players), np.bool_)
    is_read = columns_read(setting.scorer.head, len(players))
    mark_differences(others, sample, is_read, players, differs)
    return math.ceil(np.count_nonzero(differs) / len(sample))


class GameSolver(RowSolver):
    """Hands each row's game to `solve`."""

    def __init__(self, setting: Setting, solve: Callable[[Game, Budget], Solution]) -> None:
        self._setting = setting
        self._solve = solve
        self._read = columns_read(setting.scorer.head, setting.references.rows.shape[1])
        self._outputs, width = _prepare_outputs(setting)
        self._step = max(_CELLS_PER_BLOCK // max(width, setting.references.n_players), 1)
        if isinstance(setting.scorer.head, BlackBox) and not setting.scorer.head.is_remote:
            fewest = min(_FEWEST_ROWS_PER_CALL, _MOST_CELLS_PER_CALL // width)
            self._step = min(max(self._step, fewest), _MOST_ROWS_PER_CALL)
            _keep_freed_memory()

    def solve(self, row: Rows, prediction: float, budget: Budget) -> Solution:
        return self._solve(self.game(row, prediction), budget)

    def solve_and_score(self, row: Rows, budget: Budget) -> tuple[Solution, Floats]:
        """For a black box: also the row's scores (1, scores), which join the first call."""
        scorer, target = self._setting.scorer, self._setting.target
        own: list[tuple[Floats, float]] = []  # the scores and the prediction, once known

        def first_call(hybrids: Floats) -> Floats:
            scores = scorer.scores(Rows(np.concatenate([row.values, hybrids]), row.unseen))
            outputs = scorer.link.apply(scores)[:, target]
            if not math.isfinite(outputs[0]):
                raise InvalidInput("The model has no number for this row.")
            own.append((scores[:1].copy(), float(outputs[0])))
            return outputs[1:]

        def outputs(hybrids: Hybrids, unseen: tuple[Label, ...]) -> Floats:
            return self._outputs(hybrids, unseen) if own else first_call(mix(hybrids))

        def answer() -> tuple[Floats, float]:
            if not own:
                first_call(row.values[:0])
            return own[0]

        return self._solve(self._game(row, outputs, lambda: answer()[1]), budget), answer()[0]

    def game(self, row: Rows, prediction: float) -> Game:
        """`row` is one encoded row, and `prediction` is the explained output on it."""
        return self._game(row, self._outputs, lambda: prediction)

    def _game(self, row: Rows, outputs_of: Outputs, prediction: Callable[[], float]) -> Game:
        rows, weights, player_of_column, n_players = self._setting.references
        own = row.values[0].copy()

        def evaluate(references: Integers, coalitions: Flags) -> Floats:
            outputs = np.empty(len(references))
            hybrids = Hybrids(own, rows, player_of_column, references, coalitions)
            for start in range(0, len(references), self._step):
                stop = start + self._step
                outputs[start:stop] = outputs_of(hybrids.between(start, stop), row.unseen)
            return outputs

        differs = np.zeros((len(rows), n_players), np.bool_)
        mark_differences(own[None], rows, self._read, player_of_column, differs)
        return Game(evaluate, differs, weights, prediction, self._setting.reference_outputs)


def _keep_freed_memory() -> None:
    """Let each call to a model reuse the memory of the last, where the allocator is glibc's.

    It returns freed memory to the system once that is twice the largest array yet freed, counting
    those up to 32 MB (mallopt(3)). Faulting it in again took a quarter of a small network's time.
    """
    np.empty(31 << 20, np.uint8)


def _prepare_outputs(setting: Setting) -> tuple[Outputs, int]:
    """The fastest way to the explained output, and how many numbers it holds for each hybrid."""
    (_, head, link), target = setting.scorer, setting.target
    if isinstance(head, BlackBox):

        def call(hybrids: Hybrids, unseen: tuple[Label, ...]) -> Floats:
            return link.apply(head.predict(Rows(mix(hybrids), unseen)))[:, target]

        return call, setting.references.rows.shape[1]

    if link.kind in COUPLING_LINKS:
        wanted = np.arange(head.scores(setting.references.rows[:1]).shape[1])
    else:  # only one score matters
        score, factor = link.score_of(target)
        wanted, target = np.array([score]), 0
        link = Link(_ONE_SIDED.get(link.kind, link.kind), factor)
    if isinstance(head, Forest):
        scores: Callable[[Hybrids], Floats] = partial(forest.scores, head, wanted)
    elif isinstance(head, OffsetForest):
        scores = partial(_offset_scores, head.forest, wanted)
    else:
        scores = dense.prepare(head, wanted)
    return lambda hybrids, unseen: link.apply(scores(hybrids))[:, target], len(wanted)


def _offset_scores(trees: Forest, wanted: Integers, hybrids: Hybrids) -> Floats:
    is_own = hybrids.coalitions[:, hybrids.player_of_column[-1]]
    offsets = np.where(is_own, hybrids.row[-1], hybrids.background[hybrids.references, -1])
    scores: Floats = forest.scores(trees, wanted, hybrids) + offsets[:, None]
    return scores
