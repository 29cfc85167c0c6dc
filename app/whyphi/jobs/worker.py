"""What a worker does with a block. It has no store: files come to it on request, and stay."""

import gc
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
from cachetools import TTLCache

from whyphi import __version__
from whyphi.audit.replay import compare, rerun, unavailable
from whyphi.explain.engine import Engine
from whyphi.explain.plan import Plan
from whyphi.explain.result import Explanations
from whyphi.jobs.pieces import as_row_error
from whyphi.jobs.spec import JobSpec, read_spec
from whyphi.models.policy import ModelPolicy
from whyphi.records.issuing import Chunk, issue
from whyphi.records.record import IdHasher, Record
from whyphi.records.recourse import issue_recourse
from whyphi.registry.cache import EngineCache, give_back_memory
from whyphi.schemas.errors import InvalidInput, Problem, Unavailable, WhyphiError
from whyphi.schemas.records import Replay
from whyphi.schemas.recourse import RecourseQuestion
from whyphi.shapley.arrays import Floats
from whyphi.shapley.enumeration import solve_block, solve_with_pairs
from whyphi.shapley.game import Game, Solution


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


class PartialSum(NamedTuple):
    """How far the enumeration of a row has come, for one plan."""

    hybrids: int = 0
    phi: list[float] | None = None  # and after it the matrix of pairs, if they were asked for
    error: dict[str, Any] | None = None  # a `Problem`


class Task:
    """A block, with all that it takes. Not a tuple, which Dask would search and log."""

    def __init__(
        self,
        config: WorkerConfig,
        spec: tuple[str, bytes],
        first_row: int,
        chunk: Chunk,
        work: HybridRange | dict[int, PartialSum],
    ) -> None:
        self.config = config
        self.spec = spec  # the arguments of `read_spec`
        self.first_row = first_row
        self.chunk = chunk
        self.work = work  # to answer rows: the sums by plan, if it is one row that was split
        self.files: dict[str, bytes] = {}


class Outcome(NamedTuple):
    seconds: float = 0.0  # less the time to load
    terms: Floats | None = None  # for each grain, what it adds to `PartialSum.phi`
    row_error: dict[str, Any] | None = None  # a `Problem` that costs only the row
    records: list[Record] | None = None
    replay: Replay | None = None
    missing_file: str | None = None  # send the task again, with the file of this hash
    failure: Problem | None = None
    trace: str | None = None  # of an unforeseen failure, for the server's log


class _MissingFile(Exception):
    pass


# Jobs with an inline background, whose engine is dear to build and is in no `EngineCache`.
_InlineJobs = TTLCache[tuple[str, bytes], tuple[JobSpec, Engine, Plan]]


