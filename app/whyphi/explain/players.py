"""A player is a raw feature, or a declared group of them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from whyphi.schemas.errors import did_you_mean, invalid_field
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Integers


class Players(NamedTuple):
    names: tuple[str, ...]  # in the order of each one's first feature
    of_feature: Integers


def form_players(features: Sequence[Feature], groups: Mapping[str, Sequence[str]]) -> Players:
    known = dict.fromkeys(feature.name for feature in features)
    group_of: dict[str, str] = {}
    for group, members in groups.items():
        field = f"groups.{group}"
        if isinstance(members, str) or not members:
            raise invalid_field(field, "A group is a list of at least one feature.")
        if group in known and group not in members:
            raise invalid_field(field, "A feature outside this group has the same name.")
        for member in members:
            if member not in known:
                hint = did_you_mean(member, known)
                raise invalid_field(field, f"The model has no feature {member!r}.{hint}")
            if member in group_of:
                raise invalid_field(field, f"{member!r} is already in {group_of[member]!r}.")
            group_of[member] = group
    position: dict[str, int] = {}
    of_feature = [position.setdefault(group_of.get(name, name), len(position)) for name in known]
    return Players(tuple(position), np.array(of_feature, dtype=np.int64))
