"""The cheapest choice of candidates that lifts a score to a goal, by branch and bound.

The score is a forest's, plus a gain for each feature's candidate; a linear model has no trees.
Candidates are numbered through all features, and each feature's are ordered so that cost never
falls with distance from its present value. A *box* gives each feature a range of candidates, and
its *corner* is its cheapest point.

A box is bounded in two steps. Each tree's better leaves are credited to the moves that reach them,
which gives every candidate an upper bound on its gain. Reaching the goal with those gains is a
multiple-choice knapsack, whose Lagrangian dual bounds the cost from below.
"""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Indices, Integers
from whyphi.shapley.forest import LEAF, Forest, goes_left, has_categories
from whyphi.shapley.native.compiled import compiled

_UNORDERED = -1
_MAX_OPEN_BOXES = 4096
_MAX_DETOURS = 1 << 16  # in one tree


class Candidates(NamedTuple):
    start: Integers  # (features + 1,)
    present: Integers  # (features,); the candidate that changes nothing
    cost: Floats  # (candidates,)
    gain: Floats


class Columns(NamedTuple):
    """What the forest reads. A changeable column is `values[offset[column] + candidate]`."""

    row: Floats  # (columns,); as it is now
    feature: Integers  # (columns,); -1 if it can't change
    offset: Integers
    is_monotone: Flags  # over its feature's candidates
    values: Floats


class CandidateTrees(NamedTuple):
    """A forest with its splits restated on candidates, without the splits that can't change."""

    roots: Indices
    # (nodes, 4): the feature or LEAF, the cut, the child for candidates below it, and the other.
    # Where the cut is _UNORDERED, the children are the forest's left and right.
    splits: Indices
    best: Floats  # (nodes,); the greatest leaf under each


@compiled()
def restate(forest: Forest, weights: Floats, columns: Columns, start: Integers) -> CandidateTrees:
    """The trees of the score `forest.scores(row) @ weights`, without the forest's offset."""
    count = len(forest.left)
    splits, best = np.empty((count, 4), np.int32), np.empty(count)
    order, roots = np.empty(count, np.int32), forest.roots.copy()
    for tree in range(len(roots)):
        roots[tree] = order[0] = _skip_fixed(forest, columns, roots[tree])
        done, length = 0, 1
        while done < length:
            node = order[done]
            done += 1
            if forest.left[node] == LEAF:
                splits[node, 0], best[node] = LEAF, 0.0
                for slot in range(forest.value.shape[1]):
                    weight = weights[forest.first_output[tree] + slot]
                    best[node] += weight * forest.value[node, slot]
                continue
            column = forest.column[node]
            feature, offset = columns.feature[column], columns.offset[column]
            below = _skip_fixed(forest, columns, forest.left[node])
            above = _skip_fixed(forest, columns, forest.right[node])
            cut = _UNORDERED
            if columns.is_monotone[column] and not has_categories(forest, node):
                same, cut, threshold = start[feature], start[feature + 1], forest.threshold[node]
                starts_left = columns.values[offset + same] <= threshold
                while cut - same > 1:
                    middle = (same + cut) // 2
                    if (columns.values[offset + middle] <= threshold) == starts_left:
                        same = middle
                    else:
                        cut = middle
                if not starts_left:
                    below, above = above, below
            splits[node, 0], splits[node, 1] = feature, cut
            splits[node, 2] = order[length] = below
            splits[node, 3] = order[length + 1] = above
            length += 2
        for place in range(length - 1, -1, -1):
            node = order[place]
            if splits[node, 0] != LEAF:
                best[node] = max(best[splits[node, 2]], best[splits[node, 3]])
    return CandidateTrees(roots, splits, best)


@compiled(_nrt=False, forceinline=True)
def _skip_fixed(forest: Forest, columns: Columns, node: int) -> int:
    while forest.left[node] != LEAF and columns.feature[forest.column[node]] < 0:
        is_left = goes_left(forest, node, columns.row[forest.column[node]])
        node = forest.left[node] if is_left else forest.right[node]
    return node


class _Box(NamedTuple):
    low: Integers  # (features,)
    high: Integers  # inclusive
    corner: Integers


class _Detours(NamedTuple):
    """The places in one tree where a path leaves the corner's, each by moving one feature.

    Detour 0 is the corner's own path.
    """

    node: Integers  # where it leads
    parent: Integers  # the detour that it branches from
    feature: Integers
    candidate: Integers
    changes: Integers  # how many more features it changes than the corner, with its parents
    cost: Floats  # beyond the corner's, with its parents
    credit: Floats
    earlier: Integers  # the previous detour of the same feature that has credit
    latest: Integers  # (features,)


