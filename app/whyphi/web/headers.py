"""What a browser is told to allow, beyond the headers that every response has."""

from starlette.requests import Request
from starlette.responses import Response

PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_CHART_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def secured(response: Response, policy: str) -> Response:
    """A response that already has a content policy keeps it."""
    response.headers.setdefault("Content-Security-Policy", policy)
    return response


def chart_response(svg: bytes) -> Response:
    return secured(Response(svg, media_type="image/svg+xml"), _CHART_POLICY)


def origin_of(request: Request) -> str:
    """As the browser sees it. Any proxy may say "https", since that only makes cookies stricter."""
    is_forwarded = request.headers.get("x-forwarded-proto", "").startswith("https")
    return f"{'https' if is_forwarded else request.url.scheme}://{request.url.netloc}"
