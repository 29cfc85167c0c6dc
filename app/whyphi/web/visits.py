"""What every console request goes through: its session, its role, and the check against forgery."""

import hmac
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from typing import Any
from urllib.parse import parse_qsl

from pydantic import BaseModel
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
from whyphi.service.idempotency import IdempotencyKey
from whyphi.service.settings import MB
from whyphi.web.refusals import Refusal, refusal_of
from whyphi.web.templating import link, templates

COOKIE = "whyphi_session"
# Ties a sign-in form to its browser. Signing in leaves it alone, so other tabs' forms still work.
SIGN_IN_COOKIE = "whyphi_sign_in"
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
    token: str  # the session's cookie, or on a page that needs no session, the sign-in cookie
    caller: Caller | None = None
    fields: dict[str, str] = field(default_factory=dict)  # a posted form's, or else the query's
    refusal: Refusal | None = None  # set when a form is shown again with what was wrong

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

    def idempotency_key(self, request: BaseModel, *, per_page: bool = True) -> IdempotencyKey:
        """Gives a second press of a button the first one's answer.

        It holds for the page that was loaded, or without `per_page`, whenever this is asked again.
        """
        body = request.model_dump_json()
        page = self.fields.get("page-id", secrets.token_hex()) if per_page else ""
        service, caller = self.context
        return IdempotencyKey.of(service.hasher, caller, "console", f"{page} {body}", body.encode())

    async def page(self, template: str, status: int = 200, /, **context: Any) -> Response:
        status = self.refusal.status if self.refusal else status
        # A page can have ten thousand lines, which is too long a wait for the event loop.
        html = await self.service.pools["light"].run(self.html, template, context)
        return HTMLResponse(html, status)

    def html(self, template: str, context: dict[str, Any]) -> str:
        return templates.get_template(template).render(
            context,
            caller=self.caller,
            csrf=self.csrf,
            page_id=secrets.token_hex(8),
            fields=self.fields,
            refusal=self.refusal,
        )

    def set_cookie(self, response: Response, name: str, token: str) -> Response:
        # Lax, not strict: a link in an alert must open already signed in.
        is_secure = origin_of(self.request).startswith("https")
        response.set_cookie(name, token, httponly=True, samesite="lax", secure=is_secure)
        return response


Handler = Callable[[Visit], Awaitable[Response]]


def redirect(path: str, **query: object) -> Response:
    return RedirectResponse(link(path, **query), 303)


class Pages:
    """Routes, each of which says who may use it. `None` needs no session.

    `form` shows the page that has the route's form. If the route refuses what was sent, that page
    is shown with the reason, in place of an error page.
    """

    def __init__(self) -> None:
        self.routes: list[Route] = []
        self.get = partial(self._route, "GET")
        self.post = partial(self._route, "POST")

    def _route(
        self, method: str, path: str, ability: Ability | None, *, form: Handler | None = None
    ) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            handle = handler if form is None else partial(_back_to_form, handler, form)

            async def endpoint(request: Request) -> Response:
                return secured(await _handle(request, ability, handle), PAGE_POLICY)

            self.routes.append(Route(path, endpoint, methods=[method], name=handler.__name__))
            return handler

        return add


async def _handle(request: Request, ability: Ability | None, handler: Handler) -> Response:
    cookie = request.cookies.get(SIGN_IN_COOKIE if ability is None else COOKIE)
    visit = Visit(request, cookie or secrets.token_urlsafe(32))
    try:
        if ability is not None:
            visit.caller = await signed_in(visit.service, visit.token)
            visit.caller.require(ability)
        is_post = request.method == "POST"
        visit.fields = await _posted(visit) if is_post else dict(request.query_params)
        return await handler(visit)
    except Unauthorized:
        wanted = f"{request.url.path}?{request.url.query}".removesuffix("?")
        return redirect(SIGN_IN, next=None if wanted == "/" else wanted)
    except WhyphiError as error:
        # Not in a thread pool, since a full pool may be what went wrong.
        page = visit.html("problem.html", {"problem": error.problem()})
        return HTMLResponse(page, error.status, getattr(error, "headers", None))


async def _back_to_form(handler: Handler, form: Handler, visit: Visit) -> Response:
    try:
        return await handler(visit)
    except WhyphiError as error:
        visit.refusal = refusal_of(error, handler.__name__, visit.fields)
    return await form(visit)


async def _posted(visit: Visit) -> dict[str, str]:
    body = await limited(visit.request, MB).body()
    try:
        form = dict(parse_qsl(body.decode(errors="replace"), max_num_fields=_MOST_FIELDS))
    except ValueError:
        raise TooLarge("The form has too many fields.") from None
    has_token = hmac.compare_digest(form.get("csrf", "").encode(), visit.csrf.encode())
    if not (has_token and _is_from_our_page(visit.request)):
        public_url = visit.service.settings.public_url
        address = f" The console's address is {public_url}." if public_url else ""
        raise Forbidden(
            "This form is out of date, or came from another site. Go back and reload the page."
            + address,
            code="forged_request",
        )
    return form


def _is_from_our_page(request: Request) -> bool:
    """A neighbouring host or port can plant a cookie and know its token, but can't fake this."""
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    # Over plain HTTP a browser sends only its origin, and a proxy may have changed `Host`.
    public_url = service_of(request).settings.public_url
    return public_url is None or request.headers.get("origin", public_url) == public_url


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
