"""Reading the registry, and the changes to it that need no upload."""

from typing import NamedTuple

from whyphi.explain.background.rows import Background
from whyphi.records.acts import record_act
from whyphi.registry import changing, reading
from whyphi.registry.resolve import find_version
from whyphi.schemas.base import Cell
from whyphi.schemas.keys import Caller
from whyphi.schemas.registry import (
    AliasRequest,
    ModelList,
    ModelVersion,
    RegisteredModel,
    VersionFacts,
)
from whyphi.schemas.signature import Feature
from whyphi.service.core import Service, use_case
from whyphi.store.blobs import get_blob


def read_model(service: Service, caller: Caller, name: str) -> RegisteredModel:
    """Read a model from the store, and remember it for the requests that follow."""

    def read() -> RegisteredModel:
        with service.database.read() as connection:
            return reading.read_model(connection, name, suggest=caller.models is None)

    caller.require_model(name)
    return service.memory.learn(("model", name), read)


get_model = use_case("read")(read_model)


@use_case("read")
def list_models(service: Service, caller: Caller) -> ModelList:
    with service.database.read() as connection:
        listed = reading.list_models(connection)
    return ModelList(items=[model for model in listed if caller.reaches(model.name)])


@use_case("read")
def get_version(service: Service, caller: Caller, name: str, version: str) -> ModelVersion:
    return find_version(read_model(service, caller, name), version)


@use_case("administer")
def set_alias(
    service: Service, caller: Caller, name: str, alias: str, move: AliasRequest
) -> RegisteredModel:
    caller.require_model(name)
    with service.changing() as connection:
        changing.set_alias(connection, name, alias, move)
        details = move.model_dump(exclude_defaults=True)
        record_act(connection, caller, "alias.set", name, alias=alias, **details)
    return read_model(service, caller, name)


@use_case("administer")
def remove_alias(service: Service, caller: Caller, name: str, alias: str) -> None:
    caller.require_model(name)
    with service.changing() as connection:
        changing.remove_alias(connection, name, alias)
        record_act(connection, caller, "alias.removed", name, alias=alias)


@use_case("administer")
def retire_version(service: Service, caller: Caller, name: str, version: str) -> None:
    caller.require_model(name)
    with service.changing() as connection:
        number = changing.retire(connection, name, version)
        record_act(connection, caller, "version.retired", name, version=number)


@use_case("administer")
def set_retention(service: Service, caller: Caller, name: str, days: int | None) -> RegisteredModel:
    caller.require_model(name)
    with service.changing() as connection:
        changing.set_retention(connection, name, days)
        record_act(connection, caller, "retention.set", name, days=days)
    return read_model(service, caller, name)


class Typical(NamedTuple):
    """A background's typical value of each feature, for pages and reports."""

    everything: dict[str, Cell]  # for those who may see background rows
    anonymous: dict[str, Cell]  # for anyone; may be empty


@use_case("read")
def anonymous_values(
    service: Service, caller: Caller, version: VersionFacts, background_sha256: str
) -> dict[str, Cell]:
    caller.require_model(version.name)
    return registered_typical(service, version, background_sha256).anonymous


def registered_typical(service: Service, version: VersionFacts, sha256: str) -> Typical:
    """The typical values of the background with this hash. It never loads the model."""

    def read() -> Typical:
        if loaded := service.cache.peek(version, sha256):
            return typical_of(version, loaded.engine.background)
        return typical_of(version, Background.from_bytes(get_blob(service.database, sha256)))

    key = "typical", version.package_sha256, sha256
    return service.memory.recall(key) or service.memory.learn(key, read)


def engineered_typical(
    service: Service, version: VersionFacts, background: str | Background
) -> Typical:
    """The typical values of the engineered columns, which only the model can make."""
    if isinstance(background, str):
        engine = service.cache.get(version, background).engine
    else:
        engine = service.cache.engine(version, background, tables=False)
    return _typical(version.engineered, engine.explained_background)


def typical_of(version: VersionFacts, background: Background) -> Typical:
    return _typical(version.features, background)


def _typical(features: list[Feature], background: Background) -> Typical:
    names = [feature.name for feature in features]
    everything = dict(zip(names, background.typical, strict=True))
    return Typical(everything, background.anonymous_typical(features))
