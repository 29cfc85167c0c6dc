"""The server's side: starts workers for one model, lends them to callers, and replaces them."""

import json
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.worker import channel, confinement
from whyphi.models.runtimes.worker.environments import Environment, environment_for
from whyphi.models.runtimes.worker.requirements import Requirements
from whyphi.models.watch import stop_if_unwanted
from whyphi.schemas.errors import (
    InvalidInput,
    ModelRefused,
    RemoteFailure,
    RemoteTimeout,
    WhyphiError,
)
from whyphi.shapley.arrays import Floats
from whyphi.tables.rows import Rows

FORBIDDEN = (
    "The model runs its owner's Python code, which WHYPHI_MODEL_CODE forbids here. Serve it "
    "yourself, and register it as `remote`."
)
_PATIENCE = 0.02  # seconds that a caller waits for a busy worker before another is started
_LOOK_SECONDS = 0.25  # how often a waiting call checks that it is still wanted
_IDLE_SECONDS = 60  # after which all but one of a model's workers end
_MESSAGE_BYTES = 1 << 16
# One thread each makes sums repeatable, and joblib must not look for other processes.
_VARIABLES = {
    **{f"{pool}_NUM_THREADS": "1" for pool in ("OMP", "OPENBLAS", "MKL", "NUMBA")},
    **{"JOBLIB_MULTIPROCESSING": "0", "PYTHONHASHSEED": "0", "PYTHONUTF8": "1"},
}


def require_code_allowed(policy: ModelPolicy) -> None:
    """Raises `ModelRefused` unless a model's own code may run here."""
    if policy.model_code == "forbidden":
        raise ModelRefused(FORBIDDEN)
    if policy.model_code == "confined" and (failure := confinement.self_test()) is not None:
        raise ModelRefused(
            f"The model runs its owner's Python code, and this machine can't confine it: {failure}"
            ". An operator who trusts everyone who registers models can set "
            "WHYPHI_MODEL_CODE=unconfined."
        )


def refuse_exposure(readable: list[str], policy: ModelPolicy) -> None:
    if policy.data_dir is not None and (holder := confinement.exposes(readable, policy.data_dir)):
        raise ModelRefused(
            f"The data directory is inside {holder}, which a model's code can read. The operator "
            "can move WHYPHI_DATA_DIR out of it."
        )


class WorkerPool:
    """Up to `policy.code_workers` processes that have loaded one model. They end with the pool.

    `task` and `data` are what `loading.load` takes. The first worker has loaded the model
    once the pool is made, or else `ModelRefused` is raised.
    """

    def __init__(
        self,
        task: dict[str, Any],
        data: bytes,
        requirements: Requirements | None,
        policy: ModelPolicy,
    ) -> None:
        require_code_allowed(policy)
        self._task, self._data, self._requirements, self._policy = task, data, requirements, policy
        self._changed = threading.Condition()
        self._idle = [self._start()]  # the most recently used is last
        self._count = 1  # of workers that are idle, busy or starting
        self._is_starting = False
        self._failed_start: WhyphiError | None = None

    def call(self, name: str, width: int, rows: Rows) -> Floats:
        """The (rows, width) outputs of one of the functions that `loading.load` returned."""
        return self.transform(name, width, rows).values

    def transform(self, name: str, width: int, rows: Rows) -> Rows:
        """As `call`, for a function that gives rows. Their codes have not been checked."""
        if not len(rows.values):
            return Rows(np.empty((0, width)))
        worker = self._take()
        try:
            return worker.call(name, width, rows)
        finally:
            self._give_back(worker)

    def _start(self) -> "_Worker":
        environment = environment_for(self._requirements, self._policy)
        worker = _Worker(environment, self._policy)
        worker.load(self._task, self._data)
        return worker

    def _take(self) -> "_Worker":
        with self._changed:
            earlier_failure, has_waited = self._failed_start, False
            while True:
                stop_if_unwanted()
                while self._idle:
                    if (worker := self._idle.pop()).is_alive():
                        return worker
                    self._count -= 1
                if (failure := self._failed_start) is not earlier_failure and not self._count:
                    raise RemoteFailure(
                        f"The model no longer loads. {failure}", code="model_crashed"
                    )
                has_room = self._count < self._policy.code_workers and not self._is_starting
                if has_room and (has_waited or not self._count):
                    # In a thread, since a busy worker is often free long before a new one is.
                    self._count, self._is_starting = self._count + 1, True
                    threading.Thread(target=self._add_worker, daemon=True).start()
                has_waited = not self._changed.wait(_PATIENCE if has_room else _LOOK_SECONDS)

    def _add_worker(self) -> None:
        worker, failure = None, None
        try:
            worker = self._start()
        except Exception as error:
            failure = error if isinstance(error, WhyphiError) else WhyphiError(repr(error))
        with self._changed:
            self._is_starting = False
            if worker is None:
                self._count, self._failed_start = self._count - 1, failure
            else:
                self._idle.append(worker)
            self._changed.notify_all()

    def _give_back(self, worker: "_Worker") -> None:
        with self._changed:
            worker.last_used = time.monotonic()
            self._idle.append(worker)
            if worker.last_used - self._idle[0].last_used > _IDLE_SECONDS:
                self._idle[0].stop()
            alive = [each for each in self._idle if each.stop.alive]
            self._count -= len(self._idle) - len(alive)
            self._idle = alive
            self._changed.notify_all()


