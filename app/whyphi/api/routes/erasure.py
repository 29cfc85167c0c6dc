from fastapi import Request

from whyphi.api.openapi import json_request
from whyphi.http.bodies import json_body
from whyphi.http.guard import allow, context, new_router
from whyphi.schemas.audit import Erasure, ErasureRequest, Hold, HoldList, HoldRequest
from whyphi.schemas.validation import validate
from whyphi.service.records import erasing

router = new_router("Erasure")


@router.post(
    "/erasures", openapi_extra=allow("administer", requestBody=json_request(ErasureRequest))
)
async def erase(request: Request) -> Erasure:
    """Erase the records of a subject or a decision, or one record, and all that derive from them.

    The chain still verifies. Unlike a path, a body carries any id and stays out of proxies' logs.
    """
    body, _ = await json_body(request, ErasureRequest)
    return await erasing.erase_records(*context(request), body)


@router.delete("/subjects/{subject_id:path}", openapi_extra=allow("administer"))
async def erase_subject(request: Request, subject_id: str) -> Erasure:
    """As `POST /erasures`, for an id that fits in a path."""
    return await _erase(request, subject_id=subject_id)


@router.delete("/decisions/{decision_id:path}", openapi_extra=allow("administer"))
async def erase_decision(request: Request, decision_id: str) -> Erasure:
    """As `POST /erasures`, for an id that fits in a path."""
    return await _erase(request, decision_id=decision_id)


@router.delete("/explanations/{id}", openapi_extra=allow("administer"))
async def erase_record(request: Request, id: str) -> Erasure:
    # Not validated, so that a malformed id is a 404, as it is when read.
    wanted = ErasureRequest.model_construct(record_id=id)
    return await erasing.erase_records(*context(request), wanted)


async def _erase(request: Request, **scope: str) -> Erasure:
    return await erasing.erase_records(*context(request), validate(ErasureRequest, scope))


@router.post(
    "/holds",
    status_code=201,
    openapi_extra=allow("administer", requestBody=json_request(HoldRequest)),
)
async def place_hold(request: Request) -> Hold:
    """Stop the records of a subject, a decision or a model from being erased or expiring."""
    body, _ = await json_body(request, HoldRequest)
    return await erasing.place_hold(*context(request), body)


@router.get("/holds", openapi_extra=allow("audit"))
async def list_holds(request: Request) -> HoldList:
    return await erasing.list_holds(*context(request))


@router.delete("/holds/{id}", status_code=204, openapi_extra=allow("administer"))
async def release_hold(request: Request, id: str) -> None:
    await erasing.release_hold(*context(request), id)
