"""Registering a model version, or another background for one."""

from hashlib import sha256

from whyphi.explain.background.correlation import correlated_groups
from whyphi.explain.background.rows import Background, build_background, summarised
from whyphi.explain.engine import Engine
from whyphi.explain.engineered import engineer_background
from whyphi.explain.plan import fitting_methods
from whyphi.models.building import check_on_background
from whyphi.models.offsets import may_lack_offset
from whyphi.models.package import open_package, read_manifest
from whyphi.models.runtimes.sandbox import inspect_upload
from whyphi.records.acts import record_act
from whyphi.registry import changing
from whyphi.registry.resolve import find_live_version, find_version
from whyphi.schemas.base import Notice
from whyphi.schemas.explanations import Options
from whyphi.schemas.keys import Caller
from whyphi.schemas.registry import (
    ExplainerChoice,
    ModelVersion,
    RegisteredBackground,
    Registration,
    VersionFacts,
)
from whyphi.schemas.signature import Signature
from whyphi.schemas.specs import BackgroundSpec, ModelSpec
from whyphi.service.core import Service, use_case
from whyphi.service.models import revisions
from whyphi.service.models.registry import read_model
from whyphi.store.blobs import put_blob
from whyphi.store.ids import now
from whyphi.tables.columns import holds_booleans
from whyphi.tables.files import read_table
from whyphi.tables.lines import SkipLog
from whyphi.tables.table import Table


@use_case("administer", "long")
def register(
    service: Service, caller: Caller, spec: ModelSpec, upload: bytes | None, background_file: bytes
) -> Registration:
    """Register a new version of a model. Nothing is stored until everything has been checked."""
    caller.require_model(spec.name)
    skipped = SkipLog()
    table = read_table(background_file, skipped=skipped)
    weight_column = spec.background.weight_column
    policy = service.settings.model_policy()
    inputs = table if weight_column is None else table.without(weight_column)
    package = inspect_upload(upload, spec, inputs, policy)
    model = open_package(package, policy)
    if model.has_workers:  # which the upload's check could not start
        check_on_background(model, inputs)
    features = model.signature.features
    whole = build_background(table, features, weight_column=weight_column)
    # Through its stored form, so that this engine answers as one that is loaded later does.
    stored = summarised(whole, features, spec.background.summary).to_bytes()
    engine = service.cache.new_engine(model, Background.from_bytes(stored), spec.groups)
    revisions.check_spec(spec, engine)
    facts = _facts(spec, engine, upload or package, package, inputs)
    # Not from a summary, which hides which features move together.
    compared = whole if model.engineering is None else engineer_background(model.engineering, whole)
    suggested_groups = correlated_groups(compared, model.signature.explained, spec.groups) or None
    described = _store_background(service, engine, spec.background, stored, skipped)

    for file in {package, upload or package}:
        put_blob(service.database, file)
    with service.changing() as connection:
        number = changing.add_version(connection, facts, described)
        hashes, notices = revisions.add_first_revisions(connection, spec, number, engine)
        record_act(
            connection,
            caller,
            "version.registered",
            spec.name,
            version=number,
            note=spec.note,
            sha256=facts.sha256,
            package_sha256=facts.package_sha256,
            background_sha256=described.sha256,
            **hashes,
            groups=spec.groups,
        )
    registered = read_model(service, caller, spec.name)
    version = find_version(registered, str(number))
    service.cache.keep(version, described.sha256, engine, package)
    return Registration(
        **vars(version),
        warnings=[
            *notices,
            *_warnings(version, model.signature, registered.aliases, whole, suggested_groups),
        ],
        suggested_groups=suggested_groups,
    )


@use_case("administer", "long")
def add_background(
    service: Service, caller: Caller, name: str, wanted: str, spec: BackgroundSpec, file: bytes
) -> RegisteredBackground:
    version = find_live_version(read_model(service, caller, name), wanted)
    changing.refuse_taken_name(version, spec.name)
    skipped = SkipLog()
    table = read_table(file, version.features, skipped=skipped)
    stored = build_background(
        table, version.features, summary=spec.summary, weight_column=spec.weight_column
    ).to_bytes()
    engine = service.cache.engine(version, Background.from_bytes(stored))
    described = _store_background(service, engine, spec, stored, skipped)
    with service.changing() as connection:
        changing.add_background(connection, name, version.version, described)
        details = described.model_dump(include={"name", "description", "sha256"})
        record_act(connection, caller, "background.added", name, version=version.version, **details)
    service.cache.keep(version, described.sha256, engine)
    return described


