"""What the printable document about a model says."""

from contextlib import suppress
from typing import NamedTuple

from whyphi.records import acts
from whyphi.registry.resolve import find_version
from whyphi.schemas.audit import Act, ModelDescription
from whyphi.schemas.errors import InvalidInput, TooLarge, Unavailable
from whyphi.schemas.importance import ImportanceQuery, ModelImportance
from whyphi.schemas.keys import Caller
from whyphi.schemas.registry import ModelVersion, RegisteredModel
from whyphi.service.core import Service, use_case
from whyphi.service.models.importance import get_importance
from whyphi.service.models.registry import read_model

_DESCRIBED = "model.described"


class ModelDocument(NamedTuple):
    model: RegisteredModel
    version: ModelVersion  # the one that is described in full
    description: ModelDescription | None
    importance: ModelImportance | None  # None if it can't be measured
    changes: list[Act]  # oldest first


@use_case("administer")
def describe_model(
    service: Service, caller: Caller, name: str, description: ModelDescription
) -> None:
    """The description is kept as an act, so that the chain seals it and its history."""
    read_model(service, caller, name)
    with service.database.write() as connection:
        acts.record_act(connection, caller, _DESCRIBED, name, **description.model_dump())


async def get_document(service: Service, caller: Caller, name: str, wanted: str) -> ModelDocument:
    document = await _read(service, caller, name, wanted)
    with suppress(InvalidInput, TooLarge, Unavailable):
        number = str(document.version.version)
        importance = await get_importance(service, caller, name, number, ImportanceQuery())
        return document._replace(importance=importance)
    return document


@use_case("audit")
def _read(service: Service, caller: Caller, name: str, wanted: str) -> ModelDocument:
    model = read_model(service, caller, name)
    with service.database.read() as connection:
        changes = acts.changes_to(connection, name)
    described = [act.details for act in changes if act.action == _DESCRIBED]
    description = ModelDescription(**described[-1]) if described else None
    return ModelDocument(model, find_version(model, wanted), description, None, changes)
