"""The models, each with its charts and a form to explain a row."""

import json
import re
from contextlib import suppress
from itertools import combinations

from whyphi.registry.resolve import find_background, find_version
from whyphi.schemas.base import Cell
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.importance import ImportanceQuery
from whyphi.schemas.signature import Feature
from whyphi.service import charts
from whyphi.service.models import registry
from whyphi.service.models.importance import Overview, get_overview
from whyphi.tables.spelling import spell
from whyphi.web.pages.explanations import explain
from whyphi.web.report import document_response
from whyphi.web.visits import Pages, Response, Visit, chart_response

pages = Pages()

_VERSION = "/console/models/{name}/{version}"
_REASONS = 4
_PAIRS_LISTED = 20
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false")


@pages.get("/console/models", "read")
async def list_models(visit: Visit) -> Response:
    return await visit.page(
        "models.html", models=(await registry.list_models(*visit.context)).items
    )


@pages.get(_VERSION, "read")
async def show_model(visit: Visit) -> Response:
    model = await registry.get_model(*visit.context, visit.part("name"))
    version = find_version(model, visit.part("version"))
    background = find_background(version, visit.fields.get("background") or None)
    typical = await registry.anonymous_values(*visit.context, version, background.sha256)
    return await visit.page(
        "model.html",
        model=model,
        version=version,
        background=background,
        typical=version.as_written(typical),
    )


@pages.get(f"{_VERSION}/document", "audit")
async def show_document(visit: Visit) -> Response:
    return await document_response(*visit.context, visit.part("name"), visit.part("version"))


@pages.post(_VERSION, "explain", form=show_model)
async def explain_row(visit: Visit) -> Response:
    version = await registry.get_version(*visit.context, visit.part("name"), visit.part("version"))
    body = {
        **visit.filled(ImportanceQuery).model_dump(exclude_none=True),
        "model": version.name,
        "version": version.version,
        "reasons": _REASONS,
        "row": {
            feature.name: cell_of(feature, visit.fields.get(f"value-{place}"))
            for place, feature in enumerate(version.features)
        },
    }
    return await explain(visit, body)


@pages.get(f"{_VERSION}/importance", "read")
async def show_importance(visit: Visit) -> Response:
    """The model's page loads this into itself, since the first time can take seconds."""
    overview = await _overview(visit)
    return await visit.page(
        "importance.html", version=overview.version, importance=overview.importance
    )


@pages.get(f"{_VERSION}/bars.svg", "read")
async def show_bars(visit: Visit) -> Response:
    overview = await _overview(visit)
    return chart_response(
        await charts.importance_bars(visit.service, overview, narrow=visit.is_narrow)
    )


@pages.get(f"{_VERSION}/pairs", "read")
async def show_pairs(visit: Visit) -> Response:
    """Loaded beside the importance, since pairs take longer and may be refused on their own."""
    overview = await _overview(visit, with_pairs=True)
    assert overview.pairs is not None
    players, sizes, _ = overview.pairs
    pairs = [(sizes[i, j], players[i], players[j]) for i, j in combinations(range(len(players)), 2)]
    strongest = [pair for pair in sorted(pairs, reverse=True)[:_PAIRS_LISTED] if pair[0]]
    return await visit.page("pairs.html", overview=overview, strongest=strongest)


@pages.get(f"{_VERSION}/pairs.svg", "read")
async def show_heat_map(visit: Visit) -> Response:
    overview = await _overview(visit, with_pairs=True)
    return chart_response(await charts.heat_map(visit.service, overview, narrow=visit.is_narrow))


@pages.get(f"{_VERSION}/beeswarm.svg", "investigate")
async def show_beeswarm(visit: Visit) -> Response:
    overview = await _overview(visit)
    return chart_response(await charts.beeswarm(*visit.context, overview, narrow=visit.is_narrow))


@pages.get(f"{_VERSION}/dependence.svg", "investigate")
async def show_dependence(visit: Visit) -> Response:
    try:
        overview = await _overview(visit, with_pairs=True)
    except InvalidInput:  # a model without pairs still has this chart
        overview = await _overview(visit)
    feature = visit.fields.get("feature", "")
    return chart_response(
        await charts.dependence(*visit.context, overview, feature, narrow=visit.is_narrow)
    )


async def _overview(visit: Visit, *, with_pairs: bool = False) -> Overview:
    name, version = visit.part("name"), visit.part("version")
    return await get_overview(
        *visit.context, name, version, visit.filled(ImportanceQuery), with_pairs=with_pairs
    )


def cell_of(feature: Feature, text: str | None) -> Cell:
    """An empty field is a missing value. The row parser says what is wrong with any other text."""
    for label in feature.categories:
        if spell(label) == text:
            return label
    takes_numbers = feature.type == "number" or (
        feature.type == "category" and not any(isinstance(each, str) for each in feature.categories)
    )
    if text is not None and takes_numbers and _JSON_NUMBER.fullmatch(plain := text.strip().lower()):
        with suppress(ValueError):  # thousands of digits
            number: float = json.loads(plain)
            return number if -(2**63) <= number < 2**64 else float(text)
    return text
