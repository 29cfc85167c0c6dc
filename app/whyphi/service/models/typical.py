"""A background's typical values, for pages and reports."""

from threading import Lock
from typing import NamedTuple

from cachetools import LRUCache, cached

from whyphi.explain.background.rows import Background
from whyphi.schemas.base import Cell
from whyphi.schemas.keys import Caller
from whyphi.schemas.registry import VersionFacts
from whyphi.service.core import Service, use_case
from whyphi.store.blobs import get_blob


class Typical(NamedTuple):
    """By feature."""

    everything: dict[str, Cell]  # for those who may see background rows
    anonymous: dict[str, Cell]  # for anyone; may be empty


@use_case("read")
def anonymous_values(
    service: Service, caller: Caller, version: VersionFacts, background_sha256: str
) -> dict[str, Cell]:
    caller.require_model(version.name)
    return registered_typical(service, version, background_sha256).anonymous


@cached(LRUCache(256), key=lambda _, version, sha256: (version.package_sha256, sha256), lock=Lock())
def registered_typical(service: Service, version: VersionFacts, sha256: str) -> Typical:
    """Never loads the model."""
    if loaded := service.cache.peek(version, sha256):
        return typical_of(version, loaded.engine.background)
    return typical_of(version, Background.from_bytes(get_blob(service.database, sha256)))


def typical_of(version: VersionFacts, background: Background) -> Typical:
    names = [feature.name for feature in version.features]
    everything = dict(zip(names, background.typical, strict=True))
    return Typical(everything, background.anonymous_typical(version.features))
