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
from whyphi.audit.issuing import Chunk, Heading, Issuer
from whyphi.audit.records import IdHasher, Record
from whyphi.audit.replay import compare, unavailable
from whyphi.explain.answers import Inquiry
from whyphi.explain.engine import Plan
from whyphi.explain.solving import Solving
from whyphi.jobs.briefs import Brief
from whyphi.jobs.pieces import as_row_error
from whyphi.models.policy import ModelPolicy
from whyphi.registry.cache import EngineCache
from whyphi.schemas.errors import InvalidInput, Problem, Unavailable, WhyphiError
from whyphi.schemas.records import Replay
from whyphi.shapley.arrays import Floats
from whyphi.shapley.exact import solve_block
from whyphi.shapley.game import Solution


class Outfit(NamedTuple):
    """What a server's workers need of its settings."""

    policy: ModelPolicy
    hasher: IdHasher
    cache_bytes: int
    memory_budget: int
    version: str = __version__


class Hybrids(NamedTuple):
    """A block that enumerates a range of one row's hybrids, for one of the inquiry's plans."""

    plan: int
    start: int
    stop: int
    grain: int


class Sum(NamedTuple):
    """How far the enumeration of a row has come, for one plan."""

    hybrids: int = 0
    phi: list[float] | None = None
    error: dict[str, Any] | None = None  # a `Problem`


class Order:
    """A block, with all that it takes. Not a tuple, which Dask would search and log."""

    def __init__(
        self,
        outfit: Outfit,
        brief: bytes,
        first_row: int,
        chunk: Chunk,
        work: Hybrids | dict[int, Sum],
    ) -> None:
        self.outfit = outfit
        self.brief = brief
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
    missing_file: str | None = None  # send the order again, with the file of this hash
    failure: Problem | None = None
    trace: str | None = None  # of an unforeseen failure, for the server's log


class _MissingFile(Exception):
    pass


_files: ContextVar[Mapping[str, bytes]] = ContextVar("files")


def run_block(order: Order) -> Outcome:
    """Never raises, since an engine would log what the exception says about the row."""
    _files.set(order.files)
    try:
        if order.outfit.version != __version__:
            raise Unavailable(
                f"A worker has whyphi {__version__}, and the server {order.outfit.version}. "
                "Install the same version on both.",
                code="worker_version",
            )
        brief, inquiry = _open(order)
        start = time.perf_counter()
        if isinstance(order.work, Hybrids):
            outcome = _enumerate(inquiry, order.chunk, order.work)
        else:
            outcome = _answer(brief, _knowing(inquiry, order.work), order)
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


def _enumerate(inquiry: Inquiry, chunk: Chunk, hybrids: Hybrids) -> Outcome:
    plan, start, stop, grain = hybrids
    try:
        with np.errstate(all="ignore"):
            game = Solving(inquiry.engine, inquiry.plans()[plan]).game(chunk.parsed.rows)
            terms = [
                solve_block(game, at, min(at + grain, stop)) for at in range(start, stop, grain)
            ]
    except InvalidInput as error:
        return Outcome(row_error=error.problem().model_dump())
    return Outcome(terms=np.array(terms))


def _knowing(inquiry: Inquiry, sums: dict[int, Sum]) -> Inquiry:
    plans = inquiry.plans()
    known: dict[Plan, Solution | InvalidInput] = {}
    for place, (hybrids, phi, error) in sums.items():
        if error is not None:  # the row is lost, so none of its plans is worth more work
            known = dict.fromkeys(plans, as_row_error(error))
            break
        known[plans[place]] = Solution(np.array(phi, float), evaluations=hybrids)
    return inquiry._replace(engine=inquiry.engine.knowing(known))


def _answer(brief: Brief, inquiry: Inquiry, order: Order) -> Outcome:
    chunk = order.chunk
    answers = inquiry.answer(chunk.parsed, chunk.expected())
    if brief.kind == "replay":
        if error := answers[0].get("error"):  # its detail may quote the row, and would be kept
            return Outcome(replay=unavailable(f"The row now fails, with {error['code']!r}."))
        return Outcome(replay=compare(brief.evidence, answers[0], inquiry))
    issuer = Issuer(Heading(**brief.heading), order.outfit.hasher)
    return Outcome(
        records=[
            issuer.row(order.first_row + index, answer, chunk.recorded_with(index, answer))[1]
            for index, answer in enumerate(answers)
        ]
    )


# Kept briefly, since the next block is likely of the same job and an inline background is dear.
@cached(TTLCache(maxsize=8, ttl=60), key=lambda order: order.brief, lock=threading.Lock())
def _open(order: Order) -> tuple[Brief, Inquiry]:
    brief = Brief(**orjson.loads(order.brief))
    return brief, brief.inquiry(_engines(order.outfit))


# Servers that share a Dask cluster may trust different types, so they don't share loaded models.
@cached({}, key=lambda outfit: _settings_key(outfit), lock=threading.Lock())
def _engines(outfit: Outfit) -> EngineCache:
    return EngineCache(
        _read_file, outfit.policy, max_bytes=outfit.cache_bytes, memory_budget=outfit.memory_budget
    )


def _settings_key(outfit: Outfit) -> bytes:
    """Keyed by the store's hasher, since another store has other models of the same name."""
    settings = [vars(outfit.policy), outfit.cache_bytes, outfit.memory_budget]
    spelt = orjson.dumps(settings, default=lambda secret: secret.get_secret_value())
    return outfit.hasher(b"outfit", spelt) or b""


def _read_file(sha256: str) -> bytes:
    if sha256 not in _files.get():
        raise _MissingFile(sha256)
    return _files.get()[sha256]
