"""Signing in, with a key or a link, and out."""

import re
from contextlib import suppress

from whyphi.schemas.errors import Unauthorized
from whyphi.service.access import sessions
from whyphi.web.visits import COOKIE, SIGN_IN, SIGN_IN_COOKIE, Pages, Response, Visit, redirect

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
    visit: Visit, error: Unauthorized | None = None, *, link_token: str | None = None
) -> Response:
    status = 401 if error else 200
    response = await visit.page("sign_in.html", status, error=error, link_token=link_token)
    return visit.set_cookie(response, SIGN_IN_COOKIE, visit.token)


async def _enter(visit: Visit, session: sessions.Token) -> Response:
    service, old = visit.service, visit.request.cookies.get(COOKIE, "")
    kept, ended = session.secret, old
    # The forms in other tabs are tied to the old session, so it stays if it is this key's too.
    with suppress(Unauthorized):
        if await sessions.signed_in(service, old) == await sessions.signed_in(service, kept):
            kept, ended = old, kept
    await sessions.sign_out(service, ended)
    wanted = visit.fields.get("next", "")
    return visit.set_cookie(redirect(wanted if _OUR_PAGE.fullmatch(wanted) else "/"), COOKIE, kept)
