"""A cohort's exact counts and means, as a whole and by group."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from whyphi.cohorts.columns import codes, label, read_basis
from whyphi.cohorts.gaps import gap_between
from whyphi.cohorts.tally import Tally, tallies
from whyphi.schemas.cohorts import CohortSummary, Group, GroupGap
from whyphi.schemas.errors import did_you_mean, invalid_field
from whyphi.shapley.arrays import Integers

MOST_GROUPS = 2500

_MILLISECONDS = {"hour": 3_600_000, "day": 86_400_000}


def summarise(
    tables: Iterable[pa.Table], by: str | None = None, reference: str | None = None
) -> CohortSummary:
    """Summarise the rows of these tables. Only one table is in memory at a time."""
    whole = Tally()
    groups: dict[str | None, Tally] = defaultdict(Tally)
    for table in filter(len, tables):
        group_codes, keys = _groups(table, by) if by else (None, [None])
        present = [] if group_codes is None else np.unique(group_codes).tolist()
        if len(groups.keys() | {keys[code] for code in present}) > MOST_GROUPS:
            message = f"This makes over {MOST_GROUPS:,} groups. Narrow the cohort."
            raise invalid_field("by", message, code="too_many_groups")
        for code, tally in tallies(table, group_codes):
            whole.add(tally)
            if by:
                groups[keys[code]].add(tally)

    ungrouped = groups.pop(None, None)
    named = {key: groups[key] for key in sorted(k for k in groups if k is not None)}
    if by and "." in by:
        reference = _choose_reference(named, reference)
    described = {
        key: Group(
            **vars(tally.figures()),
            gap=None if reference is None or key == reference else _gap(named[reference], tally),
        )
        for key, tally in named.items()
    }
    return CohortSummary(
        **vars(whole.figures()),
        groups=described if by else None,
        ungrouped=ungrouped.figures() if ungrouped else None,
        reference=reference,
    )


def _groups(table: pa.Table, by: str) -> tuple[Integers, list[Any]]:
    """Each row's code, and each code's key. Rows that lack what `by` names have the key None."""
    if by in _MILLISECONDS:
        found, starts = codes(pa.chunked_array([table["time"].to_numpy() // _MILLISECONDS[by]]))
        unit, suffix = ("h", ":00:00Z") if by == "hour" else ("D", "")
        times = np.array(starts[:-1], f"datetime64[{unit}]")
        return found, [f"{time}{suffix}" for time in times]
    if by == "version":
        found, bases = codes(table["basis"])
        return found, [str(read_basis(basis).version) for basis in bases[:-1]]
    return codes(table["outcome"] if by == "outcome" else label(table, *by.split(".", 1)))


def _choose_reference(groups: dict[str, Tally], wanted: str | None) -> str | None:
    # Not the group with the best rate: choosing by outcome would bias every ratio.
    if wanted is None:
        return max(groups, key=lambda key: groups[key].count, default=None)
    if wanted not in groups:
        message = f"The cohort has no group {wanted!r}.{did_you_mean(wanted, groups)}"
        raise invalid_field("reference", message)
    return wanted


def _gap(reference: Tally, group: Tally) -> GroupGap:
    """Means are compared only if both groups have one basis, and the same."""
    if len(reference.parts.keys() | group.parts.keys()) > 1:
        return gap_between(reference, group, None)
    [before], [after] = reference.parts.values(), group.parts.values()
    return gap_between(reference, group, (before, after))
