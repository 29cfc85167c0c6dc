"""What every console request goes through: its session, its role, and the check against forgery."""

import hmac
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse
from starlette.responses import Response as Response
from starlette.routing import Route

from whyphi.http.bodies import limited
from whyphi.http.guard import service_of
from whyphi.schemas.errors import Forbidden, NotFound, TooLarge, Unauthorized, WhyphiError
from whyphi.schemas.keys import Ability, Caller
from whyphi.schemas.signature import MAX_FEATURES
from whyphi.schemas.validation import Schema, validate
from whyphi.service.access.sessions import signed_in
from whyphi.service.core import Service
from whyphi.service.settings import MB
from whyphi.web.templating import link, templates

COOKIE = "whyphi_session"
SIGN_IN = "/console/sign-in"

_MOST_FIELDS = MAX_FEATURES + 100
PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_CHART_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


@dataclass
class Visit:
    request: Request
    token: str  # the cookie's. Before signing in it is random, and only ties a form to its browser.
    caller: Caller | None = None
    fields: dict[str, str] = field(default_factory=dict)  # a posted form's, or else the query's

    @property
    def service(self) -> Service:
        return service_of(self.request)

    @property
    def context(self) -> tuple[Service, Caller]:
        """The first two arguments of every use case."""
        assert self.caller is not None
        return self.service, self.caller

    @property
    def csrf(self) -> str:
        return hmac.new(self.token.encode(), b"csrf", sha256).hexdigest()

    @property
    def is_narrow(self) -> bool:
        return "narrow" in self.fields

    def part(self, name: str) -> str:
        """The path parameter of this name."""
        text: str = self.request.path_params[name]
        if not text.isprintable() or len(text) > 200:
            raise NotFound("Nothing has such a name.")
        return text

    def filled(self, schema: type[Schema]) -> Schema:
        """The fields that a schema knows. One that was left empty takes its default."""
        given = {key: self.fields.get(key) for key in schema.model_fields}
        return validate(schema, {key: text for key, text in given.items() if text})

    async def page(self, template: str, status: int = 200, /, **context: Any) -> Response:
        # A page can have ten thousand lines, which is too long a wait for the event loop.
        html = await self.service.pools["light"].run(self.html, template, context)
        return HTMLResponse(html, status)

    def html(self, template: str, context: dict[str, Any]) -> str:
        return templates.get_template(template).render(
            context, caller=self.caller, csrf=self.csrf, fields=self.fields
        )

    def set_cookie(self, response: Response, token: str) -> Response:
        # Lax, not strict: a link in an alert must open already signed in.
        is_secure = origin_of(self.request).startswith("https")
        response.set_cookie(COOKIE, token, httponly=True, samesite="lax", secure=is_secure)
        return response


Handler = Callable[[Visit], Awaitable[Response]]


def redirect(path: str, **query: object) -> Response:
    return RedirectResponse(link(path, **query), 303)


class Pages:
    """Routes, each of which says who may use it. `None` needs no session."""

    def __init__(self) -> None:
        self.routes: list[Route] = []

    def get(self, path: str, ability: Ability | None) -> Callable[[Handler], Handler]:
        return self._route("GET", path, ability)

    def post(self, path: str, ability: Ability | None) -> Callable[[Handler], Handler]:
        return self._route("POST", path, ability)

    def _route(
        self, method: str, path: str, ability: Ability | None
    ) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            async def endpoint(request: Request) -> Response:
                return secured(await _handle(request, ability, handler), PAGE_POLICY)

            self.routes.append(Route(path, endpoint, methods=[method], name=handler.__name__))
            return handler

        return add


async def _handle(request: Request, ability: Ability | None, handler: Handler) -> Response:
    visit = Visit(request, request.cookies.get(COOKIE) or secrets.token_urlsafe(32))
    is_post = request.method == "POST"
    try:
        if ability is not None:
            visit.caller = await signed_in(visit.service, visit.token)
            visit.caller.require(ability)
        visit.fields = await _posted(visit) if is_post else dict(request.query_params)
        return await handler(visit)
    except Unauthorized:
        wanted = f"{request.url.path}?{request.url.query}".removesuffix("?")
        return redirect(SIGN_IN, next=None if is_post or wanted == "/" else wanted)
    except WhyphiError as error:
        # Not in a thread pool, since a full pool may be what went wrong.
        page = visit.html("problem.html", {"problem": error.problem()})
        return HTMLResponse(page, error.status, getattr(error, "headers", None))


async def _posted(visit: Visit) -> dict[str, str]:
    body = await limited(visit.request, MB).body()
    try:
        form = dict(parse_qsl(body.decode(errors="replace"), max_num_fields=_MOST_FIELDS))
    except ValueError:
        raise TooLarge("The form has too many fields.") from None
    # A neighbouring host or port can plant a cookie, and so knows its token. It can't fake this.
    is_ours = visit.request.headers.get("sec-fetch-site", "same-origin") == "same-origin"
    if not (is_ours and hmac.compare_digest(form.get("csrf", "").encode(), visit.csrf.encode())):
        raise Forbidden(
            "This form is out of date, or came from another site. Go back and reload the page.",
            code="forged_request",
        )
    return form


def secured(response: Response, policy: str) -> Response:
    """A response that already has a content policy keeps it."""
    response.headers.setdefault("Content-Security-Policy", policy)
    return response


def chart_response(svg: bytes) -> Response:
    return secured(Response(svg, media_type="image/svg+xml"), _CHART_POLICY)


def origin_of(request: Request) -> str:
    """The server's address as browsers see it: its public URL, or else what the request says."""
    if public_url := service_of(request).settings.public_url:
        return public_url
    # Any proxy may say "https", since that only makes cookies stricter.
    is_forwarded = request.headers.get("x-forwarded-proto", "").startswith("https")
    return f"{'https' if is_forwarded else request.url.scheme}://{request.url.netloc}"
