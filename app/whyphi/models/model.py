"""A model as the engine sees it: for each output scale, an encoder, a head and a link."""

from collections.abc import Callable
from typing import NamedTuple

from whyphi.models.encoders import Encoder
from whyphi.models.links import Link
from whyphi.schemas.base import Scale
from whyphi.schemas.signature import Signature
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forest import Forest
from whyphi.shapley.forms import Linear, Network, RbfMachine
from whyphi.tables.rows import Rows


class BlackBox(NamedTuple):
    """A head that can only be called. `predict` is safe to call from several threads."""

    predict: Callable[[Rows], Floats]  # to float64 (n, scores)
    reason: str  # why no closed form applies, as a sentence for the user
    is_remote: bool = False


class OffsetForest(NamedTuple):
    """A forest of one score, to which the last column is added."""

    forest: Forest

    def scores(self, rows: Floats) -> Floats:
        return self.forest.scores(rows) + rows[:, -1:]


Head = Forest | OffsetForest | Linear | Network | RbfMachine | BlackBox


def forest_of(head: Head) -> Forest | None:
    """The trees of a head that has any."""
    if isinstance(head, OffsetForest):
        return head.forest
    return head if isinstance(head, Forest) else None


class Scorer(NamedTuple):
    """Computes one scale. Scales that differ only by link share the same encoder and head."""

    encoder: Encoder
    head: Head
    link: Link = Link()

    def scores(self, encoded: Rows) -> Floats:
        if isinstance(self.head, BlackBox):
            return self.head.predict(encoded)
        return self.head.scores(encoded.values)

    def predict(self, rows: Rows) -> Floats:
        """Raw rows to (n, targets). A regressor with one output gives one column."""
        return self.link.apply(self.scores(self.encoder.encode(rows)))


class Model(NamedTuple):
    signature: Signature
    scorers: dict[Scale, Scorer]  # the same scales as `signature.units`
