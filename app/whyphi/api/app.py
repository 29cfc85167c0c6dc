"""The ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import cache
from typing import Any

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from whyphi import __version__
from whyphi.api.openapi import build_document
from whyphi.api.problems import add_problem_handlers
from whyphi.api.routes import audit, erasure, explain, health, jobs, keys, models, records, views
from whyphi.service.core import Service
from whyphi.service.settings import Settings
from whyphi.service.upkeep import Upkeep
from whyphi.web.console import add_console

# Routes are tried in order, so the busiest come first.
_ROUTERS = (explain, models, records, jobs, views, audit, erasure, keys, health)


def create_app(settings: Settings | None = None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
        with (
            closing(Service(settings or Settings())) as service,
            closing(Upkeep(service)) as upkeep,
        ):
            yield {"service": service, "upkeep": upkeep}

    app = FastAPIOffline(
        title="whyphi",
        version=__version__,
        description="Says why a model made one prediction, with Shapley values.",
        redoc_url=None,
        lifespan=lifespan,
        routes=[route for module in _ROUTERS for route in module.router.routes],
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.openapi = cache(lambda: build_document(app))  # type: ignore[method-assign]
    add_problem_handlers(app)
    add_console(app)
    return app
