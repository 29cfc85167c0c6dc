from fastapi import Request, Response
from fastapi.responses import PlainTextResponse

from whyphi.http.guard import allow, context, new_router

router = new_router("Health")


@router.get("/metrics", response_class=PlainTextResponse, openapi_extra=allow("read"))
async def metrics(request: Request) -> Response:
    """The metrics in Prometheus's text format, summed over this server's workers.

    Series with a `model` are only for keys that reach that model.
    """
    service, caller = context(request)
    text = await service.pools["light"].run(request.state.metrics.text, caller)
    return Response(text, media_type="text/plain; version=0.0.4")
