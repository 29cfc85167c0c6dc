"""How large a job is, which of its rows are split between workers, and when it is refused."""

from whyphi.explain.cost import evaluations_by_row, evaluations_per_second, tree_seconds_per_row
from whyphi.explain.engine import Engine
from whyphi.explain.methods import RECIPES
from whyphi.explain.plan import Plan, estimator_for, fitting_methods
from whyphi.jobs.settings import JobSettings
from whyphi.schemas.errors import TooLarge
from whyphi.store.ids import MAX_ROWS
from whyphi.tables.rows import ParsedRows

# All in the rough seconds of one core that `explain.cost` works out.
_WHOLE_ROW_SECONDS = 0.2  # a row that takes longer is split, if it is enumerated
_UNSPLIT_ROW_SECONDS = 100
_GRAIN_SECONDS = 0.025


class JobCost:
    """Adds up a job's cost as its rows arrive, and refuses it as soon as that passes a limit."""

    def __init__(self, engine: Engine, plan: Plan, settings: JobSettings) -> None:
        self._engine, self._plan = engine, plan
        self._settings = settings
        self._per_second = evaluations_per_second(engine, plan)
        self._seconds_per_row = tree_seconds_per_row(engine, plan)
        # A power of two, in which forests share the most work.
        self.grain = 1 << max(int(self._per_second * _GRAIN_SECONDS).bit_length() - 1, 0)
        self.rows = self.evaluations = self.split_evaluations = 0

    def add(self, parsed: ParsedRows) -> dict[int, list[int]]:
        """Count more rows. Returns those to split, with their hybrids for each part of the plan."""
        engine, plans = self._engine, self._plan.parts
        splits: dict[int, list[int]] = {}
        for place, plan in enumerate(plans):
            for row, count in enumerate(evaluations_by_row(engine, plan, parsed)):
                if row in parsed.errors:
                    continue
                self.evaluations += count
                if plan.choice.method != "exact":
                    self._check_unsplit(count)
                elif count > _WHOLE_ROW_SECONDS * self._per_second:
                    splits.setdefault(row, [0] * len(plans))[place] = count
                    self.split_evaluations += count
        self.rows += len(parsed.rows.values)
        self._check_total()
        return splits

    def _check_unsplit(self, evaluations: int) -> None:
        most = _UNSPLIT_ROW_SECONDS * self._per_second
        if evaluations > most:
            raise TooLarge(
                f"A row takes up to {evaluations:,} model evaluations, and only 'exact' can be "
                f"shared between workers. Set max_evaluations to {most:,} or less, or use 'exact'.",
                code="too_costly",
            )

    def _check_total(self) -> None:
        if self.rows > MAX_ROWS:
            raise TooLarge(f"A batch has at most {MAX_ROWS:,} rows. Send it in parts.")
        seconds = 3600 * self._settings.max_job_hours * self._settings.job_workers
        if self.rows * self._seconds_per_row > seconds:
            most = int(seconds / self._seconds_per_row)
            detail = f"A job takes at most {most:,} rows of this forest. Send them in parts."
            raise TooLarge(detail, code="too_costly")
        most = int(seconds * self._per_second)
        if self.evaluations > most:
            subject = "This takes" if self.rows == 1 else f"The first {self.rows:,} rows take"
            raise TooLarge(
                f"{subject} {self.evaluations:,} model evaluations, and a job may take {most:,} "
                f"(the setting max_job_hours). {self._advice()}",
                code="too_costly",
            )

    def _advice(self) -> str:
        engine, plan = self._engine, self._plan
        if plan.choice.method != "exact":
            return "Send fewer rows, or lower max_evaluations."
        context = engine.prepared(plan.scale).context(0)
        for method in fitting_methods(context):
            if method != "exact" and RECIPES[method].kind == "exact":
                return f"Use the explainer {method!r}, which is also exact."
        estimator = estimator_for(context, engine.budgets[plan.scale])
        return f"Use the explainer {estimator!r}, which estimates the values and states its error."
