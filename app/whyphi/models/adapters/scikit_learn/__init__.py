"""scikit-learn estimators and pipelines, and any other object with a `predict` method."""

from typing import Any

from whyphi.models.adapters import source_for
from whyphi.models.adapters.scikit_learn import conversion, prediction, signatures, structure
from whyphi.models.model import Model, Scorer
from whyphi.models.source import Hints
from whyphi.schemas.base import Scale
from whyphi.schemas.signature import Signature
from whyphi.shapley.arrays import Floats
from whyphi.tables.rows import Rows


def signature(fitted: Any, hints: Hints) -> Signature:
    if (booster := _lone_booster(fitted)) is not None:
        return source_for(booster).signature(booster, hints)
    return signatures.signature(fitted, hints)


def predict(fitted: Any, signature: Signature, rows: Rows, scale: Scale) -> Floats:
    if (booster := _lone_booster(fitted)) is not None:
        return source_for(booster).predict(booster, signature, rows, scale)
    return prediction.predict(fitted, signature, rows, scale)


def predict_given(fitted: Any, signature: Signature, given: Any) -> Floats | None:
    """From a table as the model's owner would pass it. None if no step is the user's own."""
    if not structure.has_user_code(fitted):
        return None
    return prediction.outputs(fitted, signature, given, signature.default_scale)


def convert(fitted: Any, signature: Signature) -> dict[Scale, Scorer]:
    if (booster := _lone_booster(fitted)) is not None:
        return source_for(booster).convert(booster, signature)
    return conversion.convert(fitted, signature)


def require_missing(fitted: Any, model: Model, rows: Rows) -> None:
    booster = _lone_booster(fitted)
    if booster is not None and hasattr(source := source_for(booster), "require_missing"):
        source.require_missing(booster, model, rows)


def _lone_booster(fitted: Any) -> Any:
    """Another library's model inside a mere wrapper, such as a search, is that library's matter."""
    stages = structure.stages(fitted)
    return stages[0] if len(stages) == 1 and structure.is_booster(stages[0]) else None
