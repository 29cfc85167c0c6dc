"""Reading the registry from the store."""

from collections import defaultdict

import orjson
from sqlalchemy import Connection, select

from whyphi.schemas.decisions import DecisionRevision
from whyphi.schemas.errors import NotFound, did_you_mean
from whyphi.schemas.registry import (
    CatalogueRevision,
    ModelListing,
    ModelVersion,
    RegisteredBackground,
    RegisteredModel,
)
from whyphi.store.tables import aliases, backgrounds, catalogues, decision_rules, models, versions


def list_models(connection: Connection) -> list[ModelListing]:
    numbers, aliased = defaultdict(list), defaultdict[str, dict[str, int]](dict)
    for name, number in connection.execute(select(versions.c.model, versions.c.version)):
        numbers[name].append(number)
    for name, alias, number in connection.execute(select(aliases).order_by(aliases.c.alias)):
        aliased[name][alias] = number
    return [
        ModelListing(name=name, aliases=aliased[name], versions=sorted(numbers[name]))
        for name in sorted(numbers)
    ]


def read_model(
    connection: Connection, name: str, *, suggest: bool = True, with_rules: bool = True
) -> RegisteredModel:
    """Read a model with its versions and aliases, or raise `NotFound`.

    `suggest` lets the error name another model, which not every caller may know of. Without
    `with_rules` it leaves out decision rules, and so reads only tables that every store has.
    """
    model = connection.execute(select(models).where(models.c.name == name)).first()
    if model is None:
        hint = did_you_mean(name, connection.scalars(select(models.c.name))) if suggest else ""
        raise NotFound(f"There is no model {name!r}.{hint}", code="model_not_found")
    # Read in this order, a version committed meanwhile is either whole or absent.
    aliased = {
        row.alias: row.version
        for row in connection.execute(select(aliases).filter_by(model=name).order_by("alias"))
    }
    stored = connection.execute(select(versions).filter_by(model=name).order_by("version")).all()
    backgrounds_of = defaultdict(list)
    for row in connection.execute(select(backgrounds).filter_by(model=name).order_by("position")):
        backgrounds_of[row.version].append(RegisteredBackground.model_validate_json(row.background))
    latest_catalogue = {
        row.version: row.catalogue
        for row in connection.execute(select(catalogues).filter_by(model=name).order_by("revision"))
    }
    rules = select(decision_rules).filter_by(model=name).order_by("revision")
    latest_rule = {row.version: row.rule for row in connection.execute(rules)} if with_rules else {}
    return RegisteredModel(
        name=name,
        aliases=aliased,
        retention_days=model.retention_days,
        versions=[
            ModelVersion(
                **orjson.loads(row.facts),
                aliases=[alias for alias, number in aliased.items() if number == row.version],
                retired_at=row.retired_at,
                explainers=backgrounds_of[row.version][0].explainers,
                backgrounds=backgrounds_of[row.version],
                reasons=orjson.loads(latest_catalogue.get(row.version, "null")),
                decision=orjson.loads(latest_rule.get(row.version, "null")),
            )
            for row in stored
        ],
    )


def read_catalogue(
    connection: Connection, name: str, version: int, revision: int
) -> CatalogueRevision:
    stored = connection.scalar(
        select(catalogues.c.catalogue).filter_by(model=name, version=version, revision=revision)
    )
    if stored is None:
        raise NotFound(f"Version {version} of {name!r} has no reason catalogue {revision}.")
    return CatalogueRevision.model_validate_json(stored)


def read_rule(connection: Connection, name: str, version: int, revision: int) -> DecisionRevision:
    stored = connection.scalar(
        select(decision_rules.c.rule).filter_by(model=name, version=version, revision=revision)
    )
    if stored is None:
        raise NotFound(f"Version {version} of {name!r} has no decision rule {revision}.")
    return DecisionRevision.model_validate_json(stored)
