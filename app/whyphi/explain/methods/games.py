"""The methods that work for any model, since they only evaluate it: `exact` and the estimators."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from whyphi.explain.methods.recipe import Recipe, RowSolver, SolverContext
from whyphi.models.links import Link, LinkKind
from whyphi.models.model import BlackBox, OffsetForest, forest_of
from whyphi.models.sums import PlainHead, Sum, count_scores
from whyphi.schemas.base import Label
from whyphi.shapley import enumeration
from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.forest import Forest
from whyphi.shapley.game import Budget, Game, Solution
from whyphi.shapley.hybrids import dense, forest
from whyphi.shapley.hybrids.batch import Hybrids, mark_differences, mix
from whyphi.shapley.mixtures.table import Mixtures, look_up, players_that_matter
from whyphi.shapley.sampling.estimation import Estimator
from whyphi.shapley.sampling.pairs import solve_with_pairs
from whyphi.tables.rows import Rows

COUPLING_LINKS = ("softmax", "one_vs_rest")  # in which each target depends on every score

_CELLS_PER_BLOCK = 1 << 20
# A library has an overhead for each call. Calls of this size repay it, and still fit the cache.
_FEWEST_ROWS_PER_CALL, _MOST_ROWS_PER_CALL = 1 << 12, 1 << 14
_MOST_CELLS_PER_CALL = 3 << 20  # see `_keep_freed_memory`
_ROWS_COMPARED = 128
_ONE_SIDED: dict[LinkKind, LinkKind] = {"margin": "identity", "logistic": "sigmoid"}

Outputs = Callable[[Hybrids, tuple[Label, ...]], Floats]  # also takes the row's unseen labels


def count_players_read(context: SolverContext) -> int:
    """How many players could differ from a reference row."""
    if context.mixed_reads is not None:
        return int(context.mixed_reads.any(axis=0).sum())
    players = context.references.player_of_column
    return len(set(players[context.scorer.columns_read()].tolist()))


def count_players_differing(context: SolverContext) -> int:
    """How many players differ between two reference rows, on average and rounded up."""
    rows, _, players, n_players = context.references
    sample = rows[:: math.ceil(len(rows) / _ROWS_COMPARED)].copy()
    # Equal cells lie together, because the rows are sorted. So each meets the one furthest away.
    others = np.roll(sample, len(sample) // 2, axis=0)
    differs = np.zeros((len(sample), n_players), np.bool_)
    is_read = context.scorer.columns_read()
    mark_differences(others, sample, is_read, players, differs)
    return math.ceil(np.count_nonzero(differs) / len(sample))


class GameSolver(RowSolver):
    """Builds the game of each row, and passes it to `solve`."""

    def __init__(self, context: SolverContext, solve: Callable[[Game, Budget], Solution]) -> None:
        self._context = context
        self._solve = solve
        self._read = context.scorer.columns_read()
        self._outputs, width = _prepare_outputs(context)
        self._step = max(_CELLS_PER_BLOCK // max(width, context.references.n_players), 1)
        if isinstance(context.scorer.head, BlackBox) and not context.scorer.head.is_remote:
            fewest = min(_FEWEST_ROWS_PER_CALL, _MOST_CELLS_PER_CALL // width)
            self._step = min(max(self._step, fewest), _MOST_ROWS_PER_CALL)
            _keep_freed_memory()

    def solve(self, row: Rows, prediction: float, budget: Budget) -> Solution:
        return self._solve(self.game(row, prediction), budget)

    def game(self, row: Rows, prediction: float) -> Game:
        """The game of one encoded row. `prediction` is the explained output on that row."""
        rows, weights, player_of_column, n_players = self._context.references
        own = row.values[0].copy()

        def evaluate(references: Integers, coalitions: Flags) -> Floats:
            outputs = np.empty(len(references))
            hybrids = Hybrids(own, rows, player_of_column, references, coalitions)
            for start in range(0, len(references), self._step):
                stop = start + self._step
                outputs[start:stop] = self._outputs(hybrids.between(start, stop), row.unseen)
            return outputs

        differs = np.zeros((len(rows), n_players), np.bool_)
        mark_differences(own[None], rows, self._read, player_of_column, differs)
        outputs, is_cheap = (
            self._context.reference_outputs,
            bool(forest_of(self._context.scorer.head)),
        )
        return Game(evaluate, differs, weights, prediction, outputs, is_cheap=is_cheap)

    def solve_mixed(self, mixtures: Mixtures, prediction: float, budget: Budget) -> Solution:
        return self._solve(self.mixed_game(mixtures, prediction), budget)

    def mixed_game(self, mixtures: Mixtures, prediction: float) -> Game:
        """The game of a row whose hybrids' columns are looked up in its mixtures."""
        scorer, target, background, outputs = self._context[:4]
        step = max(_CELLS_PER_BLOCK // len(self._read), 1)

        def evaluate(references: Integers, coalitions: Flags) -> Floats:
            found = np.empty(len(references))
            for start in range(0, len(references), step):
                block = slice(start, start + step)
                columns = look_up(mixtures, references[block], coalitions[block])
                found[block] = scorer.link.apply(scorer.scores(Rows(columns)))[:, target]
            return found

        differs = players_that_matter(mixtures, self._read)
        return Game(evaluate, differs, background.weights, prediction, outputs)


def _keep_freed_memory() -> None:
    """Let each call to a model reuse the memory of the last, where the allocator is glibc's.

    glibc returns freed memory to the system once it is twice the largest array yet freed, counting
    those up to 32 MB (mallopt(3)). Faulting it in again takes a small network from 44 to 75 ms.
    """
    np.empty(31 << 20, np.uint8)


def _prepare_outputs(context: SolverContext) -> tuple[Outputs, int]:
    """The fastest way to the explained output, and how many numbers it holds for each hybrid."""
    (_, head, link), target = context.scorer, context.target
    if isinstance(head, BlackBox):

        def call(hybrids: Hybrids, unseen: tuple[Label, ...]) -> Floats:
            return link.apply(head.predict(Rows(mix(hybrids), unseen)))[:, target]

        return call, context.references.rows.shape[1]

    if link.kind in COUPLING_LINKS:
        wanted = np.arange(head.scores(context.references.rows[:1]).shape[1])
    else:  # only one score matters
        score, factor = link.score_of(target)
        wanted, target = np.array([score]), 0
        link = Link(_ONE_SIDED.get(link.kind, link.kind), factor)
    scores = _prepare_scores(head, wanted, context.references.rows)
    return lambda hybrids, unseen: link.apply(scores(hybrids))[:, target], len(wanted)


def _prepare_scores(
    head: PlainHead | OffsetForest | Sum, wanted: Integers, background: Floats
) -> Callable[[Hybrids], Floats]:
    """A function from n hybrids with rows of `background` to their (n, wanted) scores."""
    if isinstance(head, Forest):
        return partial(forest.scores, head, wanted)
    if isinstance(head, OffsetForest):
        return partial(_offset_scores, head.forest, wanted)
    if not isinstance(head, Sum):
        return dense.prepare(head, wanted)
    terms = []
    for member in head.members:
        if member.weights[:, wanted].any():
            rows, every = background.take(member.columns, axis=1), range(count_scores(member.head))
            terms.append((member, rows, _prepare_scores(member.head, np.array(every), rows)))

    def scores(hybrids: Hybrids) -> Floats:
        total = np.tile(head.intercept[wanted], (len(hybrids.references), 1))
        for member, rows, own_scores in terms:
            own = hybrids._replace(
                row=hybrids.row[member.columns],
                background=rows,
                player_of_column=hybrids.player_of_column[member.columns],
            )
            total += member.outputs(own_scores(own)) @ member.weights[:, wanted]
        return total

    return scores


def _offset_scores(trees: Forest, wanted: Integers, hybrids: Hybrids) -> Floats:
    is_own = hybrids.coalitions[:, hybrids.player_of_column[-1]]
    offsets = np.where(is_own, hybrids.row[-1], hybrids.background[hybrids.references, -1])
    scores: Floats = forest.scores(trees, wanted, hybrids) + offsets[:, None]
    return scores


def estimator_recipe(estimator: Estimator, *, version: int) -> Recipe:
    """The recipe of a sampling method. Raise `version` when its draws or its pairs' change."""

    def objection(context: SolverContext) -> str | None:
        count = count_players_read(context)
        if count <= estimator.max_players:
            return None
        return (
            f"it serves up to {estimator.max_players:,} features or groups, "
            f"and the model reads {count:,}"
        )

    def cost(context: SolverContext) -> int:
        return estimator.minimum(count_players_read(context), len(context.references.rows))

    def solve(game: Game, budget: Budget) -> Solution:
        if budget.with_pairs:
            return solve_with_pairs(estimator, game, budget)
        return estimator.solve(game, budget)

    return Recipe(
        "estimate", version, objection, cost, partial(GameSolver, solve=solve), cost_with_pairs=2
    )


def _enumerate(game: Game, budget: Budget) -> Solution:
    return enumeration.solve_with_pairs(game) if budget.with_pairs else enumeration.solve(game)


def _enumeration_cost(context: SolverContext) -> int:
    return len(context.references.rows) * enumeration.count_hybrids(count_players_read(context))


ENUMERATION = Recipe(
    "exact",
    1,
    lambda context: None,
    _enumeration_cost,
    lambda context: GameSolver(context, _enumerate),
)
