"""Loaded models and prepared engines, within a budget of bytes."""

import ctypes
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from io import BytesIO
from typing import Any
from zipfile import ZipFile

from cachetools import Cache, LRUCache

from whyphi.explain.background.rows import Background
from whyphi.explain.engine import Engine
from whyphi.explain.plan import Plan
from whyphi.models.model import Model
from whyphi.models.package import open_package
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.errors import ModelRefused, Unavailable
from whyphi.schemas.explanations import Options
from whyphi.schemas.registry import VersionFacts

# More would keep warm models waiting for the GIL, and each takes memory outside the budget.
_PREPARED_AT_ONCE = 2
# What a worker's Python and libraries take. It ends when its model leaves the cache.
_WORKER_BYTES = 150 * 2**20
# glibc keeps what is freed in the pool of the thread that allocated it, until it is told otherwise.
give_back_memory = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


@dataclass
class CachedEngine:
    """A version with one of its backgrounds."""

    key: Hashable
    engine: Engine
    model_bytes: int
    preparing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def nbytes(self) -> int:
        return self.model_bytes + self.engine.nbytes


@dataclass
class _LoadedModel:
    model: Model
    nbytes: int


class EngineCache:
    """The least recently used entry goes first. Threads that want the same one share its load."""

    def __init__(
        self,
        read_file: Callable[[str], bytes],
        policy: ModelPolicy,
        *,
        max_bytes: int,
        memory_budget: int,
    ) -> None:
        self._read_file = read_file
        self._policy = policy
        self._memory_budget = memory_budget
        # An entry larger than the whole budget is kept alone, rather than loaded for every request.
        self._entries: LRUCache[Hashable, Any] = LRUCache(
            max_bytes, getsizeof=lambda entry: min(entry.nbytes, max_bytes)
        )
        self._loading: dict[Hashable, Future[Any]] = {}
        self._lock = threading.Lock()
        self._preparing = threading.Semaphore(_PREPARED_AT_ONCE)

    @property
    def nbytes(self) -> int:
        return int(self._entries.currsize)

    def __contains__(self, engine: Engine) -> bool:
        with self._lock:
            # Not through `values`, which would count as a use of each entry.
            entries = (Cache.__getitem__(self._entries, key) for key in self._entries)
            return any(getattr(each, "engine", None) is engine for each in entries)

    def peek(self, version: VersionFacts, background_sha256: str) -> CachedEngine | None:
        """The cached engine, or None if it would have to be loaded."""
        with self._lock:
            cached: CachedEngine | None = self._entries.get(_key(version, background_sha256))
        return cached

    def get(self, version: VersionFacts, background_sha256: str) -> CachedEngine:
        def load() -> CachedEngine:
            background = Background.from_bytes(self._read_file(background_sha256))
            model = self._model(version)
            return CachedEngine(key, self.engine(version, background), model.nbytes)

        key = _key(version, background_sha256)
        cached: CachedEngine = self._once(key, load)
        return cached

    def engine(
        self, version: VersionFacts, background: Background, *, tables: bool = True
    ) -> Engine:
        """Make an engine without caching it. Turn off `tables` for a few rows: they don't pay."""
        engine = Engine(
            self._model(version).model,
            background,
            version.groups,
            budgets=version.budgets,
            memory_budget=self._memory_budget if tables else 0,
        )
        for scale in engine.signature.units:
            engine.prepared(scale)
        return engine

    def new_engine(
        self, model: Model, background: Background, groups: Mapping[str, Sequence[str]]
    ) -> Engine:
        """Make an engine for a version that is being registered. Pass it to `keep` afterwards."""
        return Engine(model, background, groups, memory_budget=self._memory_budget)

    def keep(
        self, version: VersionFacts, background_sha256: str, engine: Engine, package: bytes = b""
    ) -> None:
        """Takes in the engine that a registration built, with its `package` if that is new too."""
        if package:
            model = _with_size(engine.model, package)
            self._once(version.package_sha256, lambda: model)
        key = _key(version, background_sha256)
        cached = self._once(key, lambda: CachedEngine(key, engine, self._model(version).nbytes))
        self.prepare(cached, cached.engine.plan(Options()))

    def prepare(self, cached: CachedEngine, plan: Plan) -> None:
        """Prepare a plan's solvers, and count their size."""
        if not cached.engine.is_prepared(plan):
            with cached.preparing, self._preparing:
                cached.engine.prepare(plan)
            with self._lock:
                self._entries[cached.key] = cached
            give_back_memory(0)

    def _model(self, version: VersionFacts) -> _LoadedModel:
        def load() -> _LoadedModel:
            package = self._read_file(version.package_sha256)
            try:
                return _with_size(open_package(package, self._policy), package)
            except ModelRefused as error:
                raise Unavailable(
                    f"Version {version.version} of {version.name!r} no longer loads: {error}",
                    code="model_unavailable",
                ) from error

        model: _LoadedModel = self._once(version.package_sha256, load)
        return model

    def _once(self, key: Hashable, load: Callable[[], Any]) -> Any:
        with self._lock:
            if key in self._entries:
                return self._entries[key]
            is_first = key not in self._loading
            outcome = self._loading.setdefault(key, Future())
        if is_first:
            try:
                entry = load()
                with self._lock:
                    self._entries[key] = entry
                outcome.set_result(entry)
            except BaseException as error:
                outcome.set_exception(error)
            finally:
                with self._lock:
                    del self._loading[key]
        return outcome.result()


def _key(version: VersionFacts, background_sha256: str) -> Hashable:
    return version.name, version.version, background_sha256


def _with_size(model: Model, package: bytes) -> _LoadedModel:
    unpacked = sum(member.file_size for member in ZipFile(BytesIO(package)).infolist())
    return _LoadedModel(model, unpacked + _WORKER_BYTES * model.has_workers)
