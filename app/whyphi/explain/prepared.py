"""The work that depends on a model and a background but on no row, done once and kept."""

import threading
from typing import Any

import numpy as np

from whyphi.explain.background import Background
from whyphi.explain.methods import RECIPES
from whyphi.explain.players import Players
from whyphi.explain.recipe import BulkSolver, RowSolver, Setting
from whyphi.models.model import BlackBox, Scorer
from whyphi.schemas.base import Method
from whyphi.schemas.errors import InvalidInput, WhyphiError
from whyphi.shapley.arrays import Floats
from whyphi.shapley.game import References
from whyphi.tables.rows import Rows

# Keeps a network's hidden layers, or an RBF machine's distances, small for a huge background.
_ROWS_PER_CALL = 20_000


class PreparedScale:
    """One scale of a model against one background."""

    def __init__(
        self, scorer: Scorer, background: Background, players: Players, memory_budget: int
    ) -> None:
        self.scorer = scorer._replace(head=_guarded(scorer.head))
        self._references = _references(scorer, background, players)
        rows, unseen = self._references.rows, background.rows.unseen
        with np.errstate(all="ignore"):
            self._outputs = np.concatenate(
                [
                    scorer.link.apply(self.scorer.scores(Rows(block, unseen)))
                    for block in np.array_split(rows, -(-len(rows) // _ROWS_PER_CALL))
                ]
            )
        if not np.isfinite(self._outputs).all():
            raise InvalidInput(
                "The model's output is not a finite number on some background rows. Remove them.",
                code="prediction_not_finite",
            )
        self.base_values: Floats = self._references.weights @ self._outputs
        self.magnitude = float(np.abs(self._outputs).max())
        self._memory_budget = memory_budget
        self._solvers: dict[tuple[Method, int], BulkSolver | RowSolver] = {}
        self._lock = threading.Lock()

    def setting(self, target: int) -> Setting:
        outputs = np.ascontiguousarray(self._outputs[:, target])
        return Setting(self.scorer, target, self._references, outputs, self._memory_budget)

    def solver(self, method: Method, target: int) -> BulkSolver | RowSolver:
        if (method, target) not in self._solvers:
            with self._lock:
                if (method, target) not in self._solvers:
                    self._solvers[method, target] = RECIPES[method].prepare(self.setting(target))
        return self._solvers[method, target]

    def has_solver(self, method: Method, target: int) -> bool:
        return (method, target) in self._solvers

    @property
    def nbytes(self) -> int:
        solvers = sum(solver.nbytes for solver in list(self._solvers.values()))
        return solvers + self._references.rows.nbytes + self._outputs.nbytes


def _references(scorer: Scorer, background: Background, players: Players) -> References:
    encoded = scorer.encoder.encode(background.rows).values
    as_bytes = np.ascontiguousarray(encoded).view(f"V{encoded.itemsize * encoded.shape[1]}")
    _, first, group = np.unique(as_bytes[:, 0], return_index=True, return_inverse=True)
    weights = np.bincount(group, background.weights)
    return References(
        rows=np.ascontiguousarray(encoded[first]),
        weights=weights / weights.sum(),
        player_of_column=players.of_feature[scorer.encoder.sources],
        n_players=len(players.names),
    )


def _guarded(head: Any) -> Any:
    """The same head, except that whatever a black box raises is blamed on its input."""
    if not isinstance(head, BlackBox):
        return head

    def predict(rows: Rows) -> Floats:
        try:
            return head.predict(rows)
        except (WhyphiError, MemoryError):
            raise
        except Exception as error:
            raise InvalidInput(
                "The model failed on this row, or on a mixture of it and a background row: "
                f"{type(error).__name__}: {str(error)[:300]}",
                code="model_failed",
            ) from error

    return head._replace(predict=predict)
