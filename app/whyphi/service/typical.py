"""A background's typical values, and whether they would give one of its rows away."""

from threading import Lock
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from whyphi.explain.background import Background
from whyphi.explain.typical import is_anonymous
from whyphi.schemas.base import Cell
from whyphi.schemas.keys import Caller
from whyphi.schemas.registry import VersionFacts
from whyphi.service.core import Service, require_model, use_case
from whyphi.store.blobs import get_blob
from whyphi.tables.parser import RowParser


class Typical(NamedTuple):
    """By feature."""

    everything: dict[str, Cell]  # for those who may see background rows
    anonymous: dict[str, Cell]  # for anyone; may be empty


@use_case("read")
def anonymous_values(
    service: Service, caller: Caller, version: VersionFacts, background_sha256: str
) -> dict[str, Cell]:
    require_model(caller, version.name)
    return registered_typical(service, version, background_sha256).anonymous


@cached(LRUCache(256), key=lambda _, version, sha256: (version.package_sha256, sha256), lock=Lock())
def registered_typical(service: Service, version: VersionFacts, sha256: str) -> Typical:
    """Never loads the model."""
    if loaded := service.cache.peek(version, sha256):
        return typical_of(version, loaded.engine.background)
    return typical_of(version, Background.from_bytes(get_blob(service.database, sha256)))


def typical_of(version: VersionFacts, background: Background) -> Typical:
    features, values = version.features, background.rows.values
    everything = {f.name: cell for f, cell in zip(features, background.typical, strict=True)}
    places = [place for place, feature in enumerate(features) if is_anonymous(background, feature)]
    parser = RowParser(features, background.rows.unseen)
    [middle] = parser.parse([everything]).rows.values
    # A mean or a median is its own typical row, and nobody's.
    alike = np.arange(len(values) if len(values) > 1 else 0)
    for place in places:
        column = values[alike, place]
        alike = alike[np.isnan(column) if np.isnan(middle[place]) else column == middle[place]]
    names = [] if len(alike) else [features[place].name for place in places]
    return Typical(everything, {name: everything[name] for name in names})
