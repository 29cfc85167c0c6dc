"""Matches a request with the version, background, engine and plan that will answer it."""

from hashlib import sha256
from typing import NamedTuple

from whyphi.explain.background.rows import Background, build_background
from whyphi.explain.engine import Engine
from whyphi.explain.plan import Plan
from whyphi.registry.cache import EngineCache
from whyphi.schemas.decisions import DecisionRule
from whyphi.schemas.errors import Conflict, NotFound, WhyphiError
from whyphi.schemas.explanations import BackgroundLabel, CommonRequest, InlineBackground, Options
from whyphi.schemas.registry import (
    ModelVersion,
    RegisteredBackground,
    RegisteredModel,
    VersionFacts,
)
from whyphi.schemas.specs import ReasonCatalogue
from whyphi.tables.table import as_table

# Up to this many rows, building tables for a background used once takes longer than they save.
_ROWS_WITHOUT_TABLES = 200


class ResolvedRequest(NamedTuple):
    """A request whose aliases and defaults are settled. Call `engine.explain(plan, rows)`."""

    request: CommonRequest
    version: ModelVersion
    background: BackgroundLabel
    engine: Engine
    plan: Plan

    @property
    def inline_background(self) -> InlineBackground | None:
        stated = self.request.background
        return stated if isinstance(stated, InlineBackground) else None


def resolve(
    cache: EngineCache, model: RegisteredModel, request: CommonRequest, rows: int
) -> ResolvedRequest:
    """Resolve a request of about `rows` rows, loading and preparing whatever it needs."""
    version = find_live_version(model, request.version)
    catalogue, rule = version.catalogue, version.rule
    if not isinstance(inline := request.background, InlineBackground):
        label: BackgroundLabel = find_background(version, inline)
        engine, plan = load_plan(cache, version, label.sha256, request, catalogue, rows, rule)
    else:
        engine, plan = load_plan(cache, version, inline, request, catalogue, rows, rule)
        label = BackgroundLabel(
            name=None,
            description=inline.description,
            rows=len(engine.background.weights),
            summary=None,
            sha256=sha256(engine.background.to_bytes()).hexdigest(),
        )
    return ResolvedRequest(request, version, label, engine, plan)


def resolve_from_memory(
    cache: EngineCache, model: RegisteredModel, request: CommonRequest
) -> ResolvedRequest | None:
    """As `resolve`, but it never blocks: it returns None if anything would have to be loaded."""
    if isinstance(request.background, InlineBackground):
        return None
    try:
        version = find_live_version(model, request.version)
        background = find_background(version, request.background)
    except WhyphiError:
        return None  # another replica may just have added it
    if (cached := cache.peek(version, background.sha256)) is None:
        return None
    plan = cached.engine.plan(request, version.catalogue, version.rule)
    if not cached.engine.is_prepared(plan):
        return None
    return ResolvedRequest(request, version, background, cached.engine, plan)


def load_plan(
    cache: EngineCache,
    version: VersionFacts,
    background: str | InlineBackground,
    options: Options,
    catalogue: ReasonCatalogue | None,
    rows: int = 1,
    rule: DecisionRule | None = None,
) -> tuple[Engine, Plan]:
    """An engine and its plan for `options`. A registered background is given by its SHA-256."""
    if isinstance(background, InlineBackground):
        inline = read_inline_background(version, background)
        engine = cache.engine(version, inline, tables=rows > _ROWS_WITHOUT_TABLES)
        return engine, engine.plan(options, catalogue, rule)
    cached = cache.get(version, background)
    plan = cached.engine.plan(options, catalogue, rule)
    cache.prepare(cached, plan)
    return cached.engine, plan


def find_version(model: RegisteredModel, wanted: str) -> ModelVersion:
    """Find a version by its number or an alias, or raise `NotFound`."""
    number = int(wanted) if wanted.isdecimal() else model.aliases.get(wanted)
    for version in model.versions:
        if version.version == number:
            return version
    raise NotFound(
        f"{model.name!r} has no version or alias {wanted!r}. Its latest version is "
        f"{len(model.versions)}, and its aliases are: {', '.join(model.aliases) or 'none'}.",
        code="version_not_found",
    )


def find_live_version(model: RegisteredModel, wanted: str) -> ModelVersion:
    version = find_version(model, wanted)
    if version.retired_at is not None:
        raise Conflict(
            f"Version {version.version} of {model.name!r} is retired. Use another version.",
            code="version_retired",
        )
    return version


def find_background(version: ModelVersion, name: str | None) -> RegisteredBackground:
    for background in version.backgrounds:
        if name in (None, background.name):
            return background
    names = ", ".join(background.name for background in version.backgrounds)
    raise NotFound(
        f"Version {version.version} of {version.name!r} has no background {name!r}. "
        f"It has: {names}.",
        code="background_not_found",
    )


def read_inline_background(version: VersionFacts, inline: InlineBackground) -> Background:
    table = as_table(inline.rows, version.features)
    return build_background(table, version.features, weights=inline.weights)
