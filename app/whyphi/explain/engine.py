"""A model with a background, prepared once. A row, a batch and a job all come through here."""

import copy
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from whyphi.explain import costs
from whyphi.explain.background import Background
from whyphi.explain.choice import Choice, choose, default_budget
from whyphi.explain.players import form_players
from whyphi.explain.prepared import PreparedScale
from whyphi.explain.results import Explanations
from whyphi.explain.row_notices import RowNotices
from whyphi.explain.solving import Solving
from whyphi.explain.targets import resolve_scale, resolve_target
from whyphi.explain.typical import anonymous_typical
from whyphi.models.model import Model
from whyphi.schemas.base import Cell, Label, Method, Scale
from whyphi.schemas.errors import InvalidInput, WhyphiError
from whyphi.shapley.game import Solution
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import ParsedRows, Rows

DEFAULT_MEMORY_BUDGET = 256 * 2**20
_CHOICES_KEPT = 256  # callers choose the budget, so there is no end to them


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
        self.known: Mapping[Plan, Solution | InvalidInput] = {}
        self._memory_budget = memory_budget
        self._scales: dict[Scale, PreparedScale] = {}
        self._choices: dict[tuple[str, Scale, int | None], Choice] = {}
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        prepared = sum(scale.nbytes for scale in list(self._scales.values()))
        return prepared + self.background.rows.values.nbytes

    @cached_property
    def anonymous_typical(self) -> dict[str, Cell]:
        return anonymous_typical(self.background, self.signature.features)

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
        key = (options.explainer, scale, options.max_evaluations)
        if (choice := self._choices.get(key)) is None:
            if len(self._choices) >= _CHOICES_KEPT:
                self._choices.clear()
            choice = self._choices[key] = self.choose(options, scale)
        return Plan(options, scale, target, choice)

    def prepare(self, plan: Plan) -> None:
        """Do now whatever the plan's first row would otherwise wait for."""
        for target in self.solved_targets(plan):
            self.prepared(plan.scale).solver(plan.choice.method, target)

    def is_ready(self, plan: Plan) -> bool:
        has_solver = self.prepared(plan.scale).has_solver
        return all(has_solver(plan.choice.method, t) for t in self.solved_targets(plan))

    def knowing(self, known: Mapping[Plan, Solution | InvalidInput]) -> "Engine":
        """This engine, for one row whose values were enumerated elsewhere, or failed there."""
        engine = copy.copy(self)
        engine.known = known
        return engine

    def explain(self, plan: Plan, parsed: ParsedRows, *, threads: int = 1) -> Explanations:
        """A row that can't be explained costs only itself: see `Explanations.errors`."""
        return Solving(self, plan, threads).explain(parsed)

    def evaluations_needed(self, plan: Plan, rows: Rows) -> int:
        """The most model evaluations that these rows can take, or their equal in time."""
        return sum(costs.evaluations_by_row(self, plan, rows))

    def choose(self, options: Options, scale: Scale, skip: Method | None = None) -> Choice:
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

    def solved_targets(self, plan: Plan) -> Sequence[int]:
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
