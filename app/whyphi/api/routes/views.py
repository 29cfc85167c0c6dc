from typing import Annotated

from fastapi import Query, Request, Response

from whyphi.api.openapi import json_request
from whyphi.http.bodies import json_body
from whyphi.http.guard import allow, context, new_router
from whyphi.schemas.audit import ModelDescription
from whyphi.schemas.explanations import RecordId
from whyphi.schemas.importance import ImportanceQuery, ModelImportance
from whyphi.schemas.sessions import SignInLink
from whyphi.service import charts
from whyphi.service.access import sessions
from whyphi.service.models import document, importance
from whyphi.service.records.views import view_record
from whyphi.web.report import document_response, report_response
from whyphi.web.visits import chart_response, origin_of

router = new_router("Views")

_TEXT = {"schema": {"type": "string"}}


@router.get(
    "/explanations/{id}/report",
    response_class=Response,
    responses={200: {"content": {"text/html": _TEXT}}},
    openapi_extra=allow("read"),
)
async def get_report(request: Request, id: str, recourse: RecordId | None = None) -> Response:
    """One self-contained page that prints well, for a regulator or a customer.

    `recourse` is the id of plans that were found for this explanation, to include them.
    """
    return await report_response(*context(request), id, recourse)


@router.get(
    "/explanations/{id}/waterfall.svg",
    response_class=Response,
    responses={200: {"content": {"image/svg+xml": _TEXT}}},
    openapi_extra=allow("read"),
)
async def get_waterfall(request: Request, id: str) -> Response:
    """The steps from the base value to the prediction. A refused request has none: a 409."""
    service, caller = context(request)
    view = await view_record(service, caller, id, for_others=True)
    return chart_response(await charts.waterfall(service, view))


@router.get("/models/{name}/versions/{version}/importance", openapi_extra=allow("read"))
async def get_importance(
    request: Request, name: str, version: str, query: Annotated[ImportanceQuery, Query()]
) -> ModelImportance:
    """Mean |phi| over the background's rows, or over a fixed sample of them."""
    return await importance.get_importance(*context(request), name, version, query)


@router.get(
    "/models/{name}/versions/{version}/document",
    response_class=Response,
    responses={200: {"content": {"text/html": _TEXT}}},
    openapi_extra=allow("audit"),
)
async def get_model_document(request: Request, name: str, version: str) -> Response:
    """A page that prints well: owner, purpose, rule, backgrounds, importance, reasons, changes."""
    return await document_response(*context(request), name, version)


@router.put(
    "/models/{name}/description",
    status_code=204,
    openapi_extra=allow("administer", requestBody=json_request(ModelDescription)),
)
async def describe_model(request: Request, name: str) -> None:
    """State a model's owner and purpose, for its document."""
    description, _ = await json_body(request, ModelDescription)
    await document.describe_model(*context(request), name, description)


@router.post("/sign-in-links", status_code=201, openapi_extra=allow("read"))
async def create_sign_in_link(request: Request) -> SignInLink:
    """A link that signs this key's holder in to the console, once, within 15 minutes."""
    token = await sessions.create_link(*context(request))
    url = f"{origin_of(request)}/console/link?token={token.secret}"
    return SignInLink(url=url, expires_at=token.expires_at)