def _facts(
    spec: ModelSpec, engine: Engine, upload: bytes, package: bytes, inputs: Table
) -> VersionFacts:
    manifest, signature = read_manifest(package), engine.signature
    is_classifier = signature.task == "classification"
    return VersionFacts(
        name=spec.name,
        version=0,
        created_at=now(),
        note=spec.note,
        sha256=sha256(upload).hexdigest(),
        package_sha256=sha256(package).hexdigest(),
        source=manifest.source,
        library_versions=manifest.library_versions,
        embeds_training_rows=manifest.embeds_training_rows,
        features=signature.features,
        players=engine.players.names,
        groups=spec.groups,
        classes=signature.targets if is_classifier else None,
        outputs=None if is_classifier else signature.targets or None,
        default_scale=signature.default_scale,
        budgets=engine.budgets,
        offset=signature.offset,
        explain_after=signature.explain_after,
        engineered=signature.engineered,
        booleans=_booleans(signature, inputs),
    )


def _booleans(signature: Signature, inputs: Table) -> list[str]:
    columns = inputs.columns or [feature.name for feature in signature.features]
    found = {
        name for name, column in zip(columns, inputs.data, strict=False) if holds_booleans(column)
    }
    return [
        each.name for each in signature.features if each.type == "number" and each.name in found
    ]


def _store_background(
    service: Service, engine: Engine, spec: BackgroundSpec, stored: bytes, skipped: SkipLog
) -> RegisteredBackground:
    explainers = {}
    for scale, unit in engine.signature.units.items():
        choice = engine.plan(Options(scale=scale)).choice
        explainers[scale] = ExplainerChoice(
            explainer=choice.method,
            why=choice.why,
            unit=unit,
            max_evaluations=choice.max_evaluations,
            available=fitting_methods(engine.prepared(scale).context(0)),
        )
    background = engine.background
    return RegisteredBackground(
        name=spec.name,
        description=spec.description,
        rows=len(background.weights),
        summary=spec.summary,
        sha256=put_blob(service.database, stored),
        source_rows=background.source_rows,
        left_out_columns=background.left_out,
        skipped_lines=skipped.as_data(),
        explainers=explainers,
    )


def _warnings(
    version: ModelVersion,
    signature: Signature,
    aliases: dict[str, int],
    background: Background,
    groups: dict[str, list[str]] | None,
) -> list[Notice]:
    messages = {}
    if changing.DEFAULT_ALIAS not in version.aliases:
        default = aliases.get(changing.DEFAULT_ALIAS)
        state = "is not set" if default is None else f"stays on version {default}"
        messages["default_not_moved"] = (
            f"The alias `default` {state}. To serve this one, PUT "
            f'{{"version": {version.version}}} to /models/{version.name}/aliases/default.'
        )
    if may_lack_offset(signature, version.library_versions):
        messages["no_offset"] = (
            "The model has a log link, and no offset is applied. If it was trained with "
            "`base_margin`, `init_score` or `baseline`, these predictions are not its own: "
            'register it with `offset`, such as {"feature": "exposure", "transform": "log"}.'
        )
    if left_out := version.backgrounds[0].left_out_columns:
        messages["columns_left_out"] = (
            f"The model doesn't take these background columns: {', '.join(left_out[:50])}."
        )
    if skipped := version.backgrounds[0].skipped_lines:
        messages["lines_skipped"] = (
            f"These lines of the background were skipped: {skipped.describe()}."
        )
    if unseen := [
        feature.name
        for feature, column in zip(version.features, background.rows.values.T, strict=True)
        if feature.type == "category" and (column < 0).any()
    ]:
        messages["unseen_category"] = (
            "The background has categories that the model has not seen. They are treated as the "
            f"model treats them. Check their spelling in: {', '.join(unseen[:50])}."
        )
    if groups is not None:
        joined = [
            " + ".join(each) for each in groups.values() if each not in version.groups.values()
        ]
        messages["correlated_features"] = (
            f"These features are strongly correlated, and split credit between them: "
            f"{'; '.join(joined)}. To explain each set as one, use `suggested_groups` as `groups`."
        )
    return [Notice(code=code, message=message) for code, message in messages.items()]
