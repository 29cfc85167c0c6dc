"""A version's importance, which is computed when first asked for and then remembered."""

import asyncio
from collections.abc import Callable, Hashable
from contextvars import Context
from functools import partial
from typing import NamedTuple

import numpy as np

from whyphi.explain.global_importance import (
    GlobalImportance,
    GlobalPairs,
    measure_importance,
    measure_pairs,
    plan_pairs,
)
from whyphi.plots.wording import counted
from whyphi.registry.resolve import find_background
from whyphi.schemas.explanations import (
    BackgroundLabel,
    ExplainerLabel,
    ModelLabel,
    Options,
    OutputLabel,
)
from whyphi.schemas.importance import ImportanceQuery, ModelImportance, SurveyedRows
from whyphi.schemas.keys import Caller
from whyphi.schemas.registry import ModelVersion, RegisteredBackground
from whyphi.service.core import Service
from whyphi.service.models.registry import get_version
from whyphi.service.thread_pools import pool_for


class Overview(NamedTuple):
    importance: ModelImportance
    version: ModelVersion
    measured: GlobalImportance  # background rows, which not every caller may see
    pairs: GlobalPairs | None = None

    @property
    def nbytes(self) -> int:
        return self.measured.nbytes + 2**18


async def get_importance(
    service: Service, caller: Caller, name: str, version: str, query: ImportanceQuery
) -> ModelImportance:
    return (await get_overview(service, caller, name, version, query)).importance


async def get_overview(
    service: Service,
    caller: Caller,
    name: str,
    wanted: str,
    query: ImportanceQuery,
    *,
    with_pairs: bool = False,
) -> Overview:
    version = await get_version(service, caller, name, wanted)
    background = find_background(version, query.background)
    catalogue = version.reasons and version.reasons.sha256
    scale = query.scale or version.default_scale
    key = name, version.created_at, version.version, background.name, catalogue, scale, query.target
    once = partial(_once, service, version)
    overview = await once(key, partial(_measure, service, version, background, query))
    if not with_pairs:
        return overview
    return await once((*key, "pairs"), partial(_add_pairs, service, overview, background))


async def _once(
    service: Service, version: ModelVersion, key: Hashable, work: Callable[[], Overview]
) -> Overview:
    under_way: dict[Hashable, asyncio.Task[Overview]] = service.overviews_under_way

    async def measure() -> Overview:
        try:
            found = await service.pools[pool_for(version, None, "batch")].run_for(version, work)
        finally:
            del under_way[key]
        service.overviews[key] = found
        return found

    known: Overview | None = service.overviews.get(key)
    if known is not None:
        return known
    if key not in under_way:
        # Those who ask meanwhile share the work, so it doesn't end when its first caller goes.
        under_way[key] = asyncio.create_task(measure(), context=Context())
    return await asyncio.shield(under_way[key])


def _add_pairs(service: Service, overview: Overview, background: RegisteredBackground) -> Overview:
    loaded = service.cache.get(overview.version, background.sha256)
    plan = plan_pairs(loaded.engine, overview.measured)
    service.cache.prepare(loaded, plan)
    return overview._replace(pairs=measure_pairs(loaded.engine, plan, overview.measured))


def _measure(
    service: Service,
    version: ModelVersion,
    background: RegisteredBackground,
    query: ImportanceQuery,
) -> Overview:
    loaded = service.cache.get(version, background.sha256)
    options = Options(scale=query.scale, target=query.target)
    plan = loaded.engine.plan(options, version.catalogue)
    plan = plan._replace(target=plan.target or 0)  # values for different classes don't average
    service.cache.prepare(loaded, plan)
    found = measure_importance(loaded.engine, plan)

    result, error = found.explanations, found.standard_error
    ranked = {result.players[i]: i for i in np.argsort(-found.importance, kind="stable").tolist()}
    everyone = f"the background's {counted(background.rows, 'row')}"
    description = (
        f"all of {everyone}" if found.is_whole else f"{found.drawn:,} drawn from {everyone}"
    )
    importance = ModelImportance(
        model=ModelLabel(name=version.name, version=version.version, sha256=version.sha256),
        background=BackgroundLabel(**vars(background)),
        output=OutputLabel(scale=plan.scale, unit=result.unit, target=result.target[0]),
        explainer=ExplainerLabel(
            type=result.explainer,
            exact=bool(result.exact.all()),
            evaluations=int(result.evaluations.sum()),
            seed=None,
            converged=bool(result.converged.all()),
            structure=next(filter(None, result.structure), None),
        ),
        rows=SurveyedRows(count=found.drawn, sampled=not found.is_whole, description=description),
        importance={player: found.importance[i] for player, i in ranked.items()},
        importance_error=None if error is None else {name: error[i] for name, i in ranked.items()},
    )
    return Overview(importance, version, found)
