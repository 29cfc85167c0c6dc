"""Rows become answers: plain data, shaped as on the wire, that lacks only an id and labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from whyphi.explain.engine import Engine, Plan
from whyphi.explain.methods import RECIPES
from whyphi.explain.reasons import ReasonData, adverse_plan, catalogued_reasons, plain_reasons
from whyphi.explain.results import Effort, Explanations
from whyphi.explain.targets import resolve_scale, resolve_target
from whyphi.models.model import BlackBox
from whyphi.schemas.base import Cell
from whyphi.schemas.errors import Conflict, InvalidInput
from whyphi.schemas.explanations import ExpectedPrediction
from whyphi.schemas.specs import ReasonCatalogue
from whyphi.tables.rows import ParsedRows, Rows

Answer = dict[str, Any]
"""The computed keys of an `Explanation`, or else only `error`, a `Problem`."""

_NOT_SHAPLEY = {
    "code": "not_shapley_values",
    "message": "This explainer's values only resemble Shapley values, however long it runs.",
}
_NOT_CONVERGED = {
    "code": "not_converged",
    "message": "The budget ran out before the tolerance was reached. Raise max_evaluations.",
}


class Inquiry(NamedTuple):
    """A question that is ready for its rows."""

    engine: Engine
    plan: Plan
    reasons: int | None = None
    catalogue: ReasonCatalogue | None = None

    def plans(self) -> list[Plan]:
        """Its own, and the one behind its reasons if that is another."""
        if not (self.reasons and self.catalogue):
            return [self.plan]
        adverse = adverse_plan(self.engine, self.plan, self.catalogue)
        return [self.plan] if adverse is self.plan else [self.plan, adverse]

    def evaluations_needed(self, rows: Rows) -> int:
        return sum(self.engine.evaluations_needed(plan, rows) for plan in self.plans())

    def is_closed_form(self) -> bool:
        """Whether a row takes a steady time, in our own kernels alone."""
        return all(plan.choice.method in ("linear", "tree") for plan in self.plans()) and not any(
            isinstance(scorer.head, BlackBox) for scorer in self.engine.model.scorers.values()
        )

    def answer(
        self,
        parsed: ParsedRows,
        expected: Sequence[ExpectedPrediction | None] | None = None,
        *,
        threads: int = 1,
    ) -> list[Answer]:
        result = self.engine.explain(self.plan, parsed, threads=threads)
        for index, expectation in enumerate(expected or ()):
            if expectation is not None and index not in result.errors:
                try:
                    _check_expectation(self.engine, expectation, parsed.rows, result, index)
                except (Conflict, InvalidInput) as error:
                    result.errors[index] = error
        cells = self.engine.parser.cells(self.engine.with_stand_ins(parsed.rows, result.errors))
        return _shaped(
            self.engine, result, parsed.rows, cells, self._reasons(parsed, result, cells, threads)
        )

    def _reasons(
        self, parsed: ParsedRows, result: Explanations, cells: list[list[Cell]], threads: int
    ) -> Sequence[list[ReasonData] | None]:
        if self.reasons is None:
            return [None] * len(result)
        with np.errstate(all="ignore"):  # a failed row's numbers may not be finite
            if self.catalogue is not None:
                return catalogued_reasons(
                    self.engine, self.plan, parsed, result, self.catalogue, self.reasons, threads
                )
            return [
                plain_reasons(self.engine, phi, effort, row, self.reasons)
                for phi, effort, row in zip(result.phi, result.efforts, cells, strict=True)
            ]


def _check_expectation(
    engine: Engine, expected: ExpectedPrediction, rows: Rows, result: Explanations, index: int
) -> None:
    scale = resolve_scale(engine.signature, expected.scale, "expected_prediction.scale")
    target: int | None = int(result.target_index[index])
    if expected.target is not None:
        target = resolve_target(engine.signature, expected.target, "expected_prediction.target")
    prepared = engine.prepared(scale)
    with np.errstate(all="ignore"):
        outputs = prepared.scorer.predict(Rows(rows.values[index : index + 1], rows.unseen))
    actual = float(outputs[0, target])
    # Near zero, the library's own rounding is more than any share of the value.
    rounding = engine.signature.tolerance * prepared.magnitude
    if not abs(actual - expected.value) <= expected.tolerance * abs(expected.value) + rounding:
        raise Conflict(
            f"The model gives {actual:.9g} on the scale {scale!r}, not the expected "
            f"{expected.value:.9g}. The decision was made with another version or other values.",
            code="prediction_mismatch",
        )


def _shaped(
    engine: Engine,
    result: Explanations,
    rows: Rows,
    cells: list[list[Cell]],
    reasons: Sequence[list[ReasonData] | None],
) -> list[Answer]:
    players, notices = result.players, engine.notices(engine.with_stand_ins(rows, result.errors))
    names = engine.feature_names
    outputs = [
        {"scale": result.scale, "unit": result.unit, "target": target}
        for target in engine.signature.targets or (None,)
    ]
    targets, phi = result.target_index.tolist(), result.phi.tolist()
    predictions, base_values = result.prediction.tolist(), result.base_value.tolist()
    probabilities = None if result.probability is None else result.probability.tolist()
    gaps = result.additivity_error.tolist()
    answers: list[Answer] = []
    effort: Effort | None = None
    for index in range(len(result)):
        if index in result.errors:
            answers.append({"error": result.errors[index].problem().model_dump()})
            continue
        if result.efforts[index] is not effort:  # the rows of a closed form share one
            effort = result.efforts[index]
            explainer, sampling_error, caveats = _described(effort, players)
        answers.append(
            {
                "output": outputs[targets[index]],
                "explainer": explainer,
                "prediction": predictions[index],
                "probability": probabilities and probabilities[index],
                "base_value": base_values[index],
                "values": dict(zip(names, cells[index], strict=True)),
                "phi": dict(zip(players, phi[index], strict=True)),
                "sampling_error": sampling_error,
                "additivity_error": gaps[index],
                "reasons": reasons[index],
                "warnings": [*map(vars, notices.get(index, ())), *caveats],
            }
        )
    return answers


def _described(
    effort: Effort, players: Sequence[str]
) -> tuple[dict[str, Any], dict[str, float] | None, list[dict[str, str]]]:
    """The `explainer`, `sampling_error` and warnings that follow from how a row was solved."""
    explainer = {
        "type": effort.method,
        "exact": effort.exact,
        "evaluations": effort.evaluations,
        "seed": effort.seed,
        "converged": effort.converged,
    }
    caveats = [_NOT_SHAPLEY] if RECIPES[effort.method].kind == "approximate" else []
    if not effort.converged:
        caveats.append(_NOT_CONVERGED)
    if effort.standard_error is None:
        return explainer, None, caveats
    return explainer, dict(zip(players, effort.standard_error.tolist(), strict=True)), caveats
