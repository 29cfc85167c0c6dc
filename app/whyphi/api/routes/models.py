from fastapi import Request

from whyphi.api.openapi import json_request, multipart_request
from whyphi.http.bodies import json_body, multipart_body, parse_json
from whyphi.http.guard import allow, context, new_router
from whyphi.schemas.base import Name
from whyphi.schemas.decisions import DecisionRevision, DecisionRule
from whyphi.schemas.registry import (
    AliasRequest,
    CatalogueRevision,
    ModelList,
    ModelVersion,
    RegisteredBackground,
    RegisteredModel,
    Registration,
    RetentionRequest,
)
from whyphi.schemas.specs import BackgroundSpec, ModelSpec, ReasonCatalogue
from whyphi.service.models import registration, registry, revisions

router = new_router("Models")


@router.post(
    "/models",
    status_code=201,
    openapi_extra=allow("administer", requestBody=multipart_request(ModelSpec, "model")),
)
async def register(request: Request) -> Registration:
    """Register a new version of a model, with its background. A version never changes."""
    parts = await multipart_body(request, required=("spec", "background"), optional=("model",))
    spec, _ = parse_json(parts["spec"], ModelSpec, "spec")
    return await registration.register(
        *context(request), spec, parts.get("model"), parts["background"]
    )


@router.get("/models", openapi_extra=allow("read"))
async def list_models(request: Request) -> ModelList:
    return await registry.list_models(*context(request))


@router.get("/models/{name}", openapi_extra=allow("read"))
async def get_model(request: Request, name: str) -> RegisteredModel:
    return await registry.get_model(*context(request), name)


@router.get("/models/{name}/versions/{version}", openapi_extra=allow("read"))
async def get_version(request: Request, name: str, version: str) -> ModelVersion:
    """One version of a model, by its number or an alias."""
    return await registry.get_version(*context(request), name, version)


@router.delete(
    "/models/{name}/versions/{version}", status_code=204, openapi_extra=allow("administer")
)
async def retire_version(request: Request, name: str, version: str) -> None:
    """Retire a version that has no alias. It explains nothing new; its records still replay."""
    await registry.retire_version(*context(request), name, version)


@router.post(
    "/models/{name}/versions/{version}/backgrounds",
    status_code=201,
    openapi_extra=allow("administer", requestBody=multipart_request(BackgroundSpec)),
)
async def add_background(request: Request, name: str, version: str) -> RegisteredBackground:
    """Add another named background to a version."""
    parts = await multipart_body(request, required=("spec", "background"))
    spec, _ = parse_json(parts["spec"], BackgroundSpec, "spec")
    return await registration.add_background(
        *context(request), name, version, spec, parts["background"]
    )


@router.put(
    "/models/{name}/versions/{version}/reasons",
    openapi_extra=allow("administer", requestBody=json_request(ReasonCatalogue)),
)
async def revise_reasons(request: Request, name: str, version: str) -> CatalogueRevision:
    """Replace a version's reason catalogue. Records keep naming the revision that they used."""
    catalogue, _ = await json_body(request, ReasonCatalogue)
    return await revisions.revise_reasons(*context(request), name, version, catalogue)


@router.put(
    "/models/{name}/versions/{version}/decision",
    openapi_extra=allow("administer", requestBody=json_request(DecisionRule)),
)
async def revise_decision(request: Request, name: str, version: str) -> DecisionRevision:
    """Replace a version's decision rule. Records keep naming the revision that they used."""
    rule, _ = await json_body(request, DecisionRule)
    return await revisions.revise_decision(*context(request), name, version, rule)


@router.put(
    "/models/{name}/aliases/{alias}",
    openapi_extra=allow("administer", requestBody=json_request(AliasRequest)),
)
async def set_alias(request: Request, name: str, alias: Name) -> RegisteredModel:
    """Point an alias at a version. Requests that name no version use the alias `default`."""
    body, _ = await json_body(request, AliasRequest)
    return await registry.set_alias(*context(request), name, alias, body)


@router.delete("/models/{name}/aliases/{alias}", status_code=204, openapi_extra=allow("administer"))
async def remove_alias(request: Request, name: str, alias: str) -> None:
    await registry.remove_alias(*context(request), name, alias)


@router.put(
    "/models/{name}/retention",
    openapi_extra=allow("administer", requestBody=json_request(RetentionRequest)),
)
async def set_retention(request: Request, name: str) -> RegisteredModel:
    """Erase the model's records once they are this old, unless they are under a legal hold."""
    body, _ = await json_body(request, RetentionRequest)
    return await registry.set_retention(*context(request), name, body.days)
