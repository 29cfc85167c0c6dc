"""How a method plugs into the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple

from whyphi.models.model import Scorer
from whyphi.shapley.arrays import Flags, Floats
from whyphi.shapley.game import Budget, EncodedBackground, Solution
from whyphi.shapley.mixtures.table import Mixtures
from whyphi.shapley.pairs import Pairs
from whyphi.tables.rows import Rows

MIXES = "the steps before the model mix its features"


class SolverContext(NamedTuple):
    """What a solver is prepared from: one output of a model, and the encoded background."""

    scorer: Scorer
    target: int  # the column of the scorer's outputs that is explained
    references: EncodedBackground
    reference_outputs: Floats  # (references,)
    memory_budget: int  # bytes that a solver may keep
    # (columns, players), if some column depends on several players. Rows then come as `Mixtures`.
    mixed_reads: Flags | None = None


class Solver(ABC):  # noqa: B024
    """A method, prepared for one context. Safe to call from several threads."""

    nbytes: int = 0
    is_ready_for_pairs = True

    def prepare_pairs(self) -> None:  # noqa: B027
        """Build what only pairs need, and count it in `nbytes`."""

    def solve_mixed(self, mixtures: Mixtures, prediction: float, budget: Budget) -> Solution:
        """Explain one row of a model in which some column depends on several players."""
        raise OutOfReach("The steps before the model mix its features.")


class BulkSolver(Solver):
    """A closed form, for many rows at once."""

    @abstractmethod
    def solve(self, rows: Floats, threads: int) -> Floats:
        """Take encoded rows (n, columns), and return their Shapley values (n, players)."""

    @abstractmethod
    def solve_pairs(self, rows: Floats, count: int, threads: int) -> Pairs:
        """The `count` largest pairs of each of the same rows."""


class RowSolver(Solver):
    """A method that explains one row at a time."""

    @abstractmethod
    def solve(self, row: Rows, prediction: float, budget: Budget) -> Solution:
        """Explain one encoded `row`, on which the explained output is `prediction`."""


class OutOfReach(Exception):
    """A solver can't meet its error bound for this row. `auto` moves on to the next method."""


class Recipe(NamedTuple):
    """A method: when it applies, what it costs, and how to prepare its solver."""

    # `approximate` methods don't converge to this game's Shapley values, so `auto` avoids them.
    kind: Literal["exact", "estimate", "approximate"]
    # Raised whenever the same row, budget and seed would give other numbers, so replay can tell.
    version: int
    # Why the method doesn't fit, as a clause ("the model is not linear"), or None if it does.
    objection: Callable[[SolverContext], str | None]
    # Model evaluations per row as if every player differed, or their equal in time. For a method
    # that samples, the fewest that it can work with. Never depends on the target.
    cost: Callable[[SolverContext], int]
    prepare: Callable[[SolverContext], BulkSolver | RowSolver]
    is_bulk: bool = False  # whether that is a `BulkSolver`, whose rows take a steady time
    why: str = ""  # why `auto` picks it, for a method that evaluates no hybrids
    # What a row costs with pairs, as a multiple of `cost`. None if the method gives no pairs.
    cost_with_pairs: int | None = 1
