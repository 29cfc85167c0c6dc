"""Explains rows of one model against one background.

A single row, a batch, a job's block, a replay and `whyphi.Explainer` all call `Engine.plan` once
and then `Engine.explain`, which predicts, solves, checks the values and picks the reasons.
"""

import math
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from hashlib import blake2b
from typing import Any

import numpy as np

from whyphi.explain.background.rows import Background
from whyphi.explain.decision import Boundary, boundary_of
from whyphi.explain.engineered import engineer_background, engineer_request
from whyphi.explain.fronts import EncodedRows
from whyphi.explain.methods import RECIPES
from whyphi.explain.methods.games import GameSolver
from whyphi.explain.methods.recipe import BulkSolver, OutOfReach, RowSolver
from whyphi.explain.plan import Choice, Plan, check_pairs, choose, fitting_methods
from whyphi.explain.prepared import PreparedScale, form_players
from whyphi.explain.reasons import catalogued_reasons, plain_reasons
from whyphi.explain.result import Explanations, RowWarnings, RuleOutcomes, SolverStats
from whyphi.models.model import Model
from whyphi.models.watch import current_watch, stop_if_unwanted
from whyphi.schemas.base import Cell, Method, Scale
from whyphi.schemas.decisions import DecisionRule, Outcome
from whyphi.schemas.errors import Conflict, InvalidInput, WhyphiError, invalid_field
from whyphi.schemas.explanations import ExpectedPrediction, Options
from whyphi.schemas.specs import ReasonCatalogue
from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.game import Budget, Game, Solution
from whyphi.shapley.pairs import Pairs, count_pairs, largest_of_matrix
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import ParsedRows, Rows, find_refused

DEFAULT_MEMORY_BUDGET = 256 * 2**20

_CHOICES_KEPT = 256  # callers choose the budget, so there is no end to them
# Adding up cancels terms far larger than the output (a timestamp times its coefficient, say).
_LEAST_ADDITIVITY_TOLERANCE = 1e-7


