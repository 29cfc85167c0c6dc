from fastapi import Request

from whyphi.api.guard import allow, context, new_router
from whyphi.schemas.sessions import SignInLink
from whyphi.service import sessions

router = new_router("Views")


@router.post("/sign-in-links", status_code=201, openapi_extra=allow("read"))
async def create_sign_in_link(request: Request) -> SignInLink:
    """A link that signs this key's holder in to the console, once, within 15 minutes."""
    token = await sessions.create_link(*context(request))
    url = f"{request.base_url}console/link?token={token.secret}"
    return SignInLink(url=url, expires_at=token.expires_at)
