"""The work that depends on a model and a background but on no row, done once and kept."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from whyphi.explain.background.rows import Background, merge_equal_rows
from whyphi.explain.fronts import EncodedRows, prepare_front
from whyphi.explain.methods.recipe import SolverContext
from whyphi.models.model import BlackBox, Front, Head, Scorer
from whyphi.models.watch import Abandoned, TooSlow
from whyphi.schemas.errors import InvalidInput, WhyphiError, did_you_mean, invalid_field
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.game import EncodedBackground
from whyphi.tables.rows import Rows

# Keeps a network's hidden layers, or an RBF machine's distances, small for a huge background.
_ROWS_PER_CALL = 20_000
_TOO_MANY_MIXTURES = "The steps before the model need too many mixtures with this background."


class Players(NamedTuple):
    """What gets a Shapley value: each raw feature, or a declared group of them."""

    names: tuple[str, ...]  # in the order of each one's first feature
    of_feature: Integers  # (features,), indices into `names`


def form_players(features: Sequence[Feature], groups: Mapping[str, Sequence[str]]) -> Players:
    known = dict.fromkeys(feature.name for feature in features)
    group_of: dict[str, str] = {}
    for group, members in groups.items():
        field = f"groups.{group}"
        if isinstance(members, str) or not members:
            raise invalid_field(field, "A group is a list of at least one feature.")
        if group in known and group not in members:
            raise invalid_field(field, "A feature outside this group has the same name.")
        for member in members:
            if member not in known:
                hint = did_you_mean(member, known)
                raise invalid_field(field, f"The model has no feature {member!r}.{hint}")
            if member in group_of:
                raise invalid_field(field, f"{member!r} is already in {group_of[member]!r}.")
            group_of[member] = group
    position: dict[str, int] = {}
    of_feature = [position.setdefault(group_of.get(name, name), len(position)) for name in known]
    return Players(tuple(position), np.array(of_feature, dtype=np.int64))


class PreparedScale:
    """The background, encoded and scored on one scale of a model."""

    def __init__(
        self, scorer: Scorer, background: Background, players: Players, memory_budget: int
    ) -> None:
        self.front = None
        if isinstance(scorer.encoder, Front):
            self.front = prepare_front(scorer, background, players.of_feature)
        if self.front is None:
            scorer = scorer.without_front(_TOO_MANY_MIXTURES)
        self.scorer = scorer._replace(head=_guarded(scorer.head))
        self.references = (
            self.front.references if self.front else _encode(scorer, background, players)
        )
        rows, unseen = self.references.rows, background.rows.unseen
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
        self.base_values: Floats = self.references.weights @ self._outputs  # (targets,)
        self.magnitude = float(np.abs(self._outputs).max())
        self._memory_budget = memory_budget
        self.nbytes = rows.nbytes + self._outputs.nbytes + (self.front.nbytes if self.front else 0)

    def context(self, target: int) -> SolverContext:
        outputs = np.ascontiguousarray(self._outputs[:, target])
        reads = self.front.mixed_reads if self.front else None
        return SolverContext(
            self.scorer, target, self.references, outputs, self._memory_budget, reads
        )

    def encode(self, rows: Rows) -> EncodedRows:
        """Raw rows as the head reads them. Raises `InvalidInput` if the model refuses one."""
        if self.front is None:
            return EncodedRows(self.scorer.encoder.encode(rows), {})
        return self.front.encode(rows)


def _encode(scorer: Scorer, background: Background, players: Players) -> EncodedBackground:
    encoded = scorer.encoder.encode(background.rows).values
    rows, weights = merge_equal_rows(encoded, background.weights)
    player_of_column = players.of_feature[scorer.encoder.sources]
    return EncodedBackground(rows, weights, player_of_column, len(players.names))


def _guarded(head: Head) -> Head:
    """The same head. A black box is watched, and whatever it raises is blamed on its input."""
    if not isinstance(head, BlackBox):
        return head

    def predict(rows: Rows) -> Floats:
        try:
            return head.predict(rows)
        except (WhyphiError, MemoryError, Abandoned, TooSlow):
            raise
        except Exception as error:
            raise InvalidInput(
                "The model failed on this row, or on a mixture of it and a background row: "
                f"{type(error).__name__}: {str(error)[:300]}",
                code="model_failed",
            ) from error

    return head._replace(predict=predict).watched()
