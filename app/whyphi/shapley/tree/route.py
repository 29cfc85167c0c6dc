"""Deep trees as a list of steps, which take rows through every node and keep their patterns."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley.arrays import Floats, Indices, Integers
from whyphi.shapley.forest import LEAF
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.tree.layout import Layout
from whyphi.shapley.tree.leaf import MAX_SLOTS, Masks

# The fields of a layout's node that a row needs.
_STEP = np.dtype(
    [
        ("split", np.int32),
        ("family", np.uint32),
        ("player", np.uint32),
        ("n_patterns", np.uint32),  # that are kept for this leaf
        ("slot", np.int8),  # LEAF at a leaf, and MAX_SLOTS for all that a pattern has no bit for
        ("width", np.uint8),  # of a leaf; 0 if it is worth 0 or has over MAX_SLOTS players
        ("level", np.uint8),
        ("first_is_left", np.bool_),
    ],
    align=True,
)


class Route(NamedTuple):
    steps: NDArray[Any]
    tree_start: Integers  # (trees + 1,)


def find_route(layout: Layout, trees: Integers) -> tuple[Route, Floats]:
    """The route through these trees, and the value of each step."""
    nodes = layout.nodes[layout.nodes_of(trees)]
    steps = np.zeros(len(nodes), _STEP)
    for name in ("split", "family", "player", "level", "first_is_left"):
        steps[name] = nodes[name]
    is_leaf = nodes["second"] == LEAF
    steps["slot"] = np.where(is_leaf, LEAF, np.minimum(nodes["slot"], MAX_SLOTS))
    steps["width"] = np.where(is_leaf & (nodes["widest"] <= MAX_SLOTS), nodes["widest"], 0)
    tree_start = np.append(0, np.cumsum(np.diff(layout.tree_start)[trees]))
    return Route(steps, tree_start), nodes["value"].copy()


@compiled(_nrt=False)
def branch(step: Any, ranks: Indices, masks: Masks) -> None:
    """Replace the patterns at a node by those at its second child, and its first's above them."""
    own, above, rank = masks[step.level], masks[step.level + 1], ranks[step.family]
    split, bit = step.split, np.uint32(1 << step.slot)
    if_right = bit if step.first_is_left else np.uint32(0)
    for row in range(len(own)):
        failed = if_right ^ (bit if rank[row] <= split else np.uint32(0))
        above[row] = own[row] | failed
        own[row] |= failed ^ bit
