import asyncio
from typing import Literal

from fastapi import Request

from whyphi.http.guard import allow, new_router, service_of
from whyphi.schemas.base import Response
from whyphi.schemas.errors import Overloaded, Unavailable

router = new_router("Health")

_PATIENCE_SECONDS = 5


class Health(Response):
    status: Literal["ok"] = "ok"


@router.get("/healthz", openapi_extra=allow(None))
async def alive() -> Health:
    """The process answers."""
    return Health()


@router.get("/readyz", openapi_extra=allow(None))
async def ready(request: Request) -> Health:
    """The kernels are compiled, the store can be read, and records are being sealed."""
    service = service_of(request)
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await service.pools["light"].run(service.memory.watch)
    except (TimeoutError, Overloaded):
        raise Unavailable("The store doesn't answer in time.") from None
    if trouble := service.sealer.trouble():
        raise trouble
    if not request.state.upkeep.kernels_compiled.is_set():
        raise Unavailable("The kernels are still being compiled.", code="starting")
    return Health()
