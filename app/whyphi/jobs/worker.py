"""What a worker does with a block. It has no store: files come to it on request, and stay."""

import threading
import time
import traceback
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import orjson
from cachetools import TTLCache, cached

from whyphi import __version__
from whyphi.audit.replay import compare, unavailable
from whyphi.explain.engine import Engine
from whyphi.explain.plan import Plan
from whyphi.explain.result import Explanations
from whyphi.jobs.pieces import as_row_error
from whyphi.jobs.spec import JobSpec, read_spec
from whyphi.models.policy import ModelPolicy
from whyphi.records.issuing import Chunk, issue
from whyphi.records.record import IdHasher, Record
from whyphi.registry.cache import EngineCache
from whyphi.schemas.errors import InvalidInput, Problem, Unavailable, WhyphiError
from whyphi.schemas.records import Replay
from whyphi.shapley.arrays import Floats
from whyphi.shapley.enumeration import solve_block
from whyphi.shapley.game import Solution


class WorkerConfig(NamedTuple):
    """What a server's workers need of its settings."""

    policy: ModelPolicy
    hasher: IdHasher
    cache_bytes: int
    memory_budget: int
    version: str = __version__


class HybridRange(NamedTuple):
    """A block that enumerates a range of one row's hybrids, for one part of the plan."""

    plan: int
    start: int
    stop: int
    grain: int


class Sum(NamedTuple):
    """How far the enumeration of a row has come, for one plan."""

    hybrids: int = 0
    phi: list[float] | None = None
    error: dict[str, Any] | None = None  # a `Problem`


class Task:
    """A block, with all that it takes. Not a tuple, which Dask would search and log."""

    def __init__(
        self,
        config: WorkerConfig,
        spec: tuple[str, bytes],
        first_row: int,
        chunk: Chunk,
        work: HybridRange | dict[int, Sum],
    ) -> None:
        self.config = config
        self.spec = spec  # the arguments of `read_spec`
        self.first_row = first_row
        self.chunk = chunk
        self.work = work  # to answer rows: the sums by plan, if it is one row that was split
        self.files: dict[str, bytes] = {}


class Outcome(NamedTuple):
    seconds: float = 0.0  # less the time to load
    terms: Floats | None = None  # (grains, players)
    row_error: dict[str, Any] | None = None  # a `Problem` that costs only the row
    records: list[Record] | None = None
    replay: Replay | None = None
    missing_file: str | None = None  # send the task again, with the file of this hash
    failure: Problem | None = None
    trace: str | None = None  # of an unforeseen failure, for the server's log


class _MissingFile(Exception):
    pass


_files: ContextVar[Mapping[str, bytes]] = ContextVar("files")


def run_block(task: Task) -> Outcome:
    """Never raises, since an engine would log what the exception says about the row."""
    _files.set(task.files)
    try:
        if task.config.version != __version__:
            raise Unavailable(
                f"A worker has whyphi {__version__}, and the server {task.config.version}. "
                "Install the same version on both.",
                code="worker_version",
            )
        spec, engine, plan = _open(task)
        start = time.perf_counter()
        if isinstance(task.work, HybridRange):
            outcome = _enumerate(engine, plan, task.chunk, task.work)
        else:
            chunk, known = task.chunk, _enumerated(plan, task.work)
            result = engine.explain(plan, chunk.parsed, expected=chunk.expected(), enumerated=known)
            outcome = _answer(spec, engine, result, task)
        return outcome._replace(seconds=time.perf_counter() - start)
    except _MissingFile as error:
        return Outcome(missing_file=str(error))
    except InvalidInput as error:
        detail = "A worker refused what the server accepted. Check that their libraries agree."
        return Outcome(failure=InvalidInput(detail, code=error.code).problem())
    except WhyphiError as error:
        return Outcome(failure=error.problem())
    except Exception as error:
        return Outcome(failure=FAULT, trace=trace_of(error))


FAULT = WhyphiError("This is a fault in whyphi. The server's log says where.").problem()


def trace_of(error: BaseException) -> str:
    """Without its message, which may quote a row."""
    return "".join([*traceback.format_tb(error.__traceback__), type(error).__name__])


def _enumerate(engine: Engine, plan: Plan, chunk: Chunk, hybrids: HybridRange) -> Outcome:
    part, start, stop, grain = hybrids
    try:
        with np.errstate(all="ignore"):
            [game] = engine.games(plan.parts[part], chunk.parsed.rows)
            terms = [
                solve_block(game, at, min(at + grain, stop)) for at in range(start, stop, grain)
            ]
    except InvalidInput as error:
        return Outcome(row_error=error.problem().model_dump())
    return Outcome(terms=np.array(terms))


def _enumerated(plan: Plan, sums: dict[int, Sum]) -> dict[int, Solution | InvalidInput]:
    for _, _, error in sums.values():
        if error is not None:  # the row is lost, so no part of its plan is worth more work
            return dict.fromkeys(range(len(plan.parts)), as_row_error(error))
    return {
        part: Solution(np.array(phi, float), evaluations=hybrids)
        for part, (hybrids, phi, _) in sums.items()
    }


def _answer(spec: JobSpec, engine: Engine, result: Explanations, task: Task) -> Outcome:
    if spec.kind != "replay":
        issued = issue(spec.metadata, task.config.hasher, task.chunk, result, task.first_row)
        return Outcome(records=[record for _, record in issued])
    if error := result.errors.get(0):  # its detail may quote the row, and would be kept
        return Outcome(replay=unavailable(f"The row now fails, with {error.code!r}."))
    return Outcome(replay=compare(spec.evidence, result, engine))


# Kept briefly, since the next block is likely of the same job and an inline background is dear.
@cached(TTLCache(maxsize=8, ttl=60), key=lambda task: task.spec, lock=threading.Lock())
def _open(task: Task) -> tuple[JobSpec, Engine, Plan]:
    spec = read_spec(*task.spec)
    return spec, *spec.load(_engines(task.config))


# Servers that share a Dask cluster may trust different types, so they don't share loaded models.
@cached({}, key=lambda config: _settings_key(config), lock=threading.Lock())
def _engines(config: WorkerConfig) -> EngineCache:
    return EngineCache(
        _read_file, config.policy, max_bytes=config.cache_bytes, memory_budget=config.memory_budget
    )


def _settings_key(config: WorkerConfig) -> bytes:
    """Keyed by the store's hasher, since another store has other models of the same name."""
    settings = [vars(config.policy), config.cache_bytes, config.memory_budget]
    spelt = orjson.dumps(settings, default=lambda secret: secret.get_secret_value())
    return config.hasher(b"outfit", spelt) or b""


def _read_file(sha256: str) -> bytes:
    if sha256 not in _files.get():
        raise _MissingFile(sha256)
    return _files.get()[sha256]
