"""A model with `explain_after`: requests bring raw rows, and engineered columns are explained."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from whyphi.models.adapters import library_of, source_for
from whyphi.models.encoders import Steps, unchanged
from whyphi.models.model import BlackBox, Engineering, Model, Scorer
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import invalid_field
from whyphi.schemas.signature import Signature
from whyphi.shapley.arrays import Floats
from whyphi.tables.rows import Rows

if TYPE_CHECKING:
    from whyphi.models.adapters.scikit_learn.splitting import Split

FirstHalf = Steps | Callable[[Rows], Rows]


def split(fitted: Any, step: str) -> "Split":
    if library_of(fitted) != "scikit_learn":
        raise invalid_field("explain_after", "It names a step of a pipeline, and this is none.")
    from whyphi.models.adapters.scikit_learn.splitting import Split

    return Split(fitted, step)


def truth(fitted: Any, signature: Signature, scale: Scale) -> Callable[[Rows], Floats]:
    """The whole model's own prediction, which its halves must reproduce.

    It raises on a row whose engineered values no table can hold, since that row is refused.
    """
    transform = split(fitted, cast(str, signature.explain_after)).transform(signature)

    def predict(rows: Rows) -> Floats:
        transform(rows)
        return source_for(fitted).predict(fitted, signature, rows, scale)

    return predict


def join(signature: Signature, front: FirstHalf, rest: Model) -> Model:
    """The whole model, from what makes its engineered columns and the model of those."""
    transform = front.encode if isinstance(front, Steps) else front

    def of_raw_rows(scorer: Scorer) -> Scorer:
        if isinstance(front, Steps) and isinstance(own := scorer.encoder, Steps):
            return scorer._replace(encoder=front.then(own))
        head = BlackBox(lambda rows: scorer.predict(transform(rows)), "Its first steps are called.")
        return Scorer(unchanged(len(signature.features)), head)

    return Model(
        signature,
        {scale: of_raw_rows(rest.scorers[scale]) for scale in signature.units},
        rest.has_workers,
        Engineering(transform, front if isinstance(front, Steps) else None, rest),
    )
