"""Changes to the registry. Each runs inside its caller's write transaction."""

from hashlib import sha256

import orjson
from sqlalchemy import Connection, delete, func, insert, select, update

from whyphi.registry.reading import read_model
from whyphi.registry.resolve import find_live_version, find_version
from whyphi.schemas.decisions import DecisionRevision, DecisionRule, RuleSource
from whyphi.schemas.errors import Conflict, NotFound, invalid_field
from whyphi.schemas.registry import (
    AliasRequest,
    CatalogueRevision,
    ModelVersion,
    RegisteredBackground,
    VersionFacts,
)
from whyphi.schemas.specs import ReasonCatalogue
from whyphi.store.ids import now
from whyphi.store.tables import aliases, backgrounds, catalogues, decision_rules, models, versions

DEFAULT_ALIAS = "default"


def add_version(
    connection: Connection, facts: VersionFacts, background: RegisteredBackground
) -> int:
    """Store a version under the next number, whatever `facts` says, and return that number."""
    name = facts.name
    latest = connection.scalar(select(func.max(versions.c.version)).where(versions.c.model == name))
    number: int = (latest or 0) + 1
    if number == 1:
        connection.execute(insert(models).values(name=name))
        connection.execute(insert(aliases).values(model=name, alias=DEFAULT_ALIAS, version=1))
    numbered = facts.model_copy(update={"version": number}).model_dump_json()
    connection.execute(insert(versions).values(model=name, version=number, facts=numbered))
    _insert_background(connection, name, number, 0, background)
    return number


def add_background(
    connection: Connection, name: str, number: int, background: RegisteredBackground
) -> None:
    version = find_live_version(read_model(connection, name), str(number))
    refuse_taken_name(version, background.name)
    _insert_background(connection, name, number, len(version.backgrounds), background)


def refuse_taken_name(version: ModelVersion, background: str) -> None:
    if any(other.name == background for other in version.backgrounds):
        raise Conflict(
            f"This version already has a background {background!r}, and a background never "
            "changes. Give the new one another `name`.",
            code="background_exists",
        )


def _insert_background(
    connection: Connection, name: str, number: int, position: int, background: RegisteredBackground
) -> None:
    connection.execute(
        insert(backgrounds).values(
            model=name, version=number, position=position, background=background.model_dump_json()
        )
    )


def add_catalogue(
    connection: Connection, name: str, number: int, catalogue: ReasonCatalogue
) -> CatalogueRevision:
    current = find_live_version(read_model(connection, name), str(number)).reasons
    revision = CatalogueRevision(
        revision=1 if current is None else current.revision + 1,
        sha256=content_hash(catalogue),
        catalogue=catalogue,
    )
    connection.execute(
        insert(catalogues).values(
            model=name,
            version=number,
            revision=revision.revision,
            catalogue=revision.model_dump_json(),
        )
    )
    return revision


def add_rule(
    connection: Connection, name: str, number: int, rule: DecisionRule, source: RuleSource
) -> DecisionRevision:
    current = find_live_version(read_model(connection, name), str(number)).decision
    revision = DecisionRevision(
        revision=1 if current is None else current.revision + 1,
        sha256=content_hash(rule),
        rule=rule,
        source=source,
    )
    connection.execute(
        insert(decision_rules).values(
            model=name, version=number, revision=revision.revision, rule=revision.model_dump_json()
        )
    )
    return revision


def content_hash(content: ReasonCatalogue | DecisionRule) -> str:
    """Keys that are None are left out, so that a new optional key changes no stored hash."""
    stated = content.model_dump(exclude_none=True)
    return sha256(orjson.dumps(stated, option=orjson.OPT_SORT_KEYS)).hexdigest()


def set_alias(connection: Connection, name: str, alias: str, move: AliasRequest) -> None:
    if alias.isdecimal():
        raise invalid_field("alias", "An alias of digits alone would be taken for a version.")
    model, number = read_model(connection, name), move.version
    version = find_live_version(model, str(number))
    served = find_version(model, alias) if alias in model.aliases else version
    if served.reasons and not (version.reasons or move.drop_reasons):
        raise Conflict(
            f"The alias {alias!r} serves reasons from a catalogue, and version {number} has none, "
            "so its callers would get uncoded reasons that push either way. PUT a catalogue to "
            f"/models/{name}/versions/{number}/reasons first, or set `drop_reasons` "
            "(--drop-reasons on the command line).",
            code="catalogue_would_be_lost",
        )
    if served.decision and not (version.decision or move.drop_decision):
        raise Conflict(
            f"The alias {alias!r} gives outcomes by a decision rule, and version {number} has "
            f"none. PUT a rule to /models/{name}/versions/{number}/decision first, or set "
            "`drop_decision` (--drop-decision on the command line).",
            code="decision_would_be_lost",
        )
    connection.execute(delete(aliases).filter_by(model=name, alias=alias))
    connection.execute(insert(aliases).values(model=name, alias=alias, version=number))


def remove_alias(connection: Connection, name: str, alias: str) -> None:
    if not connection.execute(delete(aliases).filter_by(model=name, alias=alias)).rowcount:
        raise NotFound(f"{name!r} has no alias {alias!r}.", code="version_not_found")


def retire(connection: Connection, name: str, wanted: str) -> int:
    version = find_version(read_model(connection, name), wanted)
    if version.aliases:
        raise Conflict(
            f"Version {version.version} is in use as {', '.join(map(repr, version.aliases))}. "
            "Move or delete each alias first.",
            code="version_has_alias",
        )
    live = update(versions).filter_by(model=name, version=version.version, retired_at=None)
    connection.execute(live.values(retired_at=now()))
    return version.version


def set_retention(connection: Connection, name: str, days: int | None) -> None:
    read_model(connection, name)
    connection.execute(update(models).filter_by(name=name).values(retention_days=days))
