"""The engine, in process."""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import lru_cache, partial
from hashlib import sha256
from typing import Any, Literal, get_args

from loky import cpu_count
from numpy.typing import ArrayLike
from pydantic import Field

from whyphi.cohorts.columns import table_of
from whyphi.cohorts.comparison import compare
from whyphi.explain.background.rows import build_background
from whyphi.explain.cost import evaluations_by_row
from whyphi.explain.decision import check_rule, with_model_threshold
from whyphi.explain.engine import DEFAULT_MEMORY_BUDGET, Engine
from whyphi.explain.plan import Plan
from whyphi.explain.result import Explanations
from whyphi.models.building import build_model
from whyphi.models.containers import background_table
from whyphi.notebook.local import LocalExplanations
from whyphi.notebook.progress import ProgressBar, is_watched
from whyphi.recourse.search import RecourseSearch, settle_question
from whyphi.schemas.base import Label, Method, Scale
from whyphi.schemas.cohorts import Comparison
from whyphi.schemas.decisions import Changeable, DecisionRule
from whyphi.schemas.errors import invalid_field
from whyphi.schemas.explanations import BackgroundLabel, Options
from whyphi.schemas.recourse import RecourseOptions, RecourseResult
from whyphi.schemas.signature import Offset
from whyphi.schemas.specs import ModelFacts, Summary
from whyphi.schemas.validation import validate
from whyphi.tables.rows import ParsedRows, Rows

_METHODS = get_args(Method)
_OPTIONS = ("explainer", "scale", "target", "max_evaluations", "tolerance", "seed", "reasons")
_BLOCK_SECONDS = 0.5
# Days of work for the cheapest model.
_MAX_EVALUATIONS_PER_ROW = 10**12
_MAX_PAIRS = 10**8  # in one result, which then takes about 5 GB with its matrices


class _Arguments(ModelFacts):
    groups: dict[str, list[str]] = Field(default={})
    summary: Summary | None = None
    threads: int | None = Field(default=None, ge=1)
    memory_budget: int = Field(default=DEFAULT_MEMORY_BUDGET, ge=0)