class _Knapsack(NamedTuple):
    """For each feature, the candidates that gain more than every nearer one on their side."""

    start: Integers  # (features + 1,)
    candidate: Integers
    gain: Floats
    cost: Floats
    pick: Integers  # (features,); an entry, or -1 for the corner
    profit: Floats  # (features,)


@compiled()
def cheapest(
    forest: Forest,
    columns: Columns,
    trees: CandidateTrees,
    candidates: Candidates,
    goal: float,
    max_changes: int,
    taken: Flags,
    limit: float,
    max_work: int,
) -> tuple[Integers, float, bool, int]:
    """Search for the cheapest point that reaches the goal and costs less than `limit`.

    It doesn't change all the features of any line of `taken`. Returns the point, its cost
    (`limit` if there is none), whether the search was complete, and the work that it did.
    """
    present, cost = candidates.present, candidates.cost
    n, size = len(present), len(cost)
    lows, highs = np.empty((2, min(size, _MAX_OPEN_BOXES) + 2, n), np.int64)
    lows[0], highs[0] = candidates.start[:-1], candidates.start[1:] - 1
    point, chosen, gains = present.copy(), present.copy(), np.zeros(size)
    ints, floats = np.zeros((6, _MAX_DETOURS), np.int64), np.empty((2, _MAX_DETOURS))
    detours = _Detours(
        ints[0], ints[1], ints[2], ints[3], ints[4], floats[0], floats[1], ints[5], present * 0
    )
    knapsack = _Knapsack(
        candidates.start.copy(),
        np.empty(size, np.int64),
        np.empty(size),
        np.empty(size),
        present.copy(),
        np.empty(n),
    )
    corner, n_open, work = present.copy(), 1, 0
    while n_open and work < max_work and n_open < len(lows):
        n_open -= 1
        box = _Box(lows[n_open], highs[n_open], corner)
        spent, spare = _narrow(candidates, box, max_changes, taken, limit)
        work += 4 * n + 20
        if spare < 0:
            continue
        need = goal
        for feature in range(n):
            need -= candidates.gain[corner[feature]]
            for candidate in range(box.low[feature], box.high[feature] + 1):
                gains[candidate] = 0.0
            work += box.high[feature] - box.low[feature]
        for root in trees.roots:
            leaf, count, steps = _explore(
                forest, columns, trees, candidates, box, root, limit - spent, spare, detours
            )
            if count > _MAX_DETOURS - 2:
                return point, limit, False, work
            need -= leaf
            work += steps + (_add_credits(detours, count, corner, gains) if count > 1 else 0)
        if need <= 0:
            point[:], limit = corner, spent
            continue
        _fill(knapsack, candidates, box, gains)
        least, price, rounds = _least_cost(knapsack, box, present, need, spare, chosen)
        work += rounds * (knapsack.start[n] + n) // 4
        if spent + least >= limit:
            continue
        _drop_unprofitable(box, cost, gains, knapsack.profit, price, limit - spent - least)
        feature, most = -1, 0.0
        for other in range(n):
            chosen[other] = min(max(chosen[other], box.low[other]), box.high[other])
            if chosen[other] != corner[other] and (feature < 0 or gains[chosen[other]] > most):
                feature, most = other, gains[chosen[other]]
        n_open += 1
        if feature < 0:  # everything that was chosen has been dropped, so look again
            continue
        # The far half goes on top, since it leads to a plan soonest.
        lows[n_open], highs[n_open] = box.low, box.high
        near, far = corner[feature], chosen[feature]
        if far > near:
            box.high[feature] = (near + far) // 2
            lows[n_open, feature] = box.high[feature] + 1
        else:
            box.low[feature] = (near + far + 1) // 2
            highs[n_open, feature] = box.low[feature] - 1
        n_open += 1
    return point, limit, n_open == 0, work


@compiled(_nrt=False)
def _narrow(
    candidates: Candidates, box: _Box, max_changes: int, taken: Flags, limit: float
) -> tuple[float, int]:
    """Set the corner, and cut off what the limits rule out.

    Returns the corner's cost and how many more features may change, which is negative if the
    corner itself is ruled out.
    """
    present, cost = candidates.present, candidates.cost
    low, high, corner = box
    spent, spare = 0.0, max_changes
    for feature in range(len(present)):
        corner[feature] = min(max(present[feature], low[feature]), high[feature])
        spent += cost[corner[feature]]
        spare -= corner[feature] != present[feature]
    for line in range(len(taken)):
        unchanged, last = 0, 0
        for feature in range(len(present)):
            if taken[line, feature] and corner[feature] == present[feature]:
                unchanged, last = unchanged + 1, feature
        if unchanged == 0:
            return spent, -1
        if unchanged == 1:
            low[last] = high[last] = present[last]
    if spent >= limit:
        return spent, -1
    for feature in range(len(present)):
        here = corner[feature]
        if spare == 0 and here == present[feature]:
            low[feature] = high[feature] = here
        while cost[low[feature]] - cost[here] >= limit - spent:
            low[feature] += 1
        while cost[high[feature]] - cost[here] >= limit - spent:
            high[feature] -= 1
    return spent, spare


