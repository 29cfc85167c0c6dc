"""Splits a pipeline after the step that `explain_after` names."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.pipeline import Pipeline

from whyphi.models.adapters.front_calls import through_steps
from whyphi.models.adapters.scikit_learn import conversion, structure
from whyphi.models.adapters.scikit_learn.prediction import feed
from whyphi.models.encoders import Steps
from whyphi.schemas.base import Label
from whyphi.schemas.errors import InvalidInput, did_you_mean, invalid_field
from whyphi.schemas.signature import Signature
from whyphi.shapley.arrays import Floats
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import Rows
from whyphi.tables.table import Table, as_table, is_pandas


class Split:
    """The steps up to and including the named one, and the `rest`, which is a model too."""

    def __init__(self, fitted: Any, name: str) -> None:
        stages = structure.stages(fitted)
        counts = {step: count for step, count in _step_ends(fitted) if 0 < count < len(stages)}
        if name not in counts:
            listed = f"These do: {', '.join(counts)}." if counts else "Leave `explain_after` out."
            raise invalid_field(
                "explain_after",
                f"The model has no step {name!r} that comes before its last. {listed}"
                f"{did_you_mean(name, counts)}",
            )
        self._fitted, self._name = fitted, name
        self._front, rest = stages[: counts[name]], stages[counts[name] :]
        self._feeds_xgboost = type(rest[0]).__module__.startswith("xgboost")
        self.rest = Pipeline([(str(place), step) for place, step in enumerate(rest)])

    def table(self, signature: Signature, rows: Rows) -> tuple[Table, list[str]]:
        """What the named step makes of some rows, and the names of those columns."""
        outputs = []

        def keep(given: Any) -> Floats:
            outputs.append(self._output(given))
            return np.zeros((len(given), 1))

        feed(self._fitted, signature, rows, keep)
        output = max(outputs, key=len)  # rows with gaps may have gone apart from the others
        if is_pandas(output, "DataFrame") and all(isinstance(each, str) for each in output):
            return as_table(output), list(output)
        return as_table(np.asarray(output)), self._names(signature, output.shape[1])

    def steps(self, signature: Signature) -> Steps:
        """The first steps in portable form, unverified. Raises `NoFastPath` if they have none."""
        return conversion.convert_steps(self._fitted, self._front, signature)

    def transform(self, signature: Signature) -> Callable[[Rows], Rows]:
        """A function from raw rows to engineered ones, through the steps' own code."""

        def transform(rows: Rows) -> Rows:
            unseen: tuple[Label, ...] = ()

            def parse(given: Any) -> Floats:
                nonlocal unseen  # so that every kind of row has the same codes
                parser = RowParser(signature.engineered, unseen)
                values, unseen = _parsed(self._output(given), parser, len(given), self._name)
                return values

            return Rows(feed(self._fitted, signature, rows, parse), unseen)

        return transform

    def _output(self, given: Any) -> Any:
        output = through_steps(self._front, self._feeds_xgboost, given)
        if np.ndim(output) != 2:
            raise invalid_field("explain_after", f"The step {self._name!r} doesn't give a table.")
        return output.toarray() if sparse.issparse(output) else output

    def _names(self, signature: Signature, count: int) -> list[str]:
        names = [feature.name for feature in signature.features]
        with suppress(AttributeError, ValueError, TypeError):  # a step need not name its columns
            for step in self._front:
                names = step.get_feature_names_out(getattr(step, "feature_names_in_", names))
            if len(set(names)) == count:
                return list(map(str, names))
        return [f"{self._name}_{place}" for place in range(count)]


def _step_ends(estimator: Any, prefix: str = "", before: int = 0) -> Iterator[tuple[str, int]]:
    """Each step's name, as `set_params` spells it, and how many stages end with it."""
    pipeline = structure.unwrapped(estimator)
    for name, step in pipeline.steps if isinstance(pipeline, Pipeline) else ():
        if not hasattr(step, "fit_resample"):
            yield from _step_ends(step, f"{prefix}{name}__", before)
            before += len(structure.stages(step))
            yield prefix + name, before


def _parsed(output: Any, parser: RowParser, n_rows: int, step: str) -> Rows:
    features = parser.features
    if output.shape != (n_rows, len(features)):
        raise ValueError(f"the step {step!r} drops rows, or changes its number of columns")
    if is_pandas(output, "DataFrame"):
        output = output.set_axis([feature.name for feature in features], axis=1)
    parsed = parser.parse_table(as_table(output, features, is_batch=True))
    for error in parsed.errors.values():
        raise InvalidInput(
            f"From these values the step {step!r} makes one that the rest of the model doesn't "
            f"take. {error.detail}",
            code="model_rejected_input",
        )
    return parsed.rows
