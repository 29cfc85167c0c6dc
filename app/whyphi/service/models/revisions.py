"""The two parts of a version that can be revised: its reason catalogue and its decision rule.

Both say which outcome is adverse, and they are never allowed to disagree.
"""

from collections.abc import Iterator

from sqlalchemy import Connection

from whyphi.explain.decision import agree, check_rule, with_model_threshold
from whyphi.explain.engine import Engine
from whyphi.explain.reasons import check_catalogue
from whyphi.records.acts import record_act
from whyphi.registry import changing, reading
from whyphi.registry.resolve import find_live_version
from whyphi.schemas.base import Notice
from whyphi.schemas.decisions import DecisionRevision, DecisionRule, RuleSource
from whyphi.schemas.errors import InvalidInput, invalid_field
from whyphi.schemas.keys import Caller
from whyphi.schemas.registry import CatalogueRevision, ModelVersion, RegisteredModel
from whyphi.schemas.specs import ModelSpec, ReasonCatalogue
from whyphi.service.core import Service, use_case
from whyphi.service.models.registry import read_model


@use_case("administer", "loading")
def revise_reasons(
    service: Service, caller: Caller, name: str, wanted: str, catalogue: ReasonCatalogue
) -> CatalogueRevision:
    number, engine = _load(service, caller, name, wanted)
    check_catalogue(catalogue, engine.signature, engine.players)
    with service.changing() as connection:
        current = _current(connection, name, number).decision
        if current and current.source == "model":
            # The model's threshold holds whichever class is adverse, so such a rule follows.
            if not agree(current.rule, catalogue, engine.signature):
                turned = current.rule.model_copy(update={"adverse_class": catalogue.adverse_class})
                rule = with_model_threshold(turned, engine.model)
                _add_rule(connection, caller, name, number, rule, "model")
        elif current:
            _require_agreement(current.rule, catalogue, engine, "reasons")
        revised = changing.add_catalogue(connection, name, number, catalogue)
        details = revised.model_dump(include={"revision", "sha256"})
        record_act(connection, caller, "reasons.revised", name, version=number, **details)
    return revised


@use_case("administer", "loading")
def revise_decision(
    service: Service, caller: Caller, name: str, wanted: str, stated: DecisionRule
) -> DecisionRevision:
    number, engine = _load(service, caller, name, wanted)
    with service.changing() as connection:
        rule, source = _complete(stated, _current(connection, name, number).catalogue, engine)
        return _add_rule(connection, caller, name, number, rule, source)


def check_spec(spec: ModelSpec, engine: Engine) -> None:
    """Refuse a new version's catalogue or rule before anything is stored."""
    if spec.reasons is not None:
        check_catalogue(spec.reasons, engine.signature, engine.players)
    if spec.decision is not None:
        _complete(spec.decision, spec.reasons, engine)


def add_first_revisions(
    connection: Connection, spec: ModelSpec, number: int, engine: Engine
) -> tuple[dict[str, str | None], list[Notice]]:
    """Store a new version's catalogue and rule, whether stated, read from it or inherited.

    Returns their hashes, and what the owner should know.
    """
    model = reading.read_model(connection, spec.name)
    catalogue, notices = spec.reasons, list[Notice]()
    if catalogue is None:
        catalogue, notices = _inherit_catalogue(model, spec.decision, engine)
    hashes: dict[str, str | None] = {"catalogue_sha256": None, "decision_sha256": None}
    if catalogue is not None:
        added = changing.add_catalogue(connection, spec.name, number, catalogue)
        hashes["catalogue_sha256"] = added.sha256
    rule: DecisionRule | None
    source: RuleSource
    if spec.decision is not None:
        rule, source = _complete(spec.decision, catalogue, engine)
    else:
        rule, notice = _inherit_rule(model, catalogue, engine)
        source = "inherited" if engine.signature.threshold is None else "model"
        if source == "model":
            rule, notice = _read_rule(rule, catalogue, engine)
        notices += [notice] if notice else []
    if rule is not None:
        stored = changing.add_rule(connection, spec.name, number, rule, source)
        hashes["decision_sha256"] = stored.sha256
    return hashes, notices


def _load(service: Service, caller: Caller, name: str, wanted: str) -> tuple[int, Engine]:
    version = find_live_version(read_model(service, caller, name), wanted)
    return version.version, service.cache.get(version, version.backgrounds[0].sha256).engine


def _current(connection: Connection, name: str, number: int) -> ModelVersion:
    """Read inside the write transaction, since another replica may just have revised it."""
    return find_live_version(reading.read_model(connection, name), str(number))


def _add_rule(
    connection: Connection,
    caller: Caller,
    name: str,
    number: int,
    rule: DecisionRule,
    source: RuleSource,
) -> DecisionRevision:
    revised = changing.add_rule(connection, name, number, rule, source)
    details = revised.model_dump(include={"revision", "sha256"})
    record_act(connection, caller, "decision.revised", name, version=number, **details)
    return revised


