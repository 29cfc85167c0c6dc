"""Finds plans for one row: chooses the search, and checks what it found with the model."""

from collections.abc import Mapping

import numpy as np

from whyphi.explain.background.rows import build_background
from whyphi.explain.cost import CostEstimate, evaluations_per_second
from whyphi.explain.decision import TIE, boundary_of, check_changeable
from whyphi.explain.engine import Engine
from whyphi.models.encoders import AsMissing, Steps, unchanged
from whyphi.models.model import BlackBox, Model, Scorer
from whyphi.recourse import black_box, exact
from whyphi.recourse.moves import Defaults, Move, defaults_of, label_move, number_move
from whyphi.recourse.problem import SearchProblem
from whyphi.schemas.base import Scale
from whyphi.schemas.decisions import Changeable, DecisionRule
from whyphi.schemas.errors import InvalidInput, invalid_field
from whyphi.schemas.explanations import Options
from whyphi.schemas.recourse import (
    Change,
    RecourseOptions,
    RecoursePlan,
    RecourseQuestion,
    RecourseResult,
    Status,
)
from whyphi.schemas.signature import Feature, Signature
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forms import Linear
from whyphi.tables.rows import Rows, to_cells
from whyphi.tables.table import as_table

VERSION = 1
"""Raise it whenever the same question may get other plans."""

_MAX_CHANGEABLE = 1000  # a search's memory grows with the square of their number


def settle_question(
    engine: Engine, rule: DecisionRule, options: RecourseOptions
) -> RecourseQuestion:
    """Check a request's options against the model, and fill in their defaults."""
    given = {**(rule.changeable or {}), **(options.changeable or {})}
    check_changeable(given, engine.signature.features, "changeable")
    changeable = {name: each for name, each in given.items() if each is not None}
    if not changeable:
        message = "No feature may change. Name some here, or in the version's decision rule."
        raise invalid_field("changeable", message, code="nothing_changeable")
    if len(changeable) > _MAX_CHANGEABLE:
        raise invalid_field("changeable", f"At most {_MAX_CHANGEABLE:,} features may change.")
    scale = boundary_of(rule, engine.signature).scale
    return RecourseQuestion(
        rule=rule.model_copy(update={"changeable": changeable}),
        max_changes=options.max_changes,
        plans=options.plans,
        max_evaluations=options.max_evaluations or engine.budgets[scale],
    )


def search_cost(engine: Engine, question: RecourseQuestion) -> CostEstimate:
    """What a search takes if it uses its whole budget."""
    plan = engine.plan(Options(scale=boundary_of(question.rule, engine.signature).scale))
    return CostEstimate(1, question.max_evaluations / evaluations_per_second(engine, plan))


