"""The ASGI application."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import cache
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from whyphi import __version__
from whyphi.api.middleware import Observed
from whyphi.api.openapi import build_document
from whyphi.api.problems import add_problem_handlers
from whyphi.api.routes import (
    audit,
    cohorts,
    erasure,
    explain,
    health,
    jobs,
    keys,
    kserve,
    metrics,
    models,
    records,
    views,
)
from whyphi.http.bodies import open_body_budgets
from whyphi.service.core import Service
from whyphi.service.operations.background_tasks import BackgroundTasks
from whyphi.service.operations.metrics import Metrics
from whyphi.service.settings import Settings
from whyphi.web.console import add_console

# Routes are tried in order, so the busiest come first.
_ROUTERS = (
    explain,
    kserve,
    models,
    records,
    jobs,
    views,
    cohorts,
    audit,
    erasure,
    keys,
    health,
    metrics,
)


def create_app(
    settings: Settings | None = None,
    *,
    shared_metrics: Path | None = None,
    on_drained: Callable[[], None] = lambda: None,
) -> FastAPI:
    """Build the ASGI application: the routes, the console and the service behind them.

    `on_drained` is called when the last request has ended, before anything is closed.
    """

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
        with (
            closing(Service(settings or Settings())) as service,
            closing(BackgroundTasks(service)) as upkeep,
            closing(Metrics(service, shared_metrics)) as counts,
        ):
            budgets = open_body_budgets(service.settings)
            yield {"service": service, "upkeep": upkeep, "metrics": counts, "budgets": budgets}
            on_drained()

    app = FastAPIOffline(
        title="whyphi",
        version=__version__,
        description="Says why a model made one prediction, with Shapley values.",
        redoc_url=None,
        lifespan=lifespan,
        routes=[route for module in _ROUTERS for route in module.router.routes],
        swagger_ui_parameters={"validatorUrl": None},
        # Its traces and logs would hold paths and exceptions' messages, and so callers' ids.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.openapi = cache(lambda: build_document(app))  # type: ignore[method-assign]
    add_problem_handlers(app)
    add_console(app)
    app.add_middleware(Observed)
    return app
