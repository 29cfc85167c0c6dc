"""The importance of each player to a model, measured by explaining rows of its background."""

from typing import NamedTuple

import numpy as np

from whyphi.explain.cost import evaluations_by_row
from whyphi.explain.engine import Engine
from whyphi.explain.plan import Plan
from whyphi.explain.result import Explanations
from whyphi.schemas.errors import InvalidInput, TooLarge
from whyphi.shapley.arrays import Floats, Integers
from whyphi.tables.rows import ParsedRows, Rows

_MOST_ROWS = 1000
_MOST_CELLS = 2_000_000
_MOST_BUDGETS = 50  # default budgets, each about 100 ms of work
_SMALLEST_SAMPLE = 10


class GlobalImportance(NamedTuple):
    """Mean |phi| over a background, with the explanations that it was measured from."""

    rows: Rows  # those that were explained, each distinct one once
    explanations: Explanations
    drawn: int  # how many rows that stands for
    is_whole: bool  # whether they are all of the background
    importance: Floats  # (players,) weighted mean |phi|
    standard_error: Floats | None  # (players,), unless neither rows nor values were sampled

    @property
    def nbytes(self) -> int:
        return self.rows.values.nbytes + 2 * self.explanations.phi.nbytes


def measure_importance(engine: Engine, plan: Plan) -> GlobalImportance:
    """Explain the background, or a fixed sample if it is large. `plan` must name a target."""
    background = engine.background
    weights, total = background.weights, len(background.weights)
    count = _affordable_rows(engine, plan)
    is_whole, is_even = count == total, bool(np.ptp(weights) == 0)
    if is_whole:
        draws, shares = np.arange(total), weights
    else:
        draws = np.random.default_rng(0).choice(total, count, replace=not is_even, p=weights)
        shares = np.full(count, 1 / count)

    # Equal rows get equal samples, so their errors add up rather than average out.
    firsts, kinds = _distinct(background.rows.values[draws])
    rows = Rows(background.rows.values[draws[firsts]], background.rows.unseen)
    result = engine.explain(plan, ParsedRows(rows, {}))
    if result.errors:
        code = next(iter(result.errors.values())).code  # its detail might quote the row
        raise InvalidInput(f"Some background rows can't be explained ({code}).", code=code)

    # The variance of two-stage sampling (Cochran, Sampling Techniques, chapter 10).
    sizes, errors = np.abs(result.phi)[kinds], result.sampling_error
    covered = 1.0 if is_whole else count / total if is_even else 0.0
    variance = (1 - covered) * sizes.var(axis=0, ddof=1) / count
    if errors is not None:
        variance += covered * np.bincount(kinds, shares) ** 2 @ errors**2
    error = None if is_whole and errors is None else np.sqrt(variance)
    return GlobalImportance(rows, result, count, is_whole, shares @ sizes, error)


def _affordable_rows(engine: Engine, plan: Plan) -> int:
    values = engine.background.rows.values
    if len(values) == 1:
        raise InvalidInput(
            "Importance is measured over a background's rows, and this one has only one. "
            "Choose another background, or explain a batch of rows.",
            code="background_too_small",
        )
    first = ParsedRows(engine.background.rows._replace(values=values[:1]), {})
    [cost] = evaluations_by_row(engine, plan, first)
    affordable = _MOST_BUDGETS * engine.budgets[plan.scale] // max(cost, 1)
    if affordable < min(_SMALLEST_SAMPLE, len(values)):
        raise TooLarge(
            f"Each row takes {cost:,} model evaluations, too many to explain a sample at once. "
            "Send rows to /explain/batch, whose answer has their importance."
        )
    return min(len(values), affordable, _MOST_ROWS, _MOST_CELLS // values.shape[1])


def _distinct(values: Floats) -> tuple[Integers, Integers]:
    """The first place of each distinct row, and which of those each row is. NaN equals NaN."""
    _, firsts, kinds = np.unique(
        values.view(np.int64), axis=0, return_index=True, return_inverse=True
    )
    return firsts, kinds.reshape(-1)
