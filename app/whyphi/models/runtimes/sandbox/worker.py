"""What runs inside the sandbox."""

import pickle
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import cast

import numpy as np

from whyphi.models.building import check_answers, refusing, sample_of
from whyphi.models.dtypes import EVERY_NUMBER
from whyphi.models.formats import LibraryFormat, check_unpacked_size, format_of
from whyphi.models.package import open_package, pack_file, pack_remote
from whyphi.models.package.contents import LibraryFile, module_for
from whyphi.models.policy import ModelPolicy
from whyphi.models.source import quietly
from whyphi.models.trees import build_forest
from whyphi.schemas.errors import ModelRefused, TooLarge, WhyphiError, invalid_field
from whyphi.schemas.signature import Signature
from whyphi.schemas.specs import ModelFacts, ModelSpec, RemoteSpec
from whyphi.tables.dtypes import NARROW_FLOATS
from whyphi.tables.table import Table


def preload(library: LibraryFormat | None) -> None:
    """Done before a fork, and only slow the first time. It never sees an upload."""
    build_forest([], 0.0).scores(np.zeros((1, 1)))
    for module in ("pandas", "whyphi.tables.written", "whyphi.models.runtimes.remote"):
        import_module(module)
    with suppress(ModelRefused):  # a library that is missing is the worker's to report
        if library is not None:
            module_for(library)
        if library == "skops":
            import_module("whyphi.models.adapters.scikit_learn")


def serve(channel: Connection) -> None:
    """Answers one request with a problem as JSON, or nothing, and then a package."""
    problem, package = b"", b""
    try:
        with refusing("The model can't be checked"), quietly():
            package = _inspect(*pickle.loads(channel.recv_bytes()))
    except WhyphiError as error:
        problem = _as_reported(error).problem().model_dump_json().encode()
    except MemoryError:
        problem = _OUT_OF_MEMORY.problem().model_dump_json().encode()
    channel.send_bytes(problem)
    channel.send_bytes(package)


_OUT_OF_MEMORY = TooLarge(
    "Loading and checking the model takes more memory than the server allows. The operator can "
    "raise WHYPHI_LOAD_MEMORY_MB.",
    code="model_too_large",
)


def _as_reported(error: WhyphiError) -> WhyphiError:
    """Compiled libraries report a failed allocation as an error of their own."""
    return _OUT_OF_MEMORY if "bad_alloc" in f"{error} {error.__cause__}" else error


def _inspect(
    upload: bytes | None, spec: ModelSpec, background: Table, policy: ModelPolicy
) -> bytes:
    if upload is None:
        return pack_remote(cast(RemoteSpec, spec.remote), background, spec, policy)
    check_unpacked_size(len(upload), policy.max_unpacked_mb)
    format = format_of(upload)
    if format == "package":
        package = upload
    else:
        package = pack_file(LibraryFile(format, upload), background, spec, policy)
    # Whatever the server will do with this package has first been survived here.
    model = open_package(package, policy)
    if format == "package":
        _refuse_other_facts(spec, model.signature)
    rows = sample_of(background, model.signature)
    check_answers(model.scorers[model.signature.default_scale].predict, model.signature, rows)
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
    for field, own in packed.items():
        if getattr(facts, field) not in (None, own):
            raise invalid_field(
                field,
                f"The package was made with {str(own)[:500]}. Leave this out, or state it when "
                "making the package.",
            )