class _Worker:
    """One process. Nothing that it sends is trusted, and any fault of its own ends it."""

    def __init__(self, environment: Environment, policy: ModelPolicy) -> None:
        is_confined = policy.model_code != "unconfined"
        if is_confined:
            refuse_exposure(environment.readable(), policy)
        self._policy = policy
        self.last_used = time.monotonic()
        scratch = tempfile.mkdtemp(prefix="whyphi-worker-")
        memory = policy.code_memory_mb * 2**20
        limits = confinement.Limits(environment.readable(), scratch, memory, is_confined)
        self._channel, theirs = socket.socketpair()
        script = str(Path(__file__).with_name("boot.py"))
        setup = json.dumps([theirs.fileno(), environment.sites, environment.modules])
        with theirs:
            self._process = subprocess.Popen(
                confinement.command(limits, [environment.python, "-SPB", script, setup]),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,  # only until it has started
                cwd=scratch,
                env=confinement.loader_variables()
                | _VARIABLES
                | dict.fromkeys(("HOME", "TMPDIR"), scratch)
                | {"USER": "whyphi"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the server, whose exit then ends this
            )
        self.stop = weakref.finalize(self, _stop, self._process, self._channel, scratch)

    def is_alive(self) -> bool:
        if self._process.poll() is not None:
            self.stop()
        return self.stop.alive

    def load(self, task: dict[str, Any], data: bytes) -> None:
        try:
            self._ask(task, data, 0, self._policy.load_seconds, "WHYPHI_LOAD_SECONDS")
        except WhyphiError as error:
            self.stop()
            raise ModelRefused(error.detail) from None

    def call(self, name: str, width: int, rows: Rows) -> Rows:
        count, seconds = len(rows.values), self._policy.code_seconds
        header = {"name": name, "rows": count, "unseen": rows.unseen}
        body = rows.values.astype(np.float64, copy=False).tobytes()
        answer, unseen = self._ask(header, body, 8 * count * width, seconds, "WHYPHI_CODE_SECONDS")
        return Rows(np.frombuffer(answer, np.float64).reshape(count, width), tuple(unseen))

    def _ask(
        self, header: dict[str, Any], body: bytes, size: int, seconds: float, setting: str
    ) -> tuple[bytearray, list[Any]]:
        """Send a message, and return the `size` bytes of its answer and the labels with them."""
        labels = 2 * size + sum(12 * len(str(label)) + 4 for label in header.get("unseen", ()))
        deadline = time.monotonic() + seconds
        try:
            channel.send(self._channel, header | {"seconds": seconds}, body, deadline)
            outcome, answer = channel.receive(
                self._channel, size + labels + _MESSAGE_BYTES, deadline
            )
        except TimeoutError:
            self.stop()
            raise RemoteTimeout(
                f"The model's code took more than {seconds:g} seconds, and was stopped. The "
                f"operator can raise {setting}.",
                code="model_timed_out",
            ) from None
        except (EOFError, OSError):
            raise self._crash(f"crashed ({self._cause_of_death()})") from None
        except (ValueError, RecursionError):
            outcome, answer = None, bytearray()
        match outcome:
            case {"ok": True, "unseen": list(unseen)} if len(answer) == size:
                return answer, unseen
            case {"refusal": str(detail), "code": "invalid_value" | "model_rejected_input" as code}:
                raise InvalidInput(detail[:2000], code=code)
        self.stop()
        if outcome == {"out_of_memory": True}:
            raise self._crash("ran out of memory")
        raise RemoteFailure(
            "The model's code gave an answer of the wrong size.", code="model_crashed"
        )

    def _cause_of_death(self) -> str:
        self._process.kill()
        status = self._process.wait()
        assert self._process.stderr is not None
        said = self._process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        self.stop()
        if status < 0:
            return str(signal.strsignal(-status))
        return said[:300] or f"exit status {status}"

    def _crash(self, what: str) -> RemoteFailure:
        return RemoteFailure(
            f"The model's code {what}. If it needs more than {self._policy.code_memory_mb:,} MB, "
            "the operator can raise WHYPHI_CODE_MEMORY_MB.",
            code="model_crashed",
        )


def _stop(process: "subprocess.Popen[bytes]", channel: socket.socket, scratch: str) -> None:
    with process, channel:  # which close, and wait for the process
        process.kill()
    shutil.rmtree(scratch, ignore_errors=True)
