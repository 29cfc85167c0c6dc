"""Adds the console to the application. Its routes are not FastAPI's, so OpenAPI leaves them out."""

from fastapi import FastAPI
from starlette.staticfiles import StaticFiles

from whyphi.schemas.errors import NotFound
from whyphi.web.pages import (
    audit,
    compare,
    explanations,
    jobs,
    models,
    search,
    signing_in,
    traffic,
    what_if,
)
from whyphi.web.visits import Pages, Response, Visit, redirect

_MODULES = search, explanations, what_if, compare, models, traffic, jobs, audit, signing_in

_rest = Pages()


@_rest.get("/console{rest:path}", "read")
async def no_such_page(visit: Visit) -> Response:
    """A button's address stays in the browser's bar. Opened again, it leads to its page."""
    path = visit.request.url.path.rstrip("/")
    for route in (route for module in _MODULES for route in module.pages.routes):
        if route.methods == {"POST"} and route.path_regex.match(path):
            return redirect(path.rpartition("/")[0])
    if path == "/console":
        return redirect("/")
    raise NotFound("There is no page at this address.")


def add_console(app: FastAPI) -> None:
    app.mount("/console/static", StaticFiles(packages=[("whyphi.web", "static")]))
    for module in _MODULES:
        app.router.routes += module.pages.routes
    app.router.routes += _rest.routes
