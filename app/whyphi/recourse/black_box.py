"""The search for any model, which only calls it.

A small space is tried whole. Otherwise a beam search and random draws find favourable points,
and mutations make them cheaper. The model is called on whole batches, a few dozen times.
"""

import numpy as np

from whyphi.explain.background.rows import Background
from whyphi.recourse.moves import Move
from whyphi.recourse.problem import Found, SearchProblem
from whyphi.shapley.arrays import Floats

_MAX_CELLS = 1 << 23  # of the points held at once
_ROUNDS = 24  # that the budget is spread over
_BATCH = 512  # is usually enough for a round, and a larger budget buys more patience too
_MAX_BATCH = 16_384
_PATIENCE = 4  # rounds without a cheaper plan
_SPARE_PLANS = 3  # are improved too, since they may overtake the others
_POLISHING_ROUNDS = 40
_SHRINKAGES = np.append(np.linspace(1, 0.25, 4), 0.125 * 0.5 ** np.arange(18))


def search(problem: SearchProblem, background: Background) -> None:
    if _try_all(problem, np.inf):
        return
    generator = np.random.default_rng(0)
    batch = max(min(problem.left // _ROUNDS, _BATCH), problem.left // (8 * _ROUNDS), 16)
    batch = min(batch, _MAX_BATCH, _MAX_CELLS // len(problem.moves))
    reserve = min(problem.left // 4, 8 * batch)
    effects = _beam_search(problem, batch)
    donors = _donors(problem, background, batch, generator)
    best, idle = (0, 0.0), 0
    while problem.left > reserve and idle < _PATIENCE:
        plans = problem.plans(_SPARE_PLANS)
        points = _draw(problem, donors, effects, batch // (3 if plans else 1), generator)
        if len(plans) >= problem.n_plans:
            points = _scaled(problem, points, plans[problem.n_plans - 1].cost, generator)
        if plans:
            points = np.vstack([points, _mutants(problem, plans, batch - len(points), generator)])
        problem.evaluate(_distinct(points))
        if plans := problem.plans():
            now = len(plans), sum(plan.cost for plan in plans)
            idle = idle + 1 if now[0] == best[0] and now[1] > 0.999 * best[1] else 0
            best = now
    polish(problem)
    for plan in problem.plans()[::-1]:
        if _try_all(problem, plan.cost):
            break


def polish(problem: SearchProblem) -> None:
    """Shrink or drop one change at a time, until no plan gets cheaper."""
    done: set[bytes] = set()
    for _ in range(_POLISHING_ROUNDS):
        batches = []
        for plan in problem.plans():
            if plan.cost <= problem.proved_below or plan.point.tobytes() in done:
                continue
            done.add(plan.point.tobytes())
            for place in np.flatnonzero(plan.is_changed).tolist():
                move, value = problem.moves[place], plan.point[place]
                values = np.array([move.present])
                if move.spread is not None:
                    nearer = move.nearest(value + (move.present - value) * _SHRINKAGES)
                    values = np.union1d(values, nearer[nearer != value])
                batches.append(_with(plan.point, place, values))
                batches += _handed_over(problem, plan, place)
        if not batches or not problem.left:
            return
        problem.evaluate(np.vstack(batches))


def _handed_over(problem: SearchProblem, plan: Found, place: int) -> list[Floats]:
    """Points that drop one small change, and spend a little less than its cost on another."""
    saved = float(problem.moves[place].cost(plan.point[place : place + 1])[0])
    without = _with(plan.point, place, problem.present[place : place + 1])[0]
    batches = []
    for other in np.flatnonzero(without != problem.present).tolist():
        move, value = problem.moves[other], without[other]
        if move.spread is not None and saved < plan.cost / 20:
            further = np.sign(value - move.present) * saved * move.spread * np.array([0.5, 0.999])
            batches.append(_with(without, other, move.nearest(value + further)))
    return batches


def _try_all(problem: SearchProblem, limit: float) -> bool:
    """Try every point that costs less than `limit`, if the budget allows. Says whether it did."""
    most = min(problem.left, _MAX_CELLS // len(problem.moves))
    points, costs, changes = problem.present[None], np.zeros(1), np.zeros(1, np.int64)
    for place, move in enumerate(problem.moves):
        if move.spread is not None:
            reach = limit * move.spread
            move = move.within(move.present - reach, move.present + reach)
        if move.count > most:
            return False
        values = move.values()
        values = values[np.argsort(move.cost(values), kind="stable")]
        counts = np.searchsorted(move.cost(values), limit - costs) * (changes < problem.max_changes)
        if len(points) + counts.sum() > most:
            return False
        parents = np.arange(len(points)).repeat(counts)
        values = values[np.arange(len(parents)) - (np.cumsum(counts) - counts)[parents]]
        children = points[parents]
        children[:, place] = values
        points = np.vstack([points, children])
        costs = np.append(costs, costs[parents] + move.cost(values))
        changes = np.append(changes, changes[parents] + 1)
    order, problem.was_cut_short = np.argsort(costs, kind="stable")[1:], False
    size = max(_BATCH, len(order) // _ROUNDS)
    for start in range(0, len(order), size):
        plans = problem.plans()
        if len(plans) == problem.n_plans and plans[-1].cost <= costs[order[start]]:
            break
        problem.evaluate(points[order[start : start + size]])
    if not problem.was_cut_short:
        problem.proved_below = max(problem.proved_below, limit)
    return True


def _beam_search(problem: SearchProblem, batch: int) -> Floats:
    """Sweep each feature, then add the most helpful changes to each other one at a time.

    Returns how much each feature helped alone.
    """
    size = max(2 * batch // len(problem.moves), 2)
    ladders = [_ladder(move, size) for move in problem.moves]
    singles = [_with(problem.present, place, values) for place, values in enumerate(ladders)]
    points = np.vstack([problem.present, *singles])
    margins = problem.evaluate(points)
    gains = np.split(margins[1:] - margins[0], np.cumsum([len(each) for each in ladders])[:-1])
    additions = []  # each feature's most helpful value, and its most helpful for the cost
    for place, (move, values, gain) in enumerate(zip(problem.moves, ladders, gains, strict=True)):
        if len(values):
            picks = np.array([gain.argmax(), (gain / move.cost(values)).argmax(), 0, -1])
            additions.append((place, np.unique(values[picks])))
    width = max(batch // max(sum(len(values) for _, values in additions), 1), 1)
    for _ in range(problem.max_changes - 1):
        if len(problem.plans()) == problem.n_plans or problem.left < problem.budget // 2:
            break
        order = np.argsort(-margins, kind="stable")
        beam = points[order[margins[order] <= 0][:width]]
        grown = [
            _with(point, place, values)
            for point in beam
            for place, values in additions
            if point[place] == problem.present[place]
        ]
        if not grown:
            break
        margins = problem.evaluate(points := _distinct(np.vstack(grown)))
    return np.array([np.fmax.reduce(gain, initial=0.0) for gain in gains])


def _ladder(move: Move, size: int) -> Floats:
    """Values from one end of the range to the other, closer together near the present one."""
    if move.count <= size:
        return move.values()
    if move.listed is not None:
        values = move.listed[np.linspace(0, len(move.listed) - 1, size).astype(int)]
    else:
        shares = np.linspace(1, 0, size // 2, endpoint=False) ** 2
        reaches = np.outer(np.array([move.low, move.high]) - move.present, shares)
        values = np.unique(move.nearest(move.present + reaches.ravel()))
    return np.setdiff1d(values, move.present)


def _donors(
    problem: SearchProblem, background: Background, most: int, generator: np.random.Generator
) -> Floats:
    """The points closest to the background's rows; the favourable ones, if there are any."""
    rows = background.rows.values
    rows = rows[generator.permutation(len(rows))[:most]][:, [m.column for m in problem.moves]]
    points = _allowed(problem, np.where(np.isnan(rows), problem.present, rows))
    is_favourable = problem.evaluate(points) > 0
    return points[is_favourable] if is_favourable.any() else points


def _draw(
    problem: SearchProblem,
    donors: Floats,
    effects: Floats,
    count: int,
    generator: np.random.Generator,
) -> Floats:
    """Random points that take a few values from a donor, from the ranges' ends or from anywhere."""
    shape = count, len(problem.moves)
    shares = generator.random(shape)
    shares = np.where(generator.random((count, 1)) < 0.4, shares.round(), shares)
    values = np.empty(shape)
    for place, move in enumerate(problem.moves):
        if move.listed is None:
            values[:, place] = move.nearest(move.low + shares[:, place] * (move.high - move.low))
        elif move.spread is None:
            values[:, place] = generator.choice(move.listed, count)
        else:
            values[:, place] = move.listed[(shares[:, place] * (move.count - 1e-9)).astype(int)]
    donated = donors[generator.integers(len(donors), size=count)]
    values = np.where(generator.random((count, 1)) < 0.4, donated, values)
    # Features that helped alone are chosen more often, but any may help along with others.
    chances = effects + (effects.mean() or 1.0) / 2
    ranks = (generator.exponential(size=shape) / chances).argsort(axis=1).argsort(axis=1)
    changes = np.ceil(problem.max_changes * generator.random((count, 1)) ** 0.5)
    return np.where(ranks < changes, values, problem.present)


def _mutants(
    problem: SearchProblem, plans: list[Found], count: int, generator: np.random.Generator
) -> Floats:
    """Points near the plans, that trade one change against another and cost a little less."""
    parents = (len(plans) * generator.random(count) ** 1.5).astype(int)
    points = np.array([plan.point for plan in plans])[parents]
    costs = np.array([plan.cost for plan in plans])[parents]
    spreads = np.array([move.spread or 0.0 for move in problem.moves])
    sizes = np.exp(generator.uniform(np.log(0.01), 0, (count, 1)))
    noise = sizes * costs[:, None] * generator.normal(0, 0.5, points.shape)
    # One more feature may join, and then or otherwise one may leave.
    is_changed = points != problem.present
    joins = np.eye(points.shape[1], dtype=bool)[generator.integers(points.shape[1], size=count)]
    joins &= generator.random((count, 1)) < 0.4
    points = points + noise * spreads * (is_changed | joins)
    for place, move in enumerate(problem.moves):
        if move.spread is None and move.listed is not None:
            points[joins[:, place], place] = generator.choice(move.listed, joins[:, place].sum())
    is_over = (is_changed | joins).sum(axis=1) > problem.max_changes
    [lines] = np.nonzero(is_over | (generator.random(count) < 0.1))
    leaving = (generator.random(points.shape) * is_changed).argmax(axis=1)[lines]
    points[lines, leaving] = problem.present[leaving]
    return _scaled(problem, points, costs, generator, sizes[:, 0])


def _scaled(
    problem: SearchProblem,
    points: Floats,
    limit: Floats | float,
    generator: np.random.Generator,
    shortfall: Floats | float = 1.0,
) -> Floats:
    """Stretch or shrink the points' numbers, so that each point costs a little under a limit."""
    is_number = np.array([move.spread is not None for move in problem.moves])
    costs = problem.costs(points)
    wanted = limit * (1 - 0.5 * shortfall * generator.random(len(points)) ** 2)
    wanted = np.maximum(wanted - costs[:, ~is_number].sum(axis=1), 0)
    factors = wanted / np.maximum(costs[:, is_number].sum(axis=1), 1e-300)
    stretched = problem.present + (points - problem.present) * factors[:, None]
    return _allowed(problem, np.where(is_number & (costs > 0), stretched, points))


def _allowed(problem: SearchProblem, points: Floats) -> Floats:
    """The nearest points that the moves allow."""
    columns = []
    for move, values in zip(problem.moves, points.T, strict=True):
        nearest = move.nearest(values)
        stays = np.abs(values - move.present) <= np.abs(values - nearest)
        is_listed = (nearest == values) | (move.spread is not None)
        columns.append(np.where(stays | ~is_listed, move.present, nearest))
    return np.column_stack(columns)


def _with(point: Floats, place: int, values: Floats) -> Floats:
    points = point[None].repeat(len(values), axis=0)
    points[:, place] = values
    return points


def _distinct(points: Floats) -> Floats:
    lines = np.ascontiguousarray(points).view(f"V{points[0].nbytes}")
    return points[np.sort(np.unique(lines, return_index=True)[1])]