class RecourseSearch:
    """One question about one model and background. Call `find` with a row."""

    def __init__(self, engine: Engine, question: RecourseQuestion) -> None:
        self._model, self._background = engine.model, engine.background
        self._question = question
        self._boundary = boundary_of(question.rule, engine.signature)
        # A proof needs each column to follow one feature, which nothing proves of a front.
        self._scorer = engine.model.scorers[self._boundary.scale].without_front()
        if isinstance(head := self._scorer.head, BlackBox):
            self._scorer = self._scorer._replace(head=head.watched())
        self._gap = _gap_marker(engine.model)
        self._defaults: dict[int, Defaults] = engine.recourse_cache.setdefault("defaults", {})
        self._pieces: exact.Pieces = engine.recourse_cache.setdefault(self._boundary.scale, {})

    def find(self, row: Rows) -> RecourseResult:
        """The cheapest plans for one row that the question's budget can find."""
        with np.errstate(all="ignore"):
            problem, outputs = self.pose(row)
            is_adverse = self._boundary.is_adverse(outputs[:, self._boundary.target])[0]
            if is_adverse and not problem.moves:
                problem.proved_below = np.inf
            elif is_adverse and exact.solve(problem, self._pieces):
                black_box.polish(problem)
            elif is_adverse:
                black_box.search(problem, self._background)
            plans = self._checked(problem)
            [prediction], [probability] = self._outputs(row, outputs)
        status: Status = "found" if is_adverse else "already_favourable"
        if is_adverse and not plans:
            is_proved = problem.proved_below == np.inf and not problem.plans()
            status = "none_exists" if is_proved else "not_found"
        return RecourseResult(
            status=status,
            plans=plans,
            prediction=prediction,
            probability=probability,
            evaluations=problem.spent,
            question=self._question,
        )

    def pose(self, row: Rows) -> tuple[SearchProblem, Floats]:
        """The problem for a row, and the model's outputs for it. Raises if the row is unusable."""
        question, boundary, signature = self._question, self._boundary, self._model.signature
        with np.errstate(all="ignore"):
            outputs = self._scorer.predict(row)
        if not np.isfinite(score := outputs[0, boundary.target]):
            detail = "The model's output is not a finite number on this row."
            raise InvalidInput(detail, code="prediction_not_finite")
        # A plan clears the cutoff by more than the model's own library may round differently.
        clearance = signature.tolerance / 10 * (abs(boundary.cutoff) or abs(score) or 1.0)
        if not boundary.adverse_at_cutoff and signature.precision == "float64":
            clearance = -max(TIE / 2 * abs(boundary.cutoff), 1e-300)  # here a tie is enough
        row, moves = self._moves(row, question.rule.changeable or {})
        problem = SearchProblem(
            self._scorer,
            boundary._replace(cutoff=boundary.cutoff - boundary.sign * clearance),
            row,
            moves,
            max_changes=question.max_changes,
            n_plans=question.plans,
            budget=question.max_evaluations,
            gap=self._gap,
        )
        return problem, outputs

    def _moves(self, row: Rows, changeable: Mapping[str, Changeable]) -> tuple[Rows, list[Move]]:
        """The features that can move and that the model reads, in the model's order."""
        signature, moves = self._model.signature, []
        is_read = set(self._scorer.encoder.sources[self._scorer.columns_read()].tolist())
        for column, feature in enumerate(signature.features):
            if (allowed := changeable.get(feature.name)) is None:
                continue
            present = float(row.values[0, column])
            if not np.isfinite(present) or (feature.type == "number" and present == self._gap):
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

    def _checked(self, problem: SearchProblem) -> list[RecoursePlan]:
        """The plans that the model's own prediction confirms."""
        if not (plans := problem.plans()):
            return []
        features = self._model.signature.features
        rows = problem.rows(np.array([plan.point for plan in plans]))
        [before], after = to_cells(problem.row, features), to_cells(rows, features)
        outputs = problem.scorer.predict(rows)
        is_favourable = ~self._boundary.is_adverse(outputs[:, self._boundary.target])
        predictions, probabilities = self._outputs(rows, outputs)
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
                decision_score=outputs[place, self._boundary.target],
                cost=plan.cost,
                optimal=bool(plan.cost <= problem.proved_below and is_favourable[:place].all()),
            )
            for place, plan in enumerate(plans)
            if is_favourable[place]
        ]

    def _outputs(self, rows: Rows, known: Floats) -> tuple[list[float], list[float | None]]:
        """The rule's target on the default scale, and its probability if it has one."""
        scorers, goal = self._model.scorers, self._boundary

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


def compile_search() -> None:
    """Compile the search's kernels, or load them from the cache, so that no request has to."""
    features = (Feature(name="x"),)
    signature = Signature(features=features, task="regression", targets=(), units={"raw": "x"})
    model = Model(signature, {"raw": Scorer(unchanged(1), Linear(np.ones((1, 1)), np.zeros(1)))})
    engine = Engine(model, build_background(as_table([[0.0], [2.0]]), features), {})
    rule = DecisionRule(adverse_direction="lower", cutoff=1, changeable={"x": Changeable()})
    question = settle_question(engine, rule, RecourseOptions())
    RecourseSearch(engine, question).find(Rows(np.zeros((1, 1))))
