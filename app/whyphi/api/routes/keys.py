from fastapi import Request

from whyphi.api.openapi import json_request
from whyphi.http.bodies import json_body
from whyphi.http.guard import allow, context, new_router
from whyphi.schemas.keys import Key, KeyList, KeyRequest, NewKey, RateLimit
from whyphi.service.access import keys

router = new_router("Keys")


@router.post(
    "/keys",
    status_code=201,
    openapi_extra=allow("administer", requestBody=json_request(KeyRequest)),
)
async def create_key(request: Request) -> NewKey:
    """Make a key. The answer is the only place where it is ever shown."""
    body, _ = await json_body(request, KeyRequest)
    return await keys.create_key(*context(request), body)


@router.get("/keys", openapi_extra=allow("administer"))
async def list_keys(request: Request) -> KeyList:
    return await keys.list_keys(*context(request))


@router.put(
    "/keys/{id}/rate-limit", openapi_extra=allow("administer", requestBody=json_request(RateLimit))
)
async def set_rate_limit(request: Request, id: str) -> Key:
    """Limit a key's requests, or lift its limit. Each server process counts on its own."""
    body, _ = await json_body(request, RateLimit)
    return await keys.set_rate_limit(*context(request), id, body)


@router.delete("/keys/{id}", status_code=204, openapi_extra=allow("administer"))
async def revoke_key(request: Request, id: str) -> None:
    await keys.revoke_key(*context(request), id)
