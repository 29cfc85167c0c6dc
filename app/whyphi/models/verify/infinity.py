"""Finds the features in which a model takes infinity, as a ratio makes of a zero denominator."""

from collections.abc import Callable
from functools import partial

import numpy as np

from whyphi.models.model import BlackBox, Model
from whyphi.models.verify.comparison import disagrees
from whyphi.models.verify.input_checks import attempt
from whyphi.models.verify.probes import Prober
from whyphi.schemas.signature import Signature
from whyphi.shapley.arrays import Flags, Floats
from whyphi.tables.rows import Rows

_ROWS = 64
_MOST_TRIED_ALONE = 64


def taking_infinity(signature: Signature, where: Flags | bool = True) -> Signature:
    """The signature in which these features take infinity, if they are numbers."""
    flags = np.broadcast_to(where, len(signature.features)).tolist()
    features = (
        feature.model_copy(update={"accepts_infinity": flag and feature.type == "number"})
        for feature, flag in zip(signature.features, flags, strict=True)
    )
    return signature.model_copy(update={"features": tuple(features)})


def with_checked_infinity(model: Model, truth: Callable[..., Floats], rows: Rows) -> Model:
    """A feature takes infinity if the model answers it, and every fast path answers the same.

    `truth(rows, scale=scale)` is the model's own prediction. A feature that has infinity in the
    background's `rows` has been checked on those already.
    """
    signature, prober = model.signature, Prober(model.signature.features, rows)

    def verdict(columns: Flags, value: float) -> bool | None:
        """True if all answer alike, None if all fail alike, and otherwise False."""
        probes = prober.rows(prober.replaced(prober.hybrids(_ROWS), columns, value))
        found: bool | None = None
        for scale, scorer in model.scorers.items():
            expected = attempt(partial(truth, scale=scale), probes)
            is_box = isinstance(scorer.head, BlackBox)
            actual = expected if is_box else attempt(scorer.predict, probes)
            if expected is None or not np.isfinite(expected).all():
                if not is_box and actual is not None and np.isfinite(actual).any():
                    return False
            elif actual is None or disagrees(actual, expected, signature).any():
                return False
            else:
                found = True
        return found

    taken = np.asarray(np.isinf(rows.values).any(axis=0))
    others = prober.is_number & ~taken
    if others.any() and verdict(others, np.inf) and verdict(others, -np.inf):
        taken |= others
    elif others.sum() <= _MOST_TRIED_ALONE:
        for column in np.flatnonzero(others):
            alone = np.arange(len(others)) == column
            # Code that caps a ratio may take only one sign.
            taken[column] = bool(verdict(alone, np.inf)) and verdict(alone, -np.inf) is not False
    return model._replace(signature=taking_infinity(signature, taken))