@compiled(_nrt=False, forceinline=True)
def _explore(
    forest: Forest,
    columns: Columns,
    trees: CandidateTrees,
    candidates: Candidates,
    box: _Box,
    root: int,
    allowance: float,
    spare: int,
    detours: _Detours,
) -> tuple[float, int, int]:
    """Visit the leaves of a tree that are within reach and better than the corner's.

    Credit goes to the detours on the way to each, until together they have as much as the leaf
    gains. Returns the corner's leaf, the number of detours and the work done.
    """
    splits, best, cost = trees.splits, trees.best, candidates.cost
    detours.node[0], detours.cost[0] = root, 0.0
    own, count, current, work = -np.inf, 1, -1, 0
    while current + 1 < count:
        current += 1
        node = detours.node[current]
        if best[node] <= own:
            continue
        while splits[node, 0] != LEAF and best[node] > own:
            work += 1
            feature, cut = splits[node, 0], splits[node, 1]
            mover = current
            while mover and detours.feature[mover] != feature:
                mover = detours.parent[mover]
            corner = box.corner[feature]
            here = detours.candidate[mover] if mover else corner
            if cut != _UNORDERED:
                side = 1 if here >= cut else 0
                up, down = (-1, cut - 1) if side else (cut, -1)
            else:
                side, up, down, steps = _scan(forest, columns, node, here, box, feature)
                work += steps
            other, node = splits[node, 3 - side], splits[node, 2 + side]
            if best[other] <= own:
                continue
            for there in (up, down):
                if there < box.low[feature] or there > box.high[feature]:
                    continue
                if (there - here) * (here - corner) < 0:  # a move never turns back
                    continue
                extra = detours.cost[current] + cost[there] - cost[here]
                changes = detours.changes[current] + (here == candidates.present[feature])
                if extra < allowance and changes <= spare and count < _MAX_DETOURS:
                    detours.node[count], detours.parent[count] = other, current
                    detours.feature[count], detours.candidate[count] = feature, there
                    detours.changes[count], detours.cost[count] = changes, extra
                    detours.credit[count] = 0.0
                    count += 1
                    work += 1
        if current == 0:
            own = best[node]
        elif best[node] > own:
            work += _credit(detours, current, best[node] - own)
    return own, count, work


@compiled(_nrt=False)
def _scan(
    forest: Forest, columns: Columns, node: int, here: int, box: _Box, feature: int
) -> tuple[int, int, int, int]:
    """The side that a candidate takes, the next candidates up and down that don't, and the work."""
    values, offset = columns.values, columns.offset[forest.column[node]]
    is_left = goes_left(forest, node, values[offset + here])
    up, down = here + 1, here - 1
    while up <= box.high[feature] and goes_left(forest, node, values[offset + up]) == is_left:
        up += 1
    while down >= box.low[feature] and goes_left(forest, node, values[offset + down]) == is_left:
        down -= 1
    return 0 if is_left else 1, up, down, (up - down) // 2


@compiled(_nrt=False, forceinline=True)
def _credit(detours: _Detours, last: int, gain: float) -> int:
    """Share out what the detours on a path lack of its leaf's gain, in proportion to their cost."""
    total, work, detour = 0.0, 1, last
    while detour:
        if not _is_overtaken(detours, detour, last):
            gain -= detours.credit[detour]
            total += _weight(detours, detour)
        detour, work = detours.parent[detour], work + 1
    detour = last
    while detour and gain > 0:
        if not _is_overtaken(detours, detour, last):
            detours.credit[detour] += gain * _weight(detours, detour) / total
        detour = detours.parent[detour]
    return work


@compiled(_nrt=False, forceinline=True)
def _weight(detours: _Detours, detour: int) -> float:
    return float(detours.cost[detour] - detours.cost[detours.parent[detour]] + 1e-9)


@compiled(_nrt=False, forceinline=True)
def _is_overtaken(detours: _Detours, detour: int, last: int) -> bool:
    """Whether a later detour on the path moves the same feature further."""
    while last != detour and detours.feature[last] != detours.feature[detour]:
        last = detours.parent[last]
    return last != detour


