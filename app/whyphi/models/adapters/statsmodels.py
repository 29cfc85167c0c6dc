"""The fitted results of statsmodels, with or without a formula."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from whyphi.models.adapters import front_calls, function, objectives
from whyphi.models.adapters.objectives import Objective, per_target
from whyphi.models.cuts import Bound, Cut
from whyphi.models.encoders import unchanged
from whyphi.models.model import Model, Scorer
from whyphi.models.naming import as_label, feature_names
from whyphi.models.source import Hints, NoFastPath, quietly
from whyphi.schemas.base import Label, Scale
from whyphi.schemas.errors import InvalidInput, ModelRefused, invalid_field, model_rejected
from whyphi.schemas.signature import Feature, Signature
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forms import Linear
from whyphi.tables.dtypes import by_kind_of_row
from whyphi.tables.frames import to_frame
from whyphi.tables.rows import Rows

_LOG_LINKED = ("Poisson", "NegativeBinomial", "NegativeBinomialP", "GeneralizedPoisson")
_OTHER_BINARY = Objective(True, {"raw": "linear predictor", "probability": "probability"})
_OTHER_LINK = Objective(False, {"raw": "linear predictor", "response": "prediction"})


def signature(fitted: Any, hints: Hints) -> Signature:
    if not hasattr(fitted, "params") or not hasattr(fitted, "model"):
        raise ModelRefused(f"This {type(fitted).__name__} is not fitted. Pass what `fit` returns.")
    own = _own_names(fitted.model, hints)
    names = feature_names(own, len(own or fitted.model.exog_names), hints)
    categories = _levels(fitted.model, names) | dict(hints.facts.categories)
    facts = hints.facts.model_copy(update={"features": names, "categories": categories})
    # A formula is its owner's code, so its columns are typed as a function's are.
    typed = function.signature(fitted, hints._replace(facts=facts)).features
    if type(fitted.model).__name__ == "MNLogit":
        classes = [as_label(label) for label in fitted.model._ynames_map.values()]
        return objectives.SOFTMAX.signature(typed, len(classes), hints, classes=classes)
    return _objective(fitted.model).signature(typed, 1, hints)


def feed(fitted: Any, signature: Signature, rows: Rows, call: Callable[[Any], Floats]) -> Floats:
    def of_one_kind(rows: Rows) -> Floats:
        try:
            with quietly():
                return call(to_frame(rows, signature.features))
        except (InvalidInput, MemoryError):
            raise
        except Exception as error:  # a formula may call any function
            raise model_rejected(error) from error

    return by_kind_of_row(of_one_kind, rows, signature.features)


def predict(fitted: Any, signature: Signature, rows: Rows, scale: Scale) -> Floats:
    options = {"which": "linear"} if scale == "raw" and len(signature.units) > 1 else {}

    def outputs(given: Any) -> Floats:
        return per_target(fitted.predict(given, **options), len(given), signature, scale)

    return feed(fitted, signature, rows, outputs)


def convert(fitted: Any, signature: Signature) -> dict[Scale, Scorer]:
    raise NoFastPath("The model's prediction is not a linear form of its design matrix.")


def check(fitted: Any, model: Model, hints: Hints, rows: Rows) -> None:
    """Its rows get the background's own dtypes, so there is nothing to check."""


def cuts(fitted: Any, signature: Signature) -> Iterator[Cut]:
    """The design matrix is the front. A column's name holds the code that computes it."""
    model, parameters = fitted.model, np.asarray(fitted.params, np.float64)
    objective = _objective(model)
    if parameters.ndim == 2:  # the first class is the reference
        objective, parameters = objectives.SOFTMAX, np.insert(parameters, 0, 0.0, axis=1)
    width = len(model.data.xnames if model.exog is None else model.exog.T)
    # Parameters such as a dispersion come after the coefficients.
    coefficients = parameters[:width].reshape(width, -1)
    names = [str(name) for name in model.exog_names[:width]]
    may_read = np.eye(width, dtype=np.bool_)
    if hasattr(model, "formula"):
        may_read = np.array([[_mentions(n, f.name) for f in signature.features] for n in names])
    n_scores = coefficients.shape[1]
    rest = Model(
        signature.model_copy(update={"features": tuple(Feature(name=name) for name in names)}),
        objective.scorers(unchanged(width), Linear(coefficients, np.zeros(n_scores)), n_scores),
    )
    bound = Bound(may_read, may_read.sum(axis=1) <= 1)
    yield Cut(partial(front_calls.design_matrix, fitted), rest, bound)


def _objective(model: Any) -> Objective:
    name, family = type(model).__name__, getattr(model, "family", None)
    link = type(getattr(family, "link", None)).__name__.lower()
    if name in ("Logit", "Probit") or type(family).__name__ == "Binomial":
        return objectives.BINARY if "logit" in (name.lower(), link) else _OTHER_BINARY
    if name in _LOG_LINKED or link == "log":
        return objectives.LOG_VALUE
    return objectives.VALUE if family is None or link == "identity" else _OTHER_LINK


def _own_names(model: Any, hints: Hints) -> list[str] | None:
    """A formula takes any table that has its columns, so the background says which come."""
    if not hasattr(model, "formula"):
        is_named = isinstance(model.data.orig_exog, pd.DataFrame)
        return [str(name) for name in model.data.orig_exog.columns] if is_named else None
    if not (names := hints.facts.features or hints.columns):
        raise invalid_field("background", "Name its columns as the model's formula does.")
    response, _, terms = str(model.formula).partition("~")
    return [name for name in names if _mentions(terms, name) or not _mentions(response, name)]


def _levels(model: Any, names: tuple[str, ...]) -> dict[str, list[Label]]:
    """The training table's labels, in each column of labels that the formula reads."""
    frame = getattr(model.data, "frame", None)
    if not isinstance(frame, pd.DataFrame):
        return {}
    return {
        name: [as_label(label) for label in pd.Categorical(frame[name]).categories]
        for name in names
        if name in frame and frame[name].dtype.kind == "O" and _mentions(str(model.formula), name)
    }


def _mentions(code: str, name: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", code) is not None