class _WorkerCache:
    """All that a worker's process keeps from one block to the next."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Servers that share a Dask cluster may have different policies, so each has its own models.
        self._caches: dict[bytes, tuple[EngineCache, _InlineJobs]] = {}
        self._this_thread = threading.local()  # Dask may run several tasks in one process

    def open(self, task: Task) -> tuple[JobSpec, Engine, Plan]:
        """Load a task's spec, engine and plan. Raise `_MissingFile` if a needed file is absent."""
        with self._lock:
            engines, inline_jobs = self._caches_for(task.config)
            if job := inline_jobs.get(task.spec):
                return job
        spec = read_spec(*task.spec)
        self._this_thread.files = task.files
        try:
            job = spec, *spec.load(engines)
        finally:
            del self._this_thread.files
        if job[1] not in engines:
            job[1].prepare(job[2])  # so that its size is known
            with self._lock:
                inline_jobs[task.spec] = job
        return job

    def clear(self) -> None:
        with self._lock:
            self._caches.clear()

    def _caches_for(self, config: WorkerConfig) -> tuple[EngineCache, _InlineJobs]:
        if (key := _settings_key(config)) not in self._caches:
            sizes = {"max_bytes": config.cache_bytes, "memory_budget": config.memory_budget}
            room = config.cache_bytes // 2

            def size_of(job: tuple[JobSpec, Engine, Plan]) -> int:
                return min(max(job[1].nbytes, room // 8), room)  # so that one to eight fit

            engines = EngineCache(self._read_file, config.policy, **sizes)
            self._caches[key] = engines, TTLCache(room, ttl=60, getsizeof=size_of)
        return self._caches[key]

    def _read_file(self, sha256: str) -> bytes:
        files: dict[str, bytes] = self._this_thread.files
        if sha256 not in files:
            raise _MissingFile(sha256)
        return files[sha256]


_worker_cache = _WorkerCache()


def forget_models() -> None:
    """Free the memory of every model that this process has loaded and is not using."""
    _worker_cache.clear()
    gc.collect()
    give_back_memory(0)


def run_block(task: Task) -> Outcome:
    """Compute one block. It never raises: the pool would log a message that may quote the row."""
    try:
        if task.config.version != __version__:
            raise Unavailable(
                f"A worker has whyphi {__version__}, and the server {task.config.version}. "
                "Install the same version on both.",
                code="worker_version",
            )
        spec, engine, plan = _worker_cache.open(task)
        start = time.perf_counter()
        if isinstance(task.work, HybridRange):
            outcome = _enumerate(engine, plan, task.chunk, task.work)
        elif question := spec.question:
            outcome = _search(spec, engine, plan, question, task)
        else:
            chunk, known = task.chunk, _enumerated(engine, plan, task.work)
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
    """An error's traceback and type, without its message, which may quote a row."""
    return "".join([*traceback.format_tb(error.__traceback__), type(error).__name__])


def _search(
    spec: JobSpec, engine: Engine, plan: Plan, question: RecourseQuestion, task: Task
) -> Outcome:
    if spec.kind == "replay":
        return Outcome(replay=rerun(spec.evidence, engine, plan, task.chunk.parsed))
    record = issue_recourse(spec.metadata, task.config.hasher, task.chunk, engine, question)
    return Outcome(records=[record])


def _enumerate(engine: Engine, plan: Plan, chunk: Chunk, hybrids: HybridRange) -> Outcome:
    part, start, stop, grain = hybrids
    try:
        with np.errstate(all="ignore"):
            [game] = engine.games(plan.parts[part], chunk.parsed.rows)
            solve = _block_with_pairs if plan.parts[part].options.interactions else solve_block
            terms = [solve(game, at, min(at + grain, stop)) for at in range(start, stop, grain)]
    except InvalidInput as error:
        return Outcome(row_error=error.problem().model_dump())
    return Outcome(terms=np.array(terms))


def _block_with_pairs(game: Game, start: int, stop: int) -> Floats:
    solution = solve_with_pairs(game, start, stop)
    assert solution.pairs is not None
    return np.append(solution.phi, solution.pairs)


def _enumerated(
    engine: Engine, plan: Plan, sums: dict[int, PartialSum]
) -> dict[int, Solution | InvalidInput]:
    for _, _, error in sums.values():
        if error is not None:  # the row is lost, so no part of its plan is worth more work
            return dict.fromkeys(range(len(plan.parts)), as_row_error(error))
    solutions: dict[int, Solution | InvalidInput] = {}
    for part, (hybrids, numbers, _) in sums.items():
        lines = np.array(numbers, float).reshape(-1, len(engine.players.names))
        pairs = lines[1:] if len(lines) > 1 else None
        solutions[part] = Solution(lines[0], evaluations=hybrids, pairs=pairs)
    return solutions


def _answer(spec: JobSpec, engine: Engine, result: Explanations, task: Task) -> Outcome:
    if spec.kind != "replay":
        issued = issue(spec.metadata, task.config.hasher, task.chunk, result, task.first_row)
        records = [record for _, piece in issued for record in piece]
        if spec.kind == "backtest":
            records = [record._replace(kind="backtest") for record in records]
        return Outcome(records=records)
    if error := result.errors.get(0):  # its detail may quote the row, and would be kept
        return Outcome(replay=unavailable(f"The row now fails, with {error.code!r}."))
    return Outcome(replay=compare([spec.evidence], result, engine)[0])


def _settings_key(config: WorkerConfig) -> bytes:
    """Keyed by the store's hasher, since another store has other models of the same name."""
    settings = [vars(config.policy), config.cache_bytes, config.memory_budget]
    spelt = orjson.dumps(
        settings,
        default=lambda each: str(each) if isinstance(each, Path) else each.get_secret_value(),
    )
    return config.hasher(b"worker config", spelt) or b""