@compiled(_nrt=False, forceinline=True)
def _add_credits(detours: _Detours, count: int, corner: Integers, gains: Floats) -> int:
    """Add to each detour's candidate what its credit exceeds that of nearer ones in the tree."""
    work = 0
    for detour in range(1, count):
        if detours.credit[detour] > 0:
            feature = detours.feature[detour]
            detours.earlier[detour], detours.latest[feature] = detours.latest[feature], detour
    for detour in range(1, count):
        if detours.credit[detour] > 0:
            feature, there = detours.feature[detour], detours.candidate[detour]
            nearer, other = 0.0, detours.latest[feature]
            while other:
                at = detours.candidate[other]
                if (at - corner[feature]) * (there - at) > 0 or (at == there and other < detour):
                    nearer = max(nearer, detours.credit[other])
                other, work = detours.earlier[other], work + 1
            gains[there] += max(detours.credit[detour] - nearer, 0.0)
    for detour in range(1, count):
        detours.latest[detours.feature[detour]] = 0
    return work // 2


@compiled(_nrt=False)
def _fill(knapsack: _Knapsack, candidates: Candidates, box: _Box, gains: Floats) -> None:
    """Turn the trees' credits in `gains` into each candidate's whole gain over the corner."""
    count = 0
    for feature in range(len(box.corner)):
        knapsack.start[feature], corner = count, box.corner[feature]
        for way, end in ((-1, box.low[feature]), (1, box.high[feature])):
            credit = most = 0.0
            for candidate in range(corner + way, end + way, way):
                credit += gains[candidate]
                gains[candidate] = credit + candidates.gain[candidate] - candidates.gain[corner]
                if gains[candidate] > most:
                    most = knapsack.gain[count] = gains[candidate]
                    knapsack.cost[count] = candidates.cost[candidate] - candidates.cost[corner]
                    knapsack.candidate[count] = candidate
                    count += 1
    knapsack.start[len(box.corner)] = count


@compiled(_nrt=False)
def _least_cost(
    knapsack: _Knapsack, box: _Box, present: Integers, need: float, spare: int, chosen: Integers
) -> tuple[float, float, int]:
    """A lower bound on the cost of gaining `need`, the price of gain that proves it, and rounds.

    `chosen` becomes a cheap choice that gains enough. The price is found by cutting planes, between
    one choice that gains too little and one that gains enough.
    """
    short_gain = short_cost = ample_gain = ample_cost = price = least = 0.0
    for rounds in range(1, 30):
        if rounds == 1:
            gain, cost = _most_profitable(knapsack, box, present, spare, 1.0, 0.0)
            if gain < need:
                return np.inf, 0.0, rounds
        else:
            price = max(ample_cost - short_cost, 0.0) / (ample_gain - short_gain)
            gain, cost = _most_profitable(knapsack, box, present, spare, price, 1.0)
            least = cost + price * (need - gain)
            if least >= (short_cost + price * (need - short_gain)) * (1 - 1e-12):
                break
        if gain < need:
            short_gain, short_cost = gain, cost
            continue
        ample_gain, ample_cost = gain, cost
        for feature in range(len(chosen)):
            pick = knapsack.pick[feature]
            chosen[feature] = box.corner[feature] if pick < 0 else knapsack.candidate[pick]
    return least, price, rounds


@compiled(_nrt=False)
def _most_profitable(
    knapsack: _Knapsack, box: _Box, present: Integers, spare: int, price: float, charge: float
) -> tuple[float, float]:
    """The gain and cost of the choice with the most `price * gain - charge * cost`."""
    pick, profit = knapsack.pick, knapsack.profit
    for feature in range(len(pick)):
        best, most = -1, 0.0
        for entry in range(knapsack.start[feature], knapsack.start[feature + 1]):
            value = price * knapsack.gain[entry] - charge * knapsack.cost[entry]
            if value > most:
                best, most = entry, value
        pick[feature], profit[feature] = best, most
        spare -= best >= 0 and box.corner[feature] == present[feature]
    for _ in range(-spare):
        worst = -1
        for feature in range(len(pick)):
            is_new = pick[feature] >= 0 and box.corner[feature] == present[feature]
            if is_new and (worst < 0 or profit[feature] < profit[worst]):
                worst = feature
        pick[worst] = -1
    gain = cost = 0.0
    for entry in pick:
        if entry >= 0:
            gain, cost = gain + knapsack.gain[entry], cost + knapsack.cost[entry]
    return gain, cost


@compiled(_nrt=False)
def _drop_unprofitable(
    box: _Box, cost: Floats, gains: Floats, profit: Floats, price: float, slack: float
) -> None:
    """Cut off the outer candidates that would raise the bound by `slack` or more."""
    for feature in range(len(profit)):
        corner = box.corner[feature]
        floor = profit[feature] - slack - cost[corner]
        for ends, inwards in ((box.low, 1), (box.high, -1)):
            end = ends[feature]
            while end != corner and price * gains[end] - cost[end] <= floor:
                end += inwards
            ends[feature] = end
