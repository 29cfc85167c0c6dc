from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from whyphi.http.guard import allow, new_router, service_of

router = new_router("Health")


@router.get("/metrics", response_class=PlainTextResponse, openapi_extra=allow("read"))
async def metrics(request: Request) -> Response:
    """In Prometheus's text format, summed over this server's workers."""
    text = await service_of(request).pools["light"].run(generate_latest, request.state.metrics)
    return Response(text, media_type="text/plain; version=0.0.4")