class Engine:
    """A model with a background and its players. Safe to use from several threads.

    `budgets` are the default `max_evaluations` for each scale, and `memory_budget` is the bytes
    that one scale's prepared tables may take.
    """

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
        self.players = form_players(model.signature.explained, groups)
        self.parser = RowParser(model.signature.features, background.rows.unseen)
        # With `explain_after`, the game is that of the model's second half, on engineered rows.
        self._explained, self._explained_parser = model, self.parser
        self.explained_background = background
        if model.engineering is not None:
            self._explained = model.engineering.rest
            self._explained_parser = RowParser(model.signature.explained)
            self.explained_background = engineer_background(model.engineering, background)
        traits = {scale: scorer.traits for scale, scorer in self._explained.scorers.items()}
        self.budgets = budgets or {scale: each.default_budget for scale, each in traits.items()}
        self.runs_in = {each.runs_in for each in traits.values()}
        self.runs_in |= {scorer.traits.runs_in for scorer in model.scorers.values()}
        # What a lone row last took, for callers that decide where to run the next one.
        self.row_seconds: dict[Hashable, float] = {}
        # What searches for plans have worked out, which only saves later ones time.
        self.recourse_cache: dict[str, dict[int, Any]] = {}
        self._find_warnings = RowWarnings(background, model.signature.features)
        self._groups, self._memory_budget = groups, memory_budget
        self._scales: dict[Scale, PreparedScale] = {}
        self._solvers: dict[tuple[Scale, Method, int], BulkSolver | RowSolver] = {}
        self._choices: dict[tuple[str, Scale, int | None, Method | None], Choice] = {}
        self._locks = {scale: threading.Lock() for scale in model.scorers}

    def plan(
        self,
        options: Options,
        catalogue: ReasonCatalogue | None = None,
        rule: DecisionRule | None = None,
    ) -> Plan:
        """Check options against the model. A catalogue's adverse class is the default target."""
        signature, adverse_class = self.signature, catalogue.adverse_class if catalogue else None
        scale = signature.find_scale(options.scale)
        target = signature.find_target(adverse_class if options.target is None else options.target)
        plan = Plan(options, scale, target, self._choose(options, scale), catalogue, None, rule)
        if options.interactions:
            check_pairs(self.prepared(scale).context(0), plan.choice.method)
        if not options.reasons or adverse_class is None or self._is_mirrored(scale):
            return plan
        # Among more than two classes, one's raw score can rise while its probability falls.
        adverse = signature.find_target(adverse_class)
        if (scale, target) == ("probability", adverse):
            return plan
        scale = "probability" if "probability" in signature.units else scale
        options = options.model_copy(update={"explainer": "auto", "interactions": None})
        return plan._replace(adverse=Plan(options, scale, adverse, self._choose(options, scale)))

    def explain(
        self,
        plan: Plan,
        parsed: ParsedRows,
        *,
        expected: Mapping[int, ExpectedPrediction] = {},
        enumerated: Mapping[int, Solution | InvalidInput] = {},
        threads: int = 1,
    ) -> Explanations:
        """Explain rows. One that fails costs only itself, and is listed in the result's `errors`.

        `expected` has, by row, the predictions that the caller acted on. `enumerated` is for a lone
        row whose values a job has summed from many blocks; it has them by index in `plan.parts`.
        """
        with np.errstate(all="ignore"):  # numbers that are not finite become the rows' errors
            raw_rows, parsed = parsed.rows, self._engineered(parsed)
            result = self._attribute(plan, parsed, enumerated.get(0), threads)
            for index in expected.keys() - result.errors.keys():
                try:
                    self._check_expected(expected[index], result, index)
                except (Conflict, InvalidInput) as error:
                    result.errors[index] = error
            if plan.rule is not None:
                result.outcomes = self._decide(plan, boundary_of(plan.rule, self.signature), result)
            if (count := plan.options.reasons) and plan.catalogue:
                source = result
                if plan.adverse is not None:
                    source = self._attribute(plan.adverse, parsed, enumerated.get(1), threads)
                    result.errors = source.errors | result.errors
                result.reasons = catalogued_reasons(
                    self._with_raw(source, raw_rows, parsed),
                    plan.catalogue,
                    self.players,
                    self.explained_background.typical,
                    count,
                )
            elif count:
                result.reasons = plain_reasons(result, self.players, self._typical, count)
        return self._with_raw(result, raw_rows, parsed)

    def _with_raw(self, result: Explanations, raw_rows: Rows, parsed: ParsedRows) -> Explanations:
        if self.model.engineering is None:
            return result
        raw = self.background.stand_in(raw_rows, parsed.errors)
        return replace(result, rows=raw, engineered_rows=result.rows)

    def games(self, plan: Plan, rows: Rows, *, predict: bool = True) -> Iterator[Game]:
        """The game that `exact` would enumerate for each row, so that a job can split it.

        Without `predict` the head isn't called, and a game only tells which players differ.
        """
        rows = self._engineered(ParsedRows(rows, {})).rows
        if self.prepared(plan.scale).front:
            for row in rows.values:
                yield self._game_behind_front(plan, rows._replace(values=row[None]), predict)
            return
        encoded = self.prepared(plan.scale).scorer.encoder.encode(rows)
        targets, predictions = [plan.target or 0] * len(rows.values), [0.0] * len(rows.values)
        if predict:
            result = self._predict(plan, rows, encoded, {})
            targets, predictions = result.target_index.tolist(), result.prediction.tolist()
        for row, target, prediction in zip(encoded.values, targets, predictions, strict=True):
            solver = self._solver(plan.scale, "exact", target)
            assert isinstance(solver, GameSolver)
            prediction = self._mirrored(plan.scale, target, prediction)
            yield solver.game(encoded._replace(values=row[None]), prediction)

    def prepared(self, scale: Scale) -> PreparedScale:
        """The background as the model sees it on this scale. It is computed on first use."""
        if scale not in self._scales:
            solvers = 1 if self._is_mirrored(scale) else max(len(self.signature.targets), 1)
            scorer, memory = self._explained.scorers[scale], self._memory_budget // solvers
            with self._locks[scale]:
                if scale not in self._scales:
                    self._scales[scale] = PreparedScale(
                        scorer, self.explained_background, self.players, memory
                    )
        return self._scales[scale]

    def prepare(self, plan: Plan) -> None:
        """Build now the solvers that the plan's first row would otherwise wait for."""
        for key in self._solver_keys(plan):
            self._solver(*key)
        for solver in self._pair_solvers(plan):
            solver.prepare_pairs()

    def is_prepared(self, plan: Plan) -> bool:
        return all(key in self._solvers for key in self._solver_keys(plan)) and all(
            solver.is_ready_for_pairs for solver in self._pair_solvers(plan)
        )

    def count_pairs(self, plan: Plan) -> int:
        """How many pairs each row gets."""
        wanted = plan.options.interactions
        return min(wanted, count_pairs(len(self.players.names))) if wanted else 0

    @property
    def nbytes(self) -> int:
        """The memory held by the background, and by what has been prepared so far."""
        scales = sum(scale.nbytes for scale in list(self._scales.values()))
        solvers = sum(solver.nbytes for solver in list(self._solvers.values()))
        backgrounds = {self.background, self.explained_background}
        return sum(each.rows.values.nbytes for each in backgrounds) + scales + solvers

    @cached_property
    def _typical(self) -> dict[str, Cell]:
        return self.explained_background.anonymous_typical(self.signature.explained)

    @cached_property
    def _whole(self) -> "Engine":
        """The same model as a black box, for the rows that have no usable mixtures."""
        reason = "For this row, the steps before the model mix too many features."
        scorers = {
            scale: each.without_front(reason) for scale, each in self._explained.scorers.items()
        }
        model = self._explained._replace(scorers=scorers)
        return Engine(model, self.explained_background, self._groups, budgets=self.budgets)

    def _game_behind_front(self, plan: Plan, row: Rows, predict: bool) -> Game:
        with suppress(InvalidInput):
            encoded = self.prepared(plan.scale).encode(row)
            result = self._predict(plan, row, encoded.rows, {})
            target = int(result.target_index[0])
            solver = self._solver(plan.scale, "exact", target)
            assert isinstance(solver, GameSolver)
            prediction = self._mirrored(plan.scale, target, float(result.prediction[0]))
            if not encoded.mixtures:
                return solver.game(encoded.rows, prediction)
            if mixtures := encoded.mixtures[0]:
                return solver.mixed_game(mixtures, prediction)
        return next(self._whole.games(plan, row, predict=predict))

    def _engineered(self, parsed: ParsedRows) -> ParsedRows:
        if (engineering := self.model.engineering) is None:
            return parsed
        return engineer_request(engineering, parsed, self.background, self.explained_background)

    def _attribute(
        self, plan: Plan, parsed: ParsedRows, known: Solution | InvalidInput | None, threads: int
    ) -> Explanations:
        """The predictions and Shapley values for one part of a plan."""
        front, (rows, errors) = self.prepared(plan.scale).front, parsed
        if front is None or len(rows.values) <= (size := front.rows_per_block):
            return self._attribute_block(plan, parsed, known, threads)
        # Mixtures take far more memory than their rows, so only one block's are held at a time.
        blocks = (
            ParsedRows(
                rows._replace(values=rows.values[start : start + size]),
                {at - start: errors[at] for at in range(start, start + size) if at in errors},
            )
            for start in range(0, len(rows.values), size)
        )
        first, *later = (self._attribute_block(plan, each, None, threads) for each in blocks)
        first.extend(later)
        return first

    def _attribute_block(
        self, plan: Plan, parsed: ParsedRows, known: Solution | InvalidInput | None, threads: int
    ) -> Explanations:
        errors: dict[int, WhyphiError] = dict(parsed.errors)
        rows = self.explained_background.stand_in(parsed.rows, errors) if errors else parsed.rows
        prepared = self.prepared(plan.scale)
        try:
            encoded = prepared.encode(rows)
            result = self._predict(plan, rows, encoded.rows, errors)
        except InvalidInput:
            self._find_refused_rows(plan, rows, errors)
            rows = self.explained_background.stand_in(rows, errors)
            encoded = prepared.encode(rows)
            result = self._predict(plan, rows, encoded.rows, errors)
        if plan.options.interactions:
            result.pair_values = Pairs.blank(len(result), self.count_pairs(plan))
        for target in sorted(set(result.target_index.tolist())):
            chosen: Integers | slice = slice(None)
            if plan.target is None:
                [chosen] = (result.target_index == target).nonzero()
            solver = self._solver(plan.scale, plan.choice.method, target)
            if not isinstance(solver, BulkSolver):
                indices = np.arange(len(result))[chosen].tolist()
            else:
                indices = [at for at in encoded.mixtures if result.target_index[at] == target]
                if len(encoded.mixtures) < len(result):
                    own = encoded.rows.values[chosen]
                    if len(own) == len(result):  # which spares a wide batch a large copy
                        result.phi = solver.solve(own, threads)
                    else:
                        result.phi[chosen] = solver.solve(own, threads)
                    if pairs := result.pair_values:
                        pairs.put(chosen, solver.solve_pairs(own, self.count_pairs(plan), threads))
            self._solve_rows(plan, result, encoded, indices, known, threads)
            if target == 0 and self._is_mirrored(plan.scale):
                result.phi[chosen] = 0.0 - result.phi[chosen]  # plain negation would give -0.0
                if pairs := result.pair_values:
                    pairs.values[chosen] = 0.0 - pairs.values[chosen]
        self._check_additivity(result)
        return result

    def _predict(
        self, plan: Plan, rows: Rows, encoded: Rows, errors: dict[int, WhyphiError]
    ) -> Explanations:
        """A result that has everything but its Shapley values."""
        scorers, prepared = self._explained.scorers, self.prepared(plan.scale)
        structure = prepared.front.structure if prepared.front else None
        scores = prepared.scorer.scores(encoded)
        outputs: dict[Scale, Floats] = {}

        def on_scale(scale: Scale) -> Floats:
            if scale not in outputs:
                own, other = scorers[plan.scale], scorers[scale]
                if own.head is other.head and own.encoder is other.encoder:
                    outputs[scale] = other.link.apply(scores)
                else:
                    outputs[scale] = self.prepared(scale).scorer.predict(rows)
            return outputs[scale]

        count = len(scores)
        at_target: tuple[Integers | slice, Integers | int]
        if plan.target is None:
            targets = on_scale(self.signature.default_scale).argmax(axis=1)
            at_target = np.arange(count), targets
        else:
            targets = np.array([plan.target]).repeat(count)
            at_target = slice(None), plan.target
        return Explanations(
            signature=self.signature,
            players=self.players.names,
            scale=plan.scale,
            explainer=plan.choice.method,
            rows=rows,
            target_index=targets,
            prediction=on_scale(plan.scale)[at_target],
            probability=on_scale("probability")[at_target] if "probability" in scorers else None,
            base_value=prepared.base_values[targets],
            phi=np.zeros((count, len(self.players.names))),
            stats=[SolverStats(plan.choice.method, structure=structure)] * count,
            errors=errors,
            find_warnings=self._find_warnings,
        )

    def _decide(self, plan: Plan, boundary: Boundary, result: Explanations) -> RuleOutcomes:
        """Apply a rule. The model is called again only if the result lacks the rule's score."""
        is_target = plan.target == boundary.target
        if is_target and boundary.scale == plan.scale:
            scores = result.prediction
        elif is_target and boundary.scale == "probability" and result.probability is not None:
            scores = result.probability
        else:
            scores = self.prepared(boundary.scale).scorer.predict(result.rows)[:, boundary.target]
        listed, adverse = scores.tolist(), boundary.is_adverse(scores).tolist()
        for index, score in enumerate(listed):
            if not math.isfinite(score):
                detail = "The score that the decision rule reads is not a finite number."
                result.errors.setdefault(index, InvalidInput(detail, code="prediction_not_finite"))
        names: list[Outcome] = ["adverse" if each else "favourable" for each in adverse]
        target = (self.signature.targets or (None,))[boundary.target]
        return RuleOutcomes(boundary.scale, target, boundary.cutoff, listed, names)

    def _find_refused_rows(self, plan: Plan, rows: Rows, errors: dict[int, WhyphiError]) -> None:
        """Add to `errors` each row that the model refuses."""
        encode = self.prepared(plan.scale).scorer.encoder.encode
        refused = find_refused(lambda part: self._predict(plan, part, encode(part), {}), rows)
        errors.update(refused | errors)

    def _solve_rows(
        self,
        plan: Plan,
        result: Explanations,
        encoded: EncodedRows,
        indices: list[int],
        known: Solution | InvalidInput | None,
        threads: int,
    ) -> None:
        """Fill in the values of some rows, one row at a time."""

        def solve(index: int) -> None:
            if index in result.errors or not np.isfinite(result.prediction[index]):
                return
            stop_if_unwanted()
            try:
                with np.errstate(all="ignore"):  # each thread has its own setting
                    self._solve_row(plan, result, encoded, index, known)
            except InvalidInput as error:
                result.errors[index] = error

        if threads > 1 and len(indices) > 1:
            share_watch = partial(current_watch.set, current_watch.get())
            with ThreadPoolExecutor(threads, initializer=share_watch) as pool:
                list(pool.map(solve, indices))
        else:
            for index in indices:
                solve(index)

    def _solve_row(
        self,
        plan: Plan,
        result: Explanations,
        encoded: EncodedRows,
        index: int,
        known: Solution | InvalidInput | None,
    ) -> None:
        if isinstance(known, InvalidInput):
            raise known
        options, choice, target = plan.options, plan.choice, int(result.target_index[index])
        prediction = self._mirrored(plan.scale, target, float(result.prediction[index]))
        one, mixtures = slice(index, index + 1), encoded.mixtures.get(index)
        raw, row = (rows._replace(values=rows.values[one]) for rows in (result.rows, encoded.rows))
        engine, structure = self, result.stats[index].structure
        if mixtures is None and index in encoded.mixtures:
            engine, structure, row = self._whole, None, raw
        reported_seed, seed = _seeds(self._explained_parser.cells(raw)[0], options.seed)

        def attempt(choice: Choice) -> Solution:
            solver = engine._solver(plan.scale, choice.method, target)
            budget = Budget(
                choice.max_evaluations, options.tolerance, seed, bool(options.interactions)
            )
            if mixtures is not None:
                return solver.solve_mixed(mixtures, prediction, budget)
            assert isinstance(solver, RowSolver)
            return solver.solve(row, prediction, budget)

        try:
            if engine is not self:
                context = engine.prepared(plan.scale).context(0)
                if options.explainer not in ("auto", *fitting_methods(context)):
                    raise OutOfReach("The steps before the model mix too many of its features.")
                choice = engine._choose(options, plan.scale)
            solution = known or attempt(choice)
        except OutOfReach as error:
            if options.explainer != "auto":
                message = f"{choice.method!r} can't be exact for this row; use 'auto'. {error}"
                raise invalid_field("explainer", message, code="explainer_does_not_fit") from error
            choice = self._choose(options, plan.scale, skip=choice.method)
            solution = attempt(choice)
        result.phi[index] = solution.phi
        if result.pair_values and np.isfinite(solution.phi).all():  # else the row is withheld
            assert solution.pairs is not None
            found = largest_of_matrix(solution.pairs, solution.pair_errors, self.count_pairs(plan))
            result.pair_values.put(one, found)
        result.stats[index] = SolverStats(
            method=choice.method,
            approximate=RECIPES[choice.method].kind == "approximate",
            evaluations=int(solution.evaluations),
            converged=bool(solution.converged),
            seed=None if solution.standard_error is None else reported_seed,
            standard_error=solution.standard_error,
            structure=structure,
        )

    def _check_additivity(self, result: Explanations) -> None:
        """Withhold numbers that are not finite, and exact ones that don't add up."""
        magnitude = 1.0 if result.scale == "probability" else self.prepared(result.scale).magnitude
        tolerance = max(self.signature.tolerance, _LEAST_ADDITIVITY_TOLERANCE)
        gaps = result.additivity_error
        if result.pair_values:  # an estimate's pairs have hybrids of their own
            gaps[~np.isfinite(result.pair_values.values).all(axis=1)] = np.nan
        if np.count_nonzero(gaps <= tolerance * magnitude) == len(gaps):
            return
        allowed = tolerance * (magnitude + np.abs(result.phi).sum(axis=1))
        for index in np.flatnonzero(~(np.isfinite(gaps) & (gaps <= allowed))).tolist():
            if not np.isfinite(gaps[index]):
                detail = "The model's output is not a finite number on or around this row."
                result.errors.setdefault(index, InvalidInput(detail, code="prediction_not_finite"))
            elif result.stats[index].exact:
                detail = (
                    f"The values miss the prediction by {gaps[index]:.3g}, so they are withheld. "
                    "Check that the model gives the same answer for the same row every time."
                )
                result.errors.setdefault(index, InvalidInput(detail, code="additivity_failed"))

    def _check_expected(
        self, expected: ExpectedPrediction, result: Explanations, index: int
    ) -> None:
        """Raise `Conflict` unless the model gives one row the score that its caller acted on."""
        scale = self.signature.find_scale(expected.scale, "expected_prediction.scale")
        target: int | None = int(result.target_index[index])
        if expected.target is not None:
            target = self.signature.find_target(expected.target, "expected_prediction.target")
        prepared, rows = self.prepared(scale), result.rows
        outputs = prepared.scorer.predict(rows._replace(values=rows.values[index : index + 1]))
        actual = float(outputs[0, target])
        # Near zero, the library's own rounding is more than any share of the value.
        rounding = self.signature.tolerance * prepared.magnitude
        if not abs(actual - expected.value) <= expected.tolerance * abs(expected.value) + rounding:
            raise Conflict(
                f"The model gives {actual:.9g} on the scale {scale!r}, not the expected "
                f"{expected.value:.9g}. The decision was made with another version or other "
                "values.",
                code="prediction_mismatch",
            )

    def _choose(self, options: Options, scale: Scale, skip: Method | None = None) -> Choice:
        explainer, cap = options.explainer, options.max_evaluations
        if (choice := self._choices.get(key := (explainer, scale, cap, skip))) is None:
            if len(self._choices) >= _CHOICES_KEPT:
                self._choices.clear()
            context, default = self.prepared(scale).context(0), self.budgets[scale]
            choice = self._choices[key] = choose(
                context, explainer, cap=cap, default=default, skip=skip
            )
        return choice

    def _solver(self, scale: Scale, method: Method, target: int) -> BulkSolver | RowSolver:
        target = 1 if self._is_mirrored(scale) else target
        if (key := (scale, method, target)) not in self._solvers:
            context = self.prepared(scale).context(target)
            with self._locks[scale]:
                if key not in self._solvers:
                    self._solvers[key] = RECIPES[method].prepare(context)
        return self._solvers[key]

    def _solver_keys(self, plan: Plan) -> list[tuple[Scale, Method, int]]:
        keys = []
        for _, scale, target, choice, *_ in plan.parts:
            targets = range(len(self.signature.targets)) if target is None else [target]
            keys += [
                (scale, choice.method, t) for t in ([1] if self._is_mirrored(scale) else targets)
            ]
        return keys

    def _pair_solvers(self, plan: Plan) -> list[BulkSolver | RowSolver]:
        keys = self._solver_keys(plan._replace(adverse=None)) if plan.options.interactions else []
        return [self._solver(*key) for key in keys]

    def _is_mirrored(self, scale: Scale) -> bool:
        """Whether there are two classes, and the first one's values are the second's negated.

        Only the second class is then solved.
        """
        if self.signature.task != "classification" or len(self.signature.targets) != 2:
            return False
        return scale == "probability" or self._explained.scorers[scale].link.kind == "margin"

    def _mirrored(self, scale: Scale, target: int, prediction: float) -> float:
        """Turn a prediction for `target` into one for the class that is solved."""
        if target == 1 or not self._is_mirrored(scale):
            return prediction
        return 1 - prediction if scale == "probability" else -prediction


def _seeds(cells: Sequence[Cell], asked: int | None) -> tuple[int, int]:
    """The seed to report for a row, and the one to draw with.

    Both come from the row's content, so a retry or another place in a batch draws the same
    sample, and rows that were given one seed still have independent errors.
    """

    def digest(value: object, size: int) -> int:
        return int.from_bytes(blake2b(repr(value).encode(), digest_size=size).digest())

    reported = digest(cells, 4) if asked is None else asked
    return reported, digest((reported, cells), 7)