def _complete(
    rule: DecisionRule, catalogue: ReasonCatalogue | None, engine: Engine
) -> tuple[DecisionRule, RuleSource]:
    """Check a rule, after taking what it leaves out from the catalogue and the model."""
    if catalogue and rule.adverse_class is None and rule.adverse_direction is None:
        adverse = catalogue.model_dump(include={"adverse_class", "adverse_direction"})
        rule = rule.model_copy(update=adverse)
    source: RuleSource = "stated"
    if rule.cutoff is None and engine.signature.threshold is not None:
        rule, source = with_model_threshold(rule, engine.model), "model"
    check_rule(rule, engine.signature)
    if catalogue is not None:
        _require_agreement(rule, catalogue, engine, "decision")
    return rule, source


def _require_agreement(
    rule: DecisionRule, catalogue: ReasonCatalogue, engine: Engine, field: str
) -> None:
    if not agree(rule, catalogue, engine.signature):
        key = "adverse_direction" if rule.adverse_class is None else "adverse_class"
        message = (
            f"The decision rule has {getattr(rule, key)!r} and the reason catalogue "
            f"{getattr(catalogue, key)!r}, so reasons would argue for the wrong outcome. "
            "To change both, register a version that states both."
        )
        raise invalid_field(f"{field}.{key}", message, code="adverse_outcome_differs")


def _earlier_versions(model: RegisteredModel) -> Iterator[ModelVersion]:
    """The version that is served by default, then the others from the newest."""
    served = model.aliases.get(changing.DEFAULT_ALIAS)
    ordered = sorted(model.versions, key=lambda each: (each.version != served, -each.version))
    return (each for each in ordered if each.retired_at is None)


def _inherit_catalogue(
    model: RegisteredModel, stated: DecisionRule | None, engine: Engine
) -> tuple[ReasonCatalogue | None, list[Notice]]:
    """Find an earlier version's catalogue that fits the new one, and tell the owner the outcome."""
    players, notices = engine.players.names, list[Notice]()
    for earlier in _earlier_versions(model):
        if (catalogue := earlier.catalogue) is None:
            continue
        whose = f"the reason catalogue of version {earlier.version}"
        codes = {player: code for player, code in catalogue.codes.items() if player in players}
        left = {each.code for entry in codes.values() for each in (entry, *entry.variants)}
        always = catalogue.always_list and [code for code in catalogue.always_list if code in left]
        catalogue = catalogue.model_copy(update={"codes": codes, "always_list": always})
        try:
            check_catalogue(catalogue, engine.signature, engine.players)
            if stated is not None:
                _complete(stated, catalogue, engine)
        except InvalidInput as error:
            message = f"This version has no catalogue, because {whose} doesn't fit. {error.detail}"
            notices.append(Notice(code="catalogue_not_inherited", message=message))
        else:
            message = f"This version inherits {whose}. Check that its texts are still true."
            return catalogue, [Notice(code="catalogue_inherited", message=message)]
    return None, notices[:1]


def _inherit_rule(
    model: RegisteredModel, catalogue: ReasonCatalogue | None, engine: Engine
) -> tuple[DecisionRule | None, Notice | None]:
    """The same for the rule. Only one is tried, since an older cutoff is not the one in use."""
    earlier = next((each for each in _earlier_versions(model) if each.rule), None)
    if earlier is None or (rule := earlier.rule) is None:
        return None, None
    whose = f"the decision rule of version {earlier.version}"
    names = {feature.name for feature in engine.signature.features}
    changeable = rule.changeable and {k: v for k, v in rule.changeable.items() if k in names}
    try:
        rule, _ = _complete(rule.model_copy(update={"changeable": changeable}), catalogue, engine)
    except InvalidInput as error:
        message = f"This version has no decision rule, because {whose} doesn't fit. {error.detail}"
        return None, Notice(code="decision_not_inherited", message=message)
    message = f"This version inherits {whose}. Check that the cutoff {rule.cutoff:g} still suits."
    return rule, Notice(code="decision_inherited", message=message)


def _read_rule(
    inherited: DecisionRule | None, catalogue: ReasonCatalogue | None, engine: Engine
) -> tuple[DecisionRule, Notice]:
    """A model's own threshold replaces an inherited cutoff. The rest of that rule stays."""
    rest = (inherited or DecisionRule()).model_copy(update={"cutoff": None})
    rule, _ = _complete(rest, catalogue, engine)
    message = (
        f"The decision rule is the model's own threshold: the class {rule.adverse_class!r} is "
        f"adverse, with the cutoff {rule.cutoff:g}."
    )
    if inherited is None and catalogue is None:
        message += " If the other class is the adverse one, PUT it to this version's /decision."
    return rule, Notice(code="decision_from_model", message=message)
