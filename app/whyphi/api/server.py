"""Runs the application under uvicorn, in one process or several."""

import atexit
import gc
import logging
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from whyphi.api.connections import BoundedProtocol, connection_limit
from whyphi.api.logs import flush_log, start_logging
from whyphi.schemas.errors import Unavailable
from whyphi.schemas.keys import ADMIN_KEY_FILE
from whyphi.service.operations.maintenance import serving_store
from whyphi.service.settings import SIGNING_KEY_FILE, Settings

if TYPE_CHECKING:
    from fastapi import FastAPI

logger = logging.getLogger(__name__)

# After the drain, for threads that still work on requests that were given up.
_CLOSING_SECONDS = 10


def serve(settings: Settings) -> None:
    """Returns or exits once stopped. What keeps it from starting is raised as a `WhyphiError`."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _exit_cleanly)
    with closing(_listen(settings.host, settings.port)) as listener, serving_store(settings):
        start_logging()
        _announce(settings, listener)
        if settings.workers == 1:
            uvicorn.Server(_config(settings, partial(_worker_app, settings, None))).run([listener])
            return
        with tempfile.TemporaryDirectory(prefix="whyphi-metrics-") as shared:
            config = _config(settings, partial(_worker_app, settings, Path(shared)))
            supervisor = _Supervisor(config, sockets=[listener])
            supervisor.run()
        if any(worker.exitcode == STARTUP_FAILURE for worker in supervisor.processes):
            sys.exit(STARTUP_FAILURE)


class _Supervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        # While the parent holds a worker's end of its pipe, a worker that dies during a health
        # check looks only slow, and is not replaced until the check times out.
        for worker in self.processes:
            worker.child_conn.close()
        super().keep_subprocess_alive()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        detail = f"Can't listen on port {port} of {host}: {cause}. Choose another --port or --host."
        raise Unavailable(detail, code="address_unavailable") from error


def _announce(settings: Settings, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    folder = settings.data_dir.resolve()
    admin = "WHYPHI_ADMIN_KEY" if settings.admin_key else folder / ADMIN_KEY_FILE
    logger.info("Listening on %s. The admin key is in %s", url, admin)
    if settings.database_url and not settings.signing_key:
        logger.warning(
            "The signing key is in %s, and no server starts without it. Unless that file is kept "
            "elsewhere too, set WHYPHI_SIGNING_KEY to its content",
            folder / SIGNING_KEY_FILE,
        )


def _config(settings: Settings, make_app: Any) -> uvicorn.Config:
    return uvicorn.Config(
        make_app,
        factory=True,
        workers=settings.workers,
        http=partial(BoundedProtocol, limit=connection_limit()),  # type: ignore[arg-type]
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,  # it would hold callers' ids, which are in paths and queries
        server_header=False,
        # Longer than load balancers keep an idle connection, so that it is they who close it.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=settings.drain_seconds,
        timeout_worker_healthcheck=60,
    )


def _worker_app(settings: Settings, shared: Path | None) -> "FastAPI":
    """Sets up a process that serves requests."""
    if shared is not None:
        start_logging()
        threading.Thread(target=_follow_parent, args=[shared], name="parent", daemon=True).start()
    atexit.register(_abandon_compiling)
    # A request gives up the GIL a dozen times, and waits this long for it each time that a
    # batch's thread has it. The default is 5 ms.
    sys.setswitchinterval(0.0002)
    # Imports and batches make many objects and little garbage.
    gc.set_threshold(20_000)
    # Requests and jobs are what runs in parallel. Libraries read these as they are imported.
    for pool in ("OMP", "OPENBLAS", "MKL"):
        os.environ.setdefault(f"{pool}_NUM_THREADS", "1")
    # Child processes share the log, and a library's warning may quote a row.
    os.environ["PYTHONWARNINGS"] = "ignore"
    from whyphi.api.app import create_app

    return create_app(settings, shared_metrics=shared, on_drained=_limit_closing)


def _exit_cleanly(*_: object) -> None:
    """While it serves, uvicorn takes the signal instead, and passes it on once it has drained."""
    sys.exit(0)


def _follow_parent(shared: Path) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    shutil.rmtree(shared, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)


def _limit_closing() -> None:
    def give_up() -> None:
        logger.error("Work that outlasted the drain is abandoned")
        flush_log()
        os._exit(1)

    timer = threading.Timer(_CLOSING_SECONDS, give_up)
    timer.daemon = True
    timer.start()


def _abandon_compiling() -> None:
    """The compiler can't be interrupted, and crashes if the process is dismantled around it."""
    if any(thread.name == "warm-up" for thread in threading.enumerate()):
        flush_log()
        os._exit(0)
