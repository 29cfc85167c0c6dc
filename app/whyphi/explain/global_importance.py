"""The importance of each player to a model, measured by explaining rows of its background."""

from typing import NamedTuple

import numpy as np

from whyphi.explain.cost import evaluations_by_row
from whyphi.explain.engine import Engine
from whyphi.explain.plan import Plan
from whyphi.explain.result import Explanations
from whyphi.schemas.errors import InvalidInput, TooLarge
from whyphi.schemas.explanations import Options
from whyphi.shapley.arrays import Floats, Integers
from whyphi.tables.rows import ParsedRows, Rows

_MOST_ROWS = 1000
_MOST_CELLS = 2_000_000
_MOST_BUDGETS = 50  # default budgets, each about 100 ms of work
_SMALLEST_SAMPLE = 10
_MOST_PAIRS, _ROWS_AT_ONCE = 20_000, 50  # a row's smaller pairs count as 0
_PLAYERS_IN_MATRIX = 14


class GlobalImportance(NamedTuple):
    """Mean |phi| over a background, with the explanations that it was measured from."""

    rows: Rows  # those that were explained, each distinct one once
    explanations: Explanations
    drawn: int  # how many rows that stands for
    is_whole: bool  # whether they are all of the background
    importance: Floats  # (players,) weighted mean |phi|
    standard_error: Floats | None  # (players,), unless neither rows nor values were sampled
    shares: Floats  # (rows,), each one's weight in the mean

    @property
    def nbytes(self) -> int:
        return self.rows.values.nbytes + 2 * self.explanations.phi.nbytes


class GlobalPairs(NamedTuple):
    """The mean absolute interaction index of pairs, over the rows of a `GlobalImportance`."""

    players: list[str]  # those in the strongest pairs, the strongest first
    strengths: Floats  # (those players, those players)
    partners: dict[str, str]  # for each player that interacts, the one with which it does so most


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
    result = _explain(engine, plan, rows)

    # The variance of two-stage sampling (Cochran, Sampling Techniques, chapter 10).
    sizes, errors = np.abs(result.phi)[kinds], result.sampling_error
    summed = np.asarray(np.bincount(kinds, shares), float)
    covered = 1.0 if is_whole else count / total if is_even else 0.0
    variance = (1 - covered) * sizes.var(axis=0, ddof=1) / count
    if errors is not None:
        variance += covered * summed**2 @ errors**2
    error = None if is_whole and errors is None else np.sqrt(variance)
    return GlobalImportance(rows, result, count, is_whole, shares @ sizes, error, summed)


def plan_pairs(engine: Engine, measured: GlobalImportance) -> Plan:
    """The plan that found `measured`, with as many pairs as are worth adding up."""
    result = measured.explanations
    options = Options(scale=result.scale).model_copy(update={"interactions": _MOST_PAIRS})
    return engine.plan(options)._replace(target=int(result.target_index[0]))


def measure_pairs(engine: Engine, plan: Plan, measured: GlobalImportance) -> GlobalPairs:
    """Explain the same rows again, a few at a time. `plan` is from `plan_pairs`."""
    rows, names = measured.rows, engine.players.names
    codes, means = np.empty(0, np.int64), np.empty(0)
    for start in range(0, len(rows.values), _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        found = _explain(engine, plan, rows._replace(values=rows.values[some])).pair_values
        assert found is not None
        codes, places = np.unique(np.append(codes, found.codes), return_inverse=True)
        sizes = np.append(means, measured.shares[some, None] * abs(found.values))
        means = np.asarray(np.bincount(places, sizes), float)
    # Where a model is additive, enumeration still leaves rounding errors.
    noise = engine.signature.tolerance * measured.importance.max()
    order = np.argsort(-means, kind="stable")[: np.count_nonzero(means > noise)]
    partners: dict[str, str] = {}
    strengths: dict[tuple[str, str], float] = {}
    for code, mean in zip(codes[order].tolist(), means[order].tolist(), strict=True):
        first, second = (names[player] for player in divmod(code, len(names)))
        partners.setdefault(first, second)
        partners.setdefault(second, first)
        strengths[first, second] = mean
    players = list(partners)[:_PLAYERS_IN_MATRIX]
    half = np.array([[strengths.get((one, other), 0.0) for other in players] for one in players])
    return GlobalPairs(players, half + half.T, partners)


def _explain(engine: Engine, plan: Plan, rows: Rows) -> Explanations:
    result = engine.explain(plan, ParsedRows(rows, {}))
    if result.errors:
        code = next(iter(result.errors.values())).code  # its detail might quote the row
        raise InvalidInput(f"Some background rows can't be explained ({code}).", code=code)
    return result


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
