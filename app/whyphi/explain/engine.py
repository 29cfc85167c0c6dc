"""Typed rows become explanations. A single row, a batch and a job all come through here."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import numpy as np

from whyphi.explain.background import Background
from whyphi.explain.choice import Choice, choose, default_budget
from whyphi.explain.games import GameSolver
from whyphi.explain.methods import RECIPES
from whyphi.explain.players import form_players
from whyphi.explain.prepared import PreparedScale
from whyphi.explain.recipe import BulkSolver, OutOfReach, RowSolver
from whyphi.explain.results import Effort, Explanations
from whyphi.explain.row_notices import RowNotices
from whyphi.explain.seeds import seeds_for
from whyphi.explain.targets import resolve_scale, resolve_target
from whyphi.models.model import Model, Scorer
from whyphi.schemas.base import Label, Method, Scale
from whyphi.schemas.errors import InvalidInput, WhyphiError, invalid_field
from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.exact import count_evaluations
from whyphi.shapley.game import Budget, Solution
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import ParsedRows, Rows

DEFAULT_MEMORY_BUDGET = 256 * 2**20

# Adding up cancels terms far larger than the output (a timestamp times its coefficient, say).
_LEAST_ADDITIVITY_TOLERANCE = 1e-7


class Options(NamedTuple):
    """A question as it was asked, less its rows."""

    explainer: Method | Literal["auto"] = "auto"
    scale: Scale | None = None
    target: Label | None = None
    max_evaluations: int | None = None
    tolerance: float | None = None
    seed: int | None = None


class Plan(NamedTuple):
    """A question, checked and with its defaults filled in."""

    options: Options
    scale: Scale
    target: int | None  # None: the class that is predicted for each row
    choice: Choice


class Engine:
    """A model, a background and players. Safe to use from several threads."""

    def __init__(
        self,
        model: Model,
        background: Background,
        groups: Mapping[str, Sequence[str]],
        *,
        budgets: Mapping[Scale, int] | None = None,
        memory_budget: int = DEFAULT_MEMORY_BUDGET,
    ) -> None:
        self.model = model
        self.signature = model.signature
        self.background = background
        self.players = form_players(model.signature.features, groups)
        self.parser = RowParser(model.signature.features, background.rows.unseen)
        self.feature_names = tuple(feature.name for feature in model.signature.features)
        self.notices = RowNotices(background, model.signature.features)
        self.budgets = budgets or {
            scale: default_budget(scorer.head) for scale, scorer in model.scorers.items()
        }
        self._memory_budget = memory_budget
        self._scales: dict[Scale, PreparedScale] = {}
        self._plain_plans: dict[tuple[str, Scale], Choice] = {}
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        prepared = sum(scale.nbytes for scale in list(self._scales.values()))
        return prepared + self.background.rows.values.nbytes

    def prepared(self, scale: Scale) -> PreparedScale:
        if scale not in self._scales:
            with self._lock:
                if scale not in self._scales:
                    solved_targets = 1 if self.is_mirrored(scale) else len(self.signature.targets)
                    self._scales[scale] = PreparedScale(
                        self.model.scorers[scale],
                        self.background,
                        self.players,
                        self._memory_budget // max(solved_targets, 1),
                    )
        return self._scales[scale]

    def plan(self, options: Options) -> Plan:
        scale = resolve_scale(self.signature, options.scale)
        target = resolve_target(self.signature, options.target)
        if options.max_evaluations is not None:
            return Plan(options, scale, target, self._choose(options, scale))
        key = (options.explainer, scale)
        if key not in self._plain_plans:
            self._plain_plans[key] = self._choose(options, scale)
        return Plan(options, scale, target, self._plain_plans[key])

    def prepare(self, plan: Plan) -> None:
        """Do now whatever the plan's first row would otherwise wait for."""
        for target in self._solved_targets(plan):
            self.prepared(plan.scale).solver(plan.choice.method, target)

    def is_ready(self, plan: Plan) -> bool:
        has_solver = self.prepared(plan.scale).has_solver
        return all(has_solver(plan.choice.method, t) for t in self._solved_targets(plan))

    def evaluations_needed(self, plan: Plan, rows: Rows) -> int:
        """The most model evaluations that these rows can take, or their equal in time."""
        method, prepared = plan.choice.method, self.prepared(plan.scale)
        if RECIPES[method].kind != "exact":
            return len(rows.values) * plan.choice.max_evaluations
        at_worst = RECIPES[method].cost(prepared.setting(0))
        if method != "exact" or at_worst <= plan.choice.max_evaluations:
            return len(rows.values) * at_worst
        solver = prepared.solver(method, self._solved_targets(plan)[0])
        assert isinstance(solver, GameSolver)
        encoded = prepared.scorer.encoder.encode(rows)
        return sum(
            count_evaluations(solver.game(Rows(row[None], encoded.unseen), 0.0).differs)
            for row in encoded.values
        )

    def explain(self, plan: Plan, parsed: ParsedRows, *, threads: int = 1) -> Explanations:
        """A row that can't be explained costs only itself: see `Explanations.errors`."""
        errors: dict[int, WhyphiError] = dict(parsed.errors)
        rows = self.with_stand_ins(parsed.rows, errors)
        with np.errstate(all="ignore"):
            try:
                result, encoded = self._predict(plan, rows, errors)
            except InvalidInput:
                self._find_failing_rows(plan, rows, errors)
                rows = self.with_stand_ins(rows, errors)
                result, encoded = self._predict(plan, rows, errors)
            if plan.target is not None:
                self._solve(plan, plan.target, rows, encoded, slice(None), result, threads)
            else:
                for target in np.unique(result.target_index).tolist():
                    chosen = np.flatnonzero(result.target_index == target)
                    self._solve(plan, target, rows, encoded, chosen, result, threads)
            self._check(plan, result)
        return result

    def _choose(self, options: Options, scale: Scale, skip: Method | None = None) -> Choice:
        return choose(
            self.prepared(scale).setting(0),
            options.explainer,
            cap=options.max_evaluations,
            default=self.budgets[scale],
            skip=skip,
        )

    def is_mirrored(self, scale: Scale) -> bool:
        """Whether the first class's values are the second's, negated."""
        if self.signature.task != "classification" or len(self.signature.targets) != 2:
            return False
        return scale == "probability" or self.model.scorers[scale].link.kind == "margin"

    def _solved_targets(self, plan: Plan) -> Sequence[int]:
        if self.is_mirrored(plan.scale):
            return [1]
        return range(len(self.signature.targets)) if plan.target is None else [plan.target]

    def with_stand_ins(self, rows: Rows, errors: Mapping[int, WhyphiError]) -> Rows:
        """Bad rows keep their places, holding a row that the model is known to take."""
        if not errors:
            return rows
        values = rows.values.copy()
        values[list(errors)] = self.background.rows.values[0]
        return Rows(values, rows.unseen)

    def _predict(
        self, plan: Plan, rows: Rows, errors: dict[int, WhyphiError]
    ) -> tuple[Explanations, Rows]:
        """The result with everything but its values, and the encoded rows."""
        prepared = self.prepared(plan.scale)
        encoded = prepared.scorer.encoder.encode(rows)
        scores = prepared.scorer.scores(encoded)

        def outputs(scale: Scale) -> Floats:
            scorer = self.model.scorers[scale]
            if _same_scores(scorer, self.model.scorers[plan.scale]):
                return scorer.link.apply(scores)
            return self.prepared(scale).scorer.predict(rows)

        count = len(scores)
        if plan.target is None:
            targets = outputs(self.signature.default_scale).argmax(axis=1)
        else:
            targets = np.full(count, plan.target)
        at_target = np.arange(count), targets
        has_probability = "probability" in self.model.scorers
        result = Explanations(
            signature=self.signature,
            players=self.players.names,
            scale=plan.scale,
            explainer=plan.choice.method,
            target_index=targets,
            prediction=outputs(plan.scale)[at_target],
            probability=outputs("probability")[at_target] if has_probability else None,
            base_value=prepared.base_values[targets],
            phi=np.zeros((count, len(self.players.names))),
            efforts=[Effort(plan.choice.method)] * count,
            errors=errors,
        )
        return result, encoded

    def _find_failing_rows(self, plan: Plan, rows: Rows, errors: dict[int, WhyphiError]) -> None:
        """Halve the rows until each one that a black box refuses stands alone."""
        spans = [(0, len(rows.values))]
        while spans:
            start, stop = spans.pop()
            try:
                self._predict(plan, Rows(rows.values[start:stop], rows.unseen), {})
            except InvalidInput as error:
                middle = (start + stop) // 2
                if middle == start:
                    errors.setdefault(start, error)
                else:
                    spans += [(start, middle), (middle, stop)]

    def _solve(
        self,
        plan: Plan,
        target: int,
        rows: Rows,
        encoded: Rows,
        chosen: Integers | slice,
        result: Explanations,
        threads: int,
    ) -> None:
        """Fill in the values of the chosen rows, which share a target."""
        is_negated = target == 0 and self.is_mirrored(plan.scale)
        solved_target = 1 if is_negated else target
        solver = self.prepared(plan.scale).solver(plan.choice.method, solved_target)

        def solve_row(index: int) -> None:
            prediction = float(result.prediction[index])
            if index in result.errors or not np.isfinite(prediction):
                return
            if is_negated:
                prediction = 1 - prediction if plan.scale == "probability" else -prediction
            one = slice(index, index + 1)
            cells = self.parser.cells(Rows(rows.values[one], rows.unseen))[0]
            row = Rows(encoded.values[one], encoded.unseen)
            try:
                with np.errstate(all="ignore"):
                    result.phi[index], result.efforts[index] = self._solve_row(
                        plan, solved_target, row, prediction, seeds_for(cells, plan.options.seed)
                    )
            except InvalidInput as error:
                result.errors[index] = error

        if isinstance(solver, BulkSolver):
            result.phi[chosen] = solver.solve(encoded.values[chosen], threads)
        else:
            indices = np.arange(len(result))[chosen].tolist()
            if threads > 1 and len(indices) > 1:
                with ThreadPoolExecutor(threads) as pool:
                    list(pool.map(solve_row, indices))
            else:
                for index in indices:
                    solve_row(index)
        if is_negated:
            result.phi[chosen] = 0.0 - result.phi[chosen]  # plain negation would give -0.0

    def _solve_row(
        self, plan: Plan, target: int, row: Rows, prediction: float, seeds: tuple[int, int]
    ) -> tuple[Floats, Effort]:
        def attempt(choice: Choice) -> Solution:
            solver = self.prepared(plan.scale).solver(choice.method, target)
            assert isinstance(solver, RowSolver)
            budget = Budget(choice.max_evaluations, plan.options.tolerance, seeds[1])
            return solver.solve(row, prediction, budget)

        choice = plan.choice
        try:
            solution = attempt(choice)
        except OutOfReach as error:
            if plan.options.explainer != "auto":
                message = f"{choice.method!r} can't be exact for this row; use 'auto'. {error}"
                raise invalid_field("explainer", message, code="explainer_does_not_fit") from error
            choice = self._choose(plan.options, plan.scale, skip=choice.method)
            solution = attempt(choice)
        is_sampled = solution.standard_error is not None
        return solution.phi, Effort(
            method=choice.method,
            exact=not is_sampled and RECIPES[choice.method].kind != "approximate",
            evaluations=int(solution.evaluations),
            converged=bool(solution.converged),
            seed=seeds[0] if is_sampled else None,
            standard_error=solution.standard_error,
        )

    def _check(self, plan: Plan, result: Explanations) -> None:
        """Withhold numbers that are not finite, and exact ones that don't add up."""
        magnitude = 1.0 if plan.scale == "probability" else self.prepared(plan.scale).magnitude
        tolerance = max(self.signature.tolerance, _LEAST_ADDITIVITY_TOLERANCE)
        gaps = result.additivity_error
        if (gaps <= tolerance * magnitude).all():
            return
        allowed = tolerance * (magnitude + np.abs(result.phi).sum(axis=1))
        for index in np.flatnonzero(~(np.isfinite(gaps) & (gaps <= allowed))).tolist():
            if not np.isfinite(gaps[index]):
                detail = "The model's output is not a finite number on or around this row."
                result.errors.setdefault(index, InvalidInput(detail, code="prediction_not_finite"))
            elif result.efforts[index].exact:
                detail = (
                    f"The values miss the prediction by {gaps[index]:.3g}, so they are withheld. "
                    "Check that the model gives the same answer for the same row every time."
                )
                result.errors.setdefault(index, InvalidInput(detail, code="additivity_failed"))


def _same_scores(one: Scorer, other: Scorer) -> bool:
    return one.head is other.head and one.encoder is other.encoder
