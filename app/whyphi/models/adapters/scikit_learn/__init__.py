"""scikit-learn estimators and pipelines, and any other object with a `predict` method."""

from functools import partial
from typing import Any

from whyphi.models.adapters import source_for
from whyphi.models.adapters.scikit_learn import conversion, prediction, signatures, structure
from whyphi.models.adapters.scikit_learn.cutting import cuts as cuts
from whyphi.models.adapters.scikit_learn.prediction import feed as feed
from whyphi.models.model import Model, Scorer
from whyphi.models.source import Hints
from whyphi.models.verify.input_checks import check_as_given
from whyphi.schemas.base import Scale
from whyphi.schemas.signature import Signature
from whyphi.shapley.arrays import Floats
from whyphi.tables.rows import Rows


def signature(fitted: Any, hints: Hints) -> Signature:
    if (booster := _lone_booster(fitted)) is not None:
        found = source_for(booster).signature(booster, hints)
    else:
        found = signatures.signature(fitted, hints)
    threshold = signatures.find_threshold(fitted)
    is_usable = threshold is not None and (
        threshold.scale in found.units and (threshold.scale == "raw" or 0 <= threshold.value <= 1)
    )
    return found.model_copy(update={"threshold": threshold if is_usable else None})


def predict(fitted: Any, signature: Signature, rows: Rows, scale: Scale) -> Floats:
    if (booster := _lone_booster(fitted)) is not None:
        return source_for(booster).predict(booster, signature, rows, scale)
    return prediction.predict(fitted, signature, rows, scale)


def convert(fitted: Any, signature: Signature) -> dict[Scale, Scorer]:
    if (booster := _lone_booster(fitted)) is not None:
        return source_for(booster).convert(booster, signature)
    return conversion.convert(fitted, signature)


def check(fitted: Any, model: Model, hints: Hints, rows: Rows) -> None:
    if (booster := _lone_booster(fitted)) is not None:
        source_for(booster).check(booster, model, hints, rows)
    elif structure.has_user_code(fitted):
        scale = model.signature.default_scale
        check_as_given(
            model, hints, partial(prediction.outputs, fitted, model.signature, scale=scale)
        )


def _lone_booster(fitted: Any) -> Any:
    """The booster inside a mere wrapper, such as a search. Its own adapter handles it."""
    stages = structure.stages(fitted)
    return stages[0] if len(stages) == 1 and structure.is_booster(stages[0]) else None
