"""Adds the console to the application. Its routes are not FastAPI's, so OpenAPI leaves them out."""

from fastapi import FastAPI
from starlette.staticfiles import StaticFiles

from whyphi.schemas.errors import NotFound
from whyphi.web.pages import audit, explanations, jobs, models, signing_in, traffic, what_if
from whyphi.web.visits import Pages, Response, Visit

_rest = Pages()


@_rest.get("/console{rest:path}", "read")
async def no_such_page(visit: Visit) -> Response:
    raise NotFound("There is no page at this address.")


def add_console(app: FastAPI) -> None:
    app.mount("/console/static", StaticFiles(packages=[("whyphi.web", "static")]))
    for module in (explanations, what_if, models, traffic, jobs, audit, signing_in):
        app.router.routes += module.pages.routes
    app.router.routes += _rest.routes
