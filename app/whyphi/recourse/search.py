"""Finds plans for one row: chooses the search, and checks what it found with the model."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from whyphi.explain.background.rows import Background
from whyphi.models.encoders import AsMissing, Steps
from whyphi.models.model import Model
from whyphi.recourse import black_box, exact
from whyphi.recourse.moves import (
    Defaults,
    Move,
    check_changeable,
    defaults_of,
    label_move,
    number_move,
)
from whyphi.recourse.problem import Goal, Problem
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.recourse import (
    Change,
    Changeable,
    RecoursePlan,
    RecourseResult,
    Status,
)
from whyphi.tables.frames import to_cells
from whyphi.tables.rows import Rows

VERSION = 1
"""Raise it whenever the same question may get other plans."""


class RecourseSearch:
    """For one model and background. Safe to use from several threads.

    What it remembers between searches only saves time, and never changes an answer.
    """

    def __init__(self, model: Model, background: Background) -> None:
        self._model, self._background = model, background
        self._gap = _gap_marker(model)
        self._defaults: dict[int, Defaults] = {}
        self._pieces: dict[Scale, exact.Pieces] = defaultdict(dict)

    def find(
        self,
        row: Rows,
        goal: Goal,
        changeable: Mapping[str, Changeable],
        *,
        max_changes: int,
        plans: int,
        budget: int,
    ) -> RecourseResult:
        """The cheapest plans for one row that `budget` evaluations of the model can find."""
        # A proof needs each column to follow one feature, which nothing proves of a front.
        signature, scorer = self._model.signature, self._model.scorers[goal.scale].without_front()
        check_changeable(changeable, signature.features)
        row, moves = self._moves(row, changeable, goal.scale)
        with np.errstate(all="ignore"):
            [margin] = goal.margins(outputs := scorer.predict(row))
            if not np.isfinite(margin):
                detail = "The model's output is not a finite number on this row."
                raise InvalidInput(detail, code="prediction_not_finite")
            # A plan clears the cutoff by more than the model's own library may round differently.
            rounding = signature.tolerance / 10 * (abs(goal.cutoff) or abs(margin) or 1.0)
            problem = Problem(
                scorer,
                goal._replace(cutoff=goal.cutoff + goal.sign * rounding),
                row,
                moves,
                max_changes=max_changes,
                n_plans=plans,
                budget=budget,
                gap=self._gap,
            )
            status: Status = "already_favourable" if margin > 0 else "none_exists"
            if margin <= 0 and moves:
                status = self._search(problem)
            found = self._checked(problem, goal)
            if len(found) < len(problem.plans()):
                status = "found" if found else "not_found"
            [prediction], [probability] = self._outputs(row, goal, outputs)
        return RecourseResult(
            status=status,
            plans=found,
            prediction=prediction,
            probability=probability,
            cutoff=goal.cutoff,
            evaluations=problem.spent,
        )

    def _moves(
        self, row: Rows, changeable: Mapping[str, Changeable], scale: Scale
    ) -> tuple[Rows, list[Move]]:
        """The features that can move and that the model reads, in the model's order."""
        signature, moves = self._model.signature, []
        scorer = self._model.scorers[scale].without_front()
        is_read = set(scorer.encoder.sources[scorer.columns_read()].tolist())
        for column, feature in enumerate(signature.features):
            if (allowed := changeable.get(feature.name)) is None:
                continue
            present = float(row.values[0, column])
            if np.isnan(present) or (feature.type == "number" and present == self._gap):
                continue
            if feature.type == "number":
                if column not in self._defaults:
                    self._defaults[column] = defaults_of(self._background, column, self._gap)
                move = number_move(feature, column, present, allowed, self._defaults[column])
            else:
                move, row = label_move(signature, column, row, allowed, self._background)
            if column in is_read and (move.count > 1 or len(move.values())):
                moves.append(move)
        return row, moves

    def _search(self, problem: Problem) -> Status:
        if exact.solve(problem, self._pieces[problem.goal.scale]):
            black_box.polish(problem)
        else:
            black_box.search(problem, self._background)
        if problem.plans():
            return "found"
        return "none_exists" if problem.proved_below == np.inf else "not_found"

    def _checked(self, problem: Problem, goal: Goal) -> list[RecoursePlan]:
        """The plans that the model's own prediction confirms."""
        if not (plans := problem.plans()):
            return []
        features = self._model.signature.features
        rows = problem.rows(np.array([plan.point for plan in plans]))
        [before], after = to_cells(problem.row, features), to_cells(rows, features)
        outputs = problem.scorer.predict(rows)
        is_favourable = goal.margins(outputs) > 0
        predictions, probabilities = self._outputs(rows, goal, outputs)
        return [
            RecoursePlan(
                changes={
                    features[move.column].name: Change(
                        from_=before[move.column], to=after[place][move.column]
                    )
                    for move, is_changed in zip(problem.moves, plan.is_changed, strict=True)
                    if is_changed
                },
                prediction=predictions[place],
                probability=probabilities[place],
                cost=plan.cost,
                optimal=bool(plan.cost <= problem.proved_below and is_favourable[:place].all()),
            )
            for place, plan in enumerate(plans)
            if is_favourable[place]
        ]

    def _outputs(
        self, rows: Rows, goal: Goal, known: np.ndarray
    ) -> tuple[list[float], list[float | None]]:
        """The goal's target on the default scale, and its probability if it has one."""
        scorers = self._model.scorers

        def on_scale(scale: Scale) -> list[float]:
            outputs = known if scale == goal.scale else scorers[scale].predict(rows)
            return list(outputs[:, goal.target].tolist())

        predictions = on_scale(self._model.signature.default_scale)
        if "probability" not in scorers:
            return predictions, [None] * len(predictions)
        return predictions, [*on_scale("probability")]


def _gap_marker(model: Model) -> float | None:
    """A number such as -999 that stands for a missing value. Zero is also a real value."""
    marker = model.signature.missing
    encoder = model.scorers[model.signature.default_scale].encoder
    for step in encoder.steps if isinstance(encoder, Steps) else ():
        if isinstance(step, AsMissing) and (step.low * step.high > 0).all():
            marker = float(np.float32((step.low[0] + step.high[0]) / 2))
    return marker if isinstance(marker, float) and marker else None
