"""Typed rows become explanations: predicted, solved, then checked."""

from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from whyphi.explain.choice import Choice
from whyphi.explain.games import GameSolver
from whyphi.explain.methods import RECIPES
from whyphi.explain.recipe import BulkSolver, OutOfReach, RowSolver
from whyphi.explain.results import Effort, Explanations
from whyphi.explain.seeds import seeds_for
from whyphi.models.model import BlackBox, Scorer
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import InvalidInput, WhyphiError, invalid_field
from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.game import Budget, Game, Solution
from whyphi.tables.rows import ParsedRows, Rows

if TYPE_CHECKING:
    from whyphi.explain.engine import Engine, Plan

# Adding up cancels terms far larger than the output (a timestamp times its coefficient, say).
_LEAST_ADDITIVITY_TOLERANCE = 1e-7


class Solving:
    """An engine at work on one plan."""

    def __init__(self, engine: "Engine", plan: "Plan", threads: int = 1) -> None:
        self._engine = engine
        self._plan = plan
        self._threads = threads
        self._prepared = engine.prepared(plan.scale)
        self._known = engine.known.get(plan) if engine.known else None

    def explain(self, parsed: ParsedRows) -> Explanations:
        errors: dict[int, WhyphiError] = dict(parsed.errors)
        rows = self._engine.with_stand_ins(parsed.rows, errors)
        with np.errstate(all="ignore"):
            try:
                scores = None if errors else self._solve_while_scoring(rows)
                result, encoded = self._predict(rows, errors, scores)
            except InvalidInput:
                self._find_failing_rows(rows, errors)
                rows = self._engine.with_stand_ins(rows, errors)
                result, encoded = self._predict(rows, errors)
            if self._plan.target is not None:
                self._solve(self._plan.target, rows, encoded, slice(None), result)
            else:
                for target in sorted(set(result.target_index.tolist())):
                    [chosen] = (result.target_index == target).nonzero()
                    self._solve(target, rows, encoded, chosen, result)
            self._check(result)
        return result

    def game(self, row: Rows) -> Game:
        """The game that `explain` would enumerate for this one row."""
        result, encoded = self._predict(row, {})
        target = int(result.target_index[0])
        solver = self._prepared.solver(self._plan.choice.method, self._solved_target(target))
        assert isinstance(solver, GameSolver)
        return solver.game(encoded, self._solved_prediction(target, float(result.prediction[0])))

    def _solve_while_scoring(self, rows: Rows) -> Floats | None:
        """Spare a black box a call for a lone row's scores. Returns them, if that is done."""
        plan, scorer = self._plan, self._prepared.scorer
        if len(rows.values) != 1 or self._known or not isinstance(scorer.head, BlackBox):
            return None
        if plan.target is None or plan.target != self._solved_target(plan.target):
            return None
        solver = self._prepared.solver(plan.choice.method, plan.target)
        assert isinstance(solver, GameSolver)
        _, seed = seeds_for(self._engine.parser.cells(rows)[0], plan.options.seed)
        budget = Budget(plan.choice.max_evaluations, plan.options.tolerance, seed)
        try:
            self._known, scores = solver.solve_and_score(scorer.encoder.encode(rows), budget)
        except InvalidInput as error:
            self._known = error  # unless the row itself turns out to be at fault
            return None
        return scores

    def _predict(
        self, rows: Rows, errors: dict[int, WhyphiError], scores: Floats | None = None
    ) -> tuple[Explanations, Rows]:
        """The result with everything but its values, and the encoded rows."""
        engine, plan, prepared = self._engine, self._plan, self._prepared
        scorers = engine.model.scorers
        encoded = prepared.scorer.encoder.encode(rows)
        if scores is None:
            scores = prepared.scorer.scores(encoded)
        outputs = {plan.scale: prepared.scorer.link.apply(scores)}

        def on_scale(scale: Scale) -> Floats:
            if scale not in outputs:
                if _same_scores(scorers[scale], scorers[plan.scale]):
                    outputs[scale] = scorers[scale].link.apply(scores)
                else:
                    outputs[scale] = engine.prepared(scale).scorer.predict(rows)
            return outputs[scale]

        count = len(scores)
        at_target: tuple[Integers | slice, Integers | int]
        if plan.target is None:
            targets = on_scale(engine.signature.default_scale).argmax(axis=1)
            at_target = np.arange(count), targets
        else:
            targets = np.array([plan.target]).repeat(count)
            at_target = slice(None), plan.target
        result = Explanations(
            signature=engine.signature,
            players=engine.players.names,
            scale=plan.scale,
            explainer=plan.choice.method,
            target_index=targets,
            prediction=outputs[plan.scale][at_target],
            probability=on_scale("probability")[at_target] if "probability" in scorers else None,
            base_value=prepared.base_values[targets],
            phi=np.zeros((count, len(engine.players.names))),
            efforts=[Effort(plan.choice.method)] * count,
            errors=errors,
        )
        return result, encoded

    def _find_failing_rows(self, rows: Rows, errors: dict[int, WhyphiError]) -> None:
        """Halve the rows until each one that a black box refuses stands alone."""
        spans = [(0, len(rows.values))]
        while spans:
            start, stop = spans.pop()
            try:
                self._predict(Rows(rows.values[start:stop], rows.unseen), {})
            except InvalidInput as error:
                middle = (start + stop) // 2
                if middle == start:
                    errors.setdefault(start, error)
                else:
                    spans += [(start, middle), (middle, stop)]

    def _solve(
        self,
        target: int,
        rows: Rows,
        encoded: Rows,
        chosen: Integers | slice,
        result: Explanations,
    ) -> None:
        """Fill in the values of the chosen rows, which share a target."""
        plan, threads = self._plan, self._threads
        solved_target = self._solved_target(target)
        solver = self._prepared.solver(plan.choice.method, solved_target)

        def solve_row(index: int) -> None:
            prediction = float(result.prediction[index])
            if index in result.errors or not np.isfinite(prediction):
                return
            prediction = self._solved_prediction(target, prediction)
            one = slice(index, index + 1)
            cells = self._engine.parser.cells(Rows(rows.values[one], rows.unseen))[0]
            row = Rows(encoded.values[one], encoded.unseen)
            try:
                with np.errstate(all="ignore"):
                    result.phi[index], result.efforts[index] = self._solve_row(
                        solved_target, row, prediction, seeds_for(cells, plan.options.seed)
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
        if solved_target != target:
            result.phi[chosen] = 0.0 - result.phi[chosen]  # plain negation would give -0.0

    def _solve_row(
        self, target: int, row: Rows, prediction: float, seeds: tuple[int, int]
    ) -> tuple[Floats, Effort]:
        plan = self._plan
        known = self._known
        if isinstance(known, InvalidInput):
            raise known

        def attempt(choice: Choice) -> Solution:
            solver = self._prepared.solver(choice.method, target)
            assert isinstance(solver, RowSolver)
            budget = Budget(choice.max_evaluations, plan.options.tolerance, seeds[1])
            return solver.solve(row, prediction, budget)

        choice = plan.choice
        try:
            solution = known or attempt(choice)
        except OutOfReach as error:
            if plan.options.explainer != "auto":
                message = f"{choice.method!r} can't be exact for this row; use 'auto'. {error}"
                raise invalid_field("explainer", message, code="explainer_does_not_fit") from error
            choice = self._engine.choose(plan.options, plan.scale, skip=choice.method)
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

    def _solved_target(self, target: int) -> int:
        return 1 if self._engine.is_mirrored(self._plan.scale) else target

    def _solved_prediction(self, target: int, prediction: float) -> float:
        if self._solved_target(target) == target:
            return prediction
        return 1 - prediction if self._plan.scale == "probability" else -prediction

    def _check(self, result: Explanations) -> None:
        """Withhold numbers that are not finite, and exact ones that don't add up."""
        magnitude = 1.0 if self._plan.scale == "probability" else self._prepared.magnitude
        tolerance = max(self._engine.signature.tolerance, _LEAST_ADDITIVITY_TOLERANCE)
        gaps = result.additivity_error
        if np.count_nonzero(gaps <= tolerance * magnitude) == len(gaps):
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
