"""What runs inside the sandbox."""

import os
import pickle
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import cast

import numpy as np
from numba.core.caching import Cache, _CacheLocator

from whyphi.models.building import check_on_background, refusing
from whyphi.models.dtypes import EVERY_NUMBER
from whyphi.models.formats import (
    LibraryFormat,
    check_unpacked_size,
    format_of,
    library_needed,
    read_archive,
)
from whyphi.models.package import open_without_code, pack_file, pack_remote, read_manifest
from whyphi.models.package.contents import LibraryFile, is_remote, module_for
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.worker.boot import ModuleFinder
from whyphi.models.runtimes.worker.confinement import confine
from whyphi.models.runtimes.worker.environments import server_environment
from whyphi.models.runtimes.worker.pool import refuse_exposure
from whyphi.models.source import quietly
from whyphi.models.trees import build_forest
from whyphi.schemas.errors import ModelRefused, TooLarge, WhyphiError, invalid_field
from whyphi.schemas.signature import Signature
from whyphi.schemas.specs import ModelFacts, ModelSpec, RemoteSpec
from whyphi.shapley.native.compiled import cache_directory
from whyphi.tables.dtypes import NARROW_FLOATS
from whyphi.tables.table import Table


def preload(library: LibraryFormat | None) -> None:
    """Import libraries before a fork, so that each worker starts quickly. It sees no upload."""
    build_forest([], 0.0).scores(np.zeros((1, 1)))
    for module in ("pandas", "whyphi.tables.written", "whyphi.models.runtimes.remote"):
        import_module(module)
    with suppress(ModelRefused):  # a library that is missing is the worker's to report
        if library is not None and library != "pickle":
            module_for(library)
        if library == "skops":
            import_module("whyphi.models.adapters.scikit_learn")


def serve(channel: Connection, scratch: str) -> None:
    """Answers one request with a problem as JSON, or nothing, and then a package."""
    problem, package = b"", b""
    try:
        with refusing("The model can't be checked"), quietly():
            request = pickle.loads(channel.recv_bytes())
            upload, spec, background, policy, is_confined, trust_all = request
            if is_confined and not _calls_a_server(upload, policy):
                _confine(scratch, policy, trust_all)
            package = _inspect(upload, spec, background, policy, trust_all)
    except WhyphiError as error:
        # Compiled libraries report a failed allocation as an error of their own.
        reported = _OUT_OF_MEMORY if "bad_alloc" in f"{error} {error.__cause__}" else error
        problem = reported.problem().model_dump_json().encode()
    except MemoryError:
        problem = _OUT_OF_MEMORY.problem().model_dump_json().encode()
    channel.send_bytes(problem)
    channel.send_bytes(package)


_OUT_OF_MEMORY = TooLarge(
    "Loading and checking the model takes more memory than the server allows. The operator can "
    "raise WHYPHI_LOAD_MEMORY_MB.",
    code="model_too_large",
)


def _calls_a_server(upload: bytes | None, policy: ModelPolicy) -> bool:
    """A remote model needs the network, and has no file for a library to parse."""
    if upload is None:
        return True
    if library_needed(upload) is not None:
        return False
    with refusing("The package is damaged, or from a later release of whyphi"):
        return is_remote(read_archive(upload, policy.max_unpacked_mb))


def _confine(scratch: str, policy: ModelPolicy, runs_code: bool) -> None:
    environment = server_environment()
    readable = [*environment.readable(), str(cache_directory())]
    if runs_code:
        refuse_exposure(readable, policy)
    sys.meta_path.insert(0, ModuleFinder(environment.modules))
    # The kernels' cache holds pickles that the server opens, so it is only read here.
    Cache.save_overload = _CacheLocator.ensure_cache_path = lambda *_: None
    tempfile.tempdir = os.environ["HOME"] = scratch
    os.chdir(scratch)
    confine(readable, scratch)


def _inspect(
    upload: bytes | None, spec: ModelSpec, background: Table, policy: ModelPolicy, trust_all: bool
) -> bytes:
    if upload is None:
        return pack_remote(cast(RemoteSpec, spec.remote), background, spec, policy)
    check_unpacked_size(len(upload), policy.max_unpacked_mb)
    format = format_of(upload)
    if format == "package":
        package = upload
    else:
        file = LibraryFile(format, upload)
        package = pack_file(file, background, spec, policy, trust_all=trust_all)
    # Whatever the server will do with this package has first been survived here.
    model = open_without_code(package, policy)
    if format == "package":
        _refuse_other_facts(spec, read_manifest(package).signature)
    if model is not None:
        check_on_background(model, background)
    return package


def _refuse_other_facts(facts: ModelFacts, signature: Signature) -> None:
    """A package has its names already, and a spec that disagrees must not pass unnoticed."""
    categories = {feature.name: list(feature.categories) for feature in signature.features}
    packed: dict[str, object] = {
        "features": list(categories),
        "classes": list(signature.targets),
        "categories": {name: categories.get(name) for name in facts.categories},
    }
    dtypes = {feature.name: feature.dtype for feature in signature.features}
    # A dtype that the model can't notice is not kept.
    packed["dtypes"] = {name: dtypes.get(name) or dtype for name, dtype in facts.dtypes.items()}
    if EVERY_NUMBER in facts.dtypes:
        others = {dtype for name, dtype in dtypes.items() if name not in facts.dtypes}
        if narrow := sorted(others & {*NARROW_FLOATS} - {facts.dtypes[EVERY_NUMBER]}, key=str):
            packed["dtypes"] = {EVERY_NUMBER: narrow[0]}
    packed["missing"] = signature.missing
    packed["offset"] = signature.offset
    packed["explain_after"] = signature.explain_after
    for field, own in packed.items():
        if getattr(facts, field) not in (None, own):
            raise invalid_field(
                field,
                f"The package was made with {str(own)[:500]}. Leave this out, or state it when "
                "making the package.",
            )
