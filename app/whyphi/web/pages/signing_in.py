"""Signing in, with a key or a link, and out."""

import re

from whyphi.schemas.errors import Unauthorized
from whyphi.service.access import sessions
from whyphi.web.visits import COOKIE, SIGN_IN, Pages, Response, Visit, redirect

pages = Pages()

_OUR_PAGE = re.compile(r"/(\?|console/)[!-~]*")


@pages.get(SIGN_IN, None)
async def sign_in_form(visit: Visit) -> Response:
    return await _form(visit)


@pages.post(SIGN_IN, None)
async def sign_in(visit: Visit) -> Response:
    try:
        if "token" in visit.fields:
            session = await sessions.sign_in_with_link(visit.service, visit.fields["token"])
        else:
            session = await sessions.sign_in_with_key(visit.service, visit.fields.get("key", ""))
    except Unauthorized as error:
        return await _form(visit, error)
    return await _enter(visit, session)


@pages.get("/console/link", None)
async def follow_link(visit: Visit) -> Response:
    """It takes a click, or a chat program's preview of the link would be given the session."""
    return await _form(visit, link_token=visit.fields.get("token"))


@pages.post("/console/sign-out", "read")
async def sign_out(visit: Visit) -> Response:
    await sessions.sign_out(visit.service, visit.token)
    response = redirect(SIGN_IN)
    response.delete_cookie(COOKIE)
    return response


async def _form(
    visit: Visit, refusal: Unauthorized | None = None, *, link_token: str | None = None
) -> Response:
    status = 401 if refusal else 200
    response = await visit.page("sign_in.html", status, refusal=refusal, link_token=link_token)
    is_new = not visit.request.cookies.get(COOKIE)
    return visit.set_cookie(response, visit.token) if is_new else response


async def _enter(visit: Visit, session: sessions.Token) -> Response:
    await sessions.sign_out(visit.service, visit.token)  # the session that this one replaces
    wanted = visit.fields.get("next", "")
    return visit.set_cookie(
        redirect(wanted if _OUR_PAGE.fullmatch(wanted) else "/"), session.secret
    )
