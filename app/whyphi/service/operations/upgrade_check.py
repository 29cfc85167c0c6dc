"""Tries every stored version in this environment, leaving the store as it is."""

from collections.abc import Iterator
from functools import partial

from loky import ProcessPoolExecutor
from loky.process_executor import BrokenProcessPool

from whyphi.explain.warmup import compile_kernels
from whyphi.registry.cache import EngineCache
from whyphi.registry.reading import list_models, read_model
from whyphi.schemas.errors import WhyphiError
from whyphi.schemas.explanations import Options
from whyphi.schemas.registry import ModelVersion
from whyphi.service.operations.maintenance import existing_store
from whyphi.service.settings import MB, Settings
from whyphi.store.blobs import get_blob
from whyphi.store.upgrade import require_known_revision
from whyphi.tables.rows import ParsedRows


def check_versions(settings: Settings) -> Iterator[tuple[ModelVersion, str | None]]:
    """Each stored version, and why it fails if it does. Retired ones count, for their replays."""
    with existing_store(settings, read_only=True) as database, database.read() as connection:
        require_known_revision(connection)
        # The store is usually an earlier release's, and not yet migrated.
        names = [listing.name for listing in list_models(connection)]
        models = [read_model(connection, name, with_rules=False) for name in names]
    # Another process, since a library of the wrong version may crash or hang instead of raising.
    executor = None
    try:
        for version in (version for model in models for version in model.versions):
            if executor is None:
                executor = ProcessPoolExecutor(1)
                executor.submit(compile_kernels).result()
            try:
                failure = executor.submit(_try, settings, version).result(settings.load_seconds)
            except (BrokenProcessPool, TimeoutError) as error:
                failure = "It crashed the process that ran it."
                if isinstance(error, TimeoutError):
                    failure = f"It took over {settings.load_seconds:g} s (WHYPHI_LOAD_SECONDS)."
                executor.shutdown(kill_workers=True)
                executor = None
            yield version, failure
    finally:
        if executor is not None:
            executor.shutdown(kill_workers=True)


def _try(settings: Settings, version: ModelVersion) -> str | None:
    """Load the version as a server would, and explain a row on each background and scale."""
    try:
        with existing_store(settings, read_only=True) as database:
            cache = EngineCache(
                partial(get_blob, database),
                settings.model_policy(),
                max_bytes=settings.cache_mb * MB,
                memory_budget=0,
            )
            for background in version.backgrounds:
                engine = cache.get(version, background.sha256).engine
                rows = engine.background.rows
                first = ParsedRows(rows._replace(values=rows.values[:1].copy()), {})
                for scale in engine.signature.units:
                    if errors := engine.explain(engine.plan(Options(scale=scale)), first).errors:
                        return errors[0].detail
    except WhyphiError as error:
        return str(error.__cause__ if error.code == "model_unavailable" else error)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
