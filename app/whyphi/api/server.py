"""Runs the application under uvicorn."""

import uvicorn

from whyphi.api.app import create_app
from whyphi.service.settings import Settings


def serve(settings: Settings) -> None:
    # uvicorn's access log would hold callers' ids, which are in paths and queries.
    uvicorn.run(create_app(settings), host=settings.host, port=settings.port, access_log=False)