class Explainer:
    """Explains a fitted model, or any function of rows, against a background.

    Parameters
    ----------
    model
        A fitted scikit-learn, XGBoost, LightGBM, CatBoost or ONNX model, or a callable that maps
        n rows to n outputs, or to (n, k).
    background
        A pandas, Polars or Arrow table, an array, a sparse matrix, a list of rows, a Series of
        documents or the path of a file. It is used whole.
    groups
        Features that are explained together, by the name of each group.
    weights
        One for each background row.
    summary
        Shrinks the background, such as ``{"method": "kmeans", "size": 50}``.
    features, categories, classes
        What the model itself doesn't say: names in order, labels in the order of their codes.
    dtypes
        The dtypes in which the model gets features, if they are not the background's.
    missing
        What an XGBoost `Booster` takes for a missing value, if that is not NaN.
    offset
        The column that a booster's training got as `base_margin`, `init_score` or `baseline`,
        such as ``{"feature": "exposure", "transform": "log"}``. Without it, none is applied.
    explain_after
        The name of a pipeline's step. Rows are still given raw, and the players are that step's
        output columns, whose values are in each result's `engineered`.
    threads
        For batches. By default, one for each core.
    memory_budget
        The bytes that prepared tables may take.
    """

    def __init__(
        self,
        model: Any,
        background: Any,
        groups: Mapping[str, Sequence[str]] | None = None,
        *,
        weights: ArrayLike | None = None,
        summary: Summary | Mapping[str, Any] | None = None,
        features: Sequence[str] | None = None,
        categories: Mapping[str, Sequence[Label]] | None = None,
        classes: Sequence[Label] | None = None,
        dtypes: Mapping[str, str] | None = None,
        missing: float | None = None,
        offset: Offset | Mapping[str, str] | None = None,
        explain_after: str | None = None,
        threads: int | None = None,
        memory_budget: int = DEFAULT_MEMORY_BUDGET,
    ) -> None:
        table = background_table(model, background)
        given = {
            "features": features,
            "categories": categories,
            "classes": classes,
            "dtypes": dtypes,
            "missing": missing,
            "offset": offset,
            "explain_after": explain_after,
            "groups": groups,
            "summary": summary,
            "threads": threads,
            "memory_budget": memory_budget,
        }
        arguments = validate(_Arguments, _plain(given))
        verified = build_model(model, table, arguments)
        self.signature = verified.signature
        self._engine = Engine(
            verified,
            build_background(
                table,
                self.signature.features,
                summary=arguments.summary,
                weights=weights,
            ),
            arguments.groups,
            memory_budget=arguments.memory_budget,
        )
        self.players = self._engine.players.names
        self._groups = arguments.groups
        self._background = BackgroundLabel(
            name=None,
            description="as given to the explainer",
            rows=len(self._engine.background.weights),
            summary=arguments.summary,
            sha256=sha256(self._engine.background.to_bytes()).hexdigest(),
        )
        self._threads = arguments.threads or cpu_count()
        # Checking the options takes a good part of the time of one row.
        self._plan = lru_cache(typed=True)(partial(_plan, self._engine))

    @property
    def nbytes(self) -> int:
        """The memory held by what has been prepared so far."""
        return self._engine.nbytes

    def why(self, scale: Scale | None = None) -> str:
        """Which explainer `auto` uses on a scale, and why."""
        choice = self._engine.plan(_options(scale=scale)).choice
        return f"{choice.method}: {choice.why}"

    def explain(
        self,
        rows: Any,
        *,
        explainer: Method | Literal["auto"] = "auto",
        scale: Scale | None = None,
        target: Label | None = None,
        max_evaluations: int | None = None,
        tolerance: float | None = None,
        seed: int | None = None,
        interactions: bool | int | None = None,
        reasons: int | None = None,
        progress: bool | None = None,
    ) -> LocalExplanations:
        """Explain one row or many. The options are those of `POST /explain`.

        The result always has a line for each row, so one row's values are ``result.phi[0]``.
        `progress` shows a bar during long work; by default, on a terminal or in a notebook.
        `interactions` is how many of the largest `pairs` each row gets, or True for all of them,
        which also gives the matrices ``result.interactions``.
        Raises `WhyphiError` for the first row that can't be explained.
        """
        given = (explainer, scale, target, max_evaluations, tolerance, seed, reasons, interactions)
        try:
            plan = self._plan(*given)
        except TypeError:  # an option such as an array can't be a key of the cache
            plan = _plan(self._engine, *given)
        parsed = self._engine.parser.parse_any(rows)
        if self._engine.count_pairs(plan) * len(parsed.rows.values) > _MAX_PAIRS:
            message = f"That is over {_MAX_PAIRS:,} pairs. Ask for the largest few, or fewer rows."
            raise invalid_field("interactions", message, code="too_costly")
        if explainer == "exact" and not parsed.errors:
            needed = sum(evaluations_by_row(self._engine, plan, parsed))
            if needed > _MAX_EVALUATIONS_PER_ROW * len(parsed.rows.values):
                message = f"Enumeration would take about 2^{needed.bit_length()} evaluations."
                raise invalid_field("explainer", f"{message} Use 'auto'.", code="too_costly")
        is_shown = len(parsed.rows.values) > 1 and (is_watched() if progress is None else progress)
        # Each block of engineered rows would have codes of its own for new labels.
        if is_shown and not (parsed.errors or self.signature.engineered):
            parts = self._explain_with_progress(plan, parsed.rows)
        else:
            parts = [self._explain_block(plan, parsed, 0)]
        return LocalExplanations.joined(parts, background=self._background, groups=self._groups)

    __call__ = explain

    def _explain_block(self, plan: Plan, block: ParsedRows, first_row: int) -> Explanations:
        part = self._engine.explain(plan, block, threads=self._threads)
        if part.errors:
            index = min(part.errors)
            part.errors[index].add_note(f"In row {first_row + index}, counting from 0.")
            raise part.errors[index]
        return part

    def _explain_with_progress(self, plan: Plan, rows: Rows) -> list[Explanations]:
        """In blocks that grow to about half a second."""
        total, done, size, started = len(rows.values), 0, self._threads, time.monotonic()
        parts: list[Explanations] = []
        with closing(ProgressBar(is_shown=True)) as bar:
            while done < total:
                block = ParsedRows(Rows(rows.values[done : done + size], rows.unseen), {})
                parts.append(self._explain_block(plan, block, done))
                done += len(parts[-1])
                elapsed = max(time.monotonic() - started, 1e-6)
                size = max(self._threads, int(_BLOCK_SECONDS * done / elapsed))
                if done < total and elapsed > _BLOCK_SECONDS:
                    bar.show("running", done, total, "rows", (total - done) * elapsed / done)
        return parts

    def compare(self, baseline: Any, current: Any, **options: Any) -> Comparison:
        """Find which players moved the predictions between two tables of rows.

        Both are explained with `explain`'s options. The result is that of the service's comparison.
        """
        if self.signature.find_target(options.get("target")) is None:
            raise invalid_field("target", "Name the class to compare: the model has more than two.")
        old, new = (table_of(self.explain(rows, **options)) for rows in (baseline, current))
        return compare([old], [new], {0: self._groups})  # `table_of` calls every model version 0

    def recourse(
        self,
        row: Any,
        changeable: Mapping[str, Changeable | Mapping[str, Any] | None] | None = None,
        *,
        decision: DecisionRule | Mapping[str, Any] | None = None,
        max_changes: int | None = None,
        plans: int | None = None,
        max_evaluations: int | None = None,
    ) -> RecourseResult:
        """Find the least changes to one row that give it a favourable outcome.

        `decision` is a rule such as ``{"adverse_class": "bad", "cutoff": 0.35}``. A model that has
        a threshold of its own needs only the class. The other options are those of
        `POST /recourse`. A plan is about this model, and is neither advice nor a promise.
        """
        rule = validate(DecisionRule, _plain(decision or {}))
        if rule.cutoff is None and self.signature.threshold is not None:
            rule = with_model_threshold(rule, self._engine.model)
        check_rule(rule, self.signature)
        limits = {"max_changes": max_changes, "plans": plans, "max_evaluations": max_evaluations}
        rules = {name: _plain(each) for name, each in (changeable or {}).items()}
        options = validate(RecourseOptions, {**_plain(limits), "changeable": rules})
        rows, errors = self._engine.parser.parse_any(row)
        if len(rows.values) != 1:
            raise invalid_field("row", f"Plans are for one row, not {len(rows.values):,}.")
        if errors:
            raise errors[0]
        question = settle_question(self._engine, rule, options)
        return RecourseSearch(self._engine, question).find(rows)


def _plan(engine: Engine, *given: Any) -> Plan:
    """From the values of `_OPTIONS`, and then of `interactions`."""
    options = _options(**dict(zip(_OPTIONS, given[:-1], strict=True)))
    return engine.plan(_with_pairs(options, given[-1], len(engine.players.names)))


def _with_pairs(options: Options, wanted: bool | int | None, n_players: int) -> Options:
    """Unlike `POST /explain`, this allows any number of pairs, and True for all."""
    if (wanted := _plain(wanted)) is None or wanted is False:
        return options
    if not isinstance(wanted, int) or wanted < 1:
        raise invalid_field("interactions", "It is True for all pairs, or how many of the largest.")
    return options.model_copy(update={"interactions": n_players**2 if wanted is True else wanted})


def _options(**given: Any) -> Options:
    """Check options by the rules of `POST /explain`. None stands for the default."""
    if given.get("explainer") not in (None, "auto", *_METHODS):
        raise invalid_field("explainer", f"It is one of: auto, {', '.join(_METHODS)}.")
    return validate(Options, _plain(given))


def _plain(value: Any) -> Any:
    """Numpy's and pandas' objects as built-in ones, and mappings without what is None."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items() if each is not None}
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value
