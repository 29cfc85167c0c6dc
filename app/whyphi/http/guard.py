"""Who may call a route. It is checked before the body is read."""

from collections.abc import Callable, Coroutine
from inspect import get_annotations, iscoroutinefunction
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from whyphi.schemas.errors import NotFound, Unauthorized
from whyphi.schemas.keys import ROLES_WITH, Ability, Caller
from whyphi.service.access.keys import authenticate, hash_key
from whyphi.service.core import Service

_LONGEST_PATH = 1000


def new_router(tag: str) -> APIRouter:
    return APIRouter(
        route_class=GuardedRoute, tags=[tag], generate_unique_id_function=lambda route: route.name
    )


def allow(ability: Ability | None, **openapi: Any) -> dict[str, Any]:
    """A route's `openapi_extra`, which is also what guards it. `None` needs no key."""
    if ability is None:
        return {"x-ability": None, "security": [], **openapi}
    return {"x-ability": ability, "x-roles": list(ROLES_WITH[ability]), **openapi}


def service_of(request: Request) -> Service:
    service: Service = request.state.service
    return service


def context(request: Request) -> tuple[Service, Caller]:
    """The first two arguments of every use case."""
    return service_of(request), request.state.caller


class GuardedRoute(APIRoute):
    """A route that doesn't say who may call it fails as it is declared."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        ability: Ability | None = (self.openapi_extra or {})["x-ability"]
        # For a route that has no parameters and writes its response, FastAPI has nothing to do.
        is_plain = get_annotations(self.endpoint) == {"request": Request, "return": Response}
        is_plain &= iscoroutinefunction(self.endpoint)
        handle = self.endpoint if is_plain else super().get_route_handler()

        async def handle_guarded(request: Request) -> Response:
            if ability is not None:
                request.state.caller = caller = await _caller(request)
                caller.require(ability)
            path = request.scope["path"]
            if "\x00" in path or len(path) > _LONGEST_PATH:
                raise NotFound("Nothing has such a name.")
            return await handle(request)

        return handle_guarded


async def _caller(request: Request) -> Caller:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not key.strip():
        raise Unauthorized("Send a key, as the header `Authorization: Bearer KEY`.")
    return await authenticate(service_of(request), hash_key(key.strip()))
