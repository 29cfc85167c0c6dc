"""A package's manifest: its signature, its source and the library versions that made it."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from types import FunctionType
from typing import Any

from pydantic import ValidationError

from whyphi.models.adapters.function import Function
from whyphi.models.formats import MANIFEST, open_archive, read_member
from whyphi.models.package.contents import Contents, LibraryFile
from whyphi.models.package.objects import objects_in
from whyphi.models.runtimes.worker.requirements import Requirements, requirements_of
from whyphi.models.sums import Sum
from whyphi.schemas.base import Response
from whyphi.schemas.errors import ModelRefused
from whyphi.schemas.signature import Signature
from whyphi.schemas.specs import RemoteSpec
from whyphi.shapley.forms import RbfMachine

PLAIN_FORMAT, CODE_FORMAT = 1, 2
"""Without a pickle and with one. Add one when an older release would misread a package."""

# For each top-level module, its name for people and the distributions that a model of it needs.
_LIBRARIES = {
    "xgboost": ("XGBoost", "xgboost"),
    "lightgbm": ("LightGBM", "lightgbm"),
    "catboost": ("CatBoost", "catboost"),
    "onnx": ("ONNX", "onnx", "onnxruntime"),
    "sklearn": ("scikit-learn", "scikit-learn"),
}


class Manifest(Response):
    format: int
    signature: Signature
    source: str  # the library and the kind of model, such as "scikit-learn RandomForestClassifier"
    library_versions: dict[str, str]  # where the package was made
    embeds_training_rows: bool  # true if it does or may, so that it is other people's data too
    requirements: Requirements | None = None  # for workers to load its pickle or skops file in


def read_manifest(data: bytes) -> Manifest:
    """Read a package's manifest, without loading its model or importing its library."""
    with open_archive(data) as archive:
        try:
            return Manifest.model_validate_json(read_member(archive, MANIFEST))
        except (KeyError, ValidationError) as error:
            raise ModelRefused(f"The package has no valid {MANIFEST}. Make it again.") from error


def describe(
    fitted: Any, signature: Signature, contents: Contents, requirements: Requirements | None
) -> Manifest:
    """Make a package's manifest. `requirements` are those of its pickle, if it holds one."""
    if isinstance(fitted, Function):
        fitted = fitted.model
    modules = {_module_of(each) for each in objects_in(fitted)} & _LIBRARIES.keys()
    names = {"whyphi", "numpy", *(name for each in modules for name in _LIBRARIES[each][1:])}
    versions = {name: found for name in sorted(names) if (found := _version(name))}
    format = PLAIN_FORMAT
    if requirements is not None:
        format = CODE_FORMAT
        versions |= {name: requirements.versions[name] for name in requirements.imported}
    elif isinstance(contents.origin, LibraryFile) and contents.origin.format == "skops":
        projects = [each for name in names - {"whyphi"} for each in _distributions(name)]
        requirements = requirements_of(["skops", *projects])
    return Manifest(
        format=format,
        signature=signature,
        source=_source(fitted, contents),
        library_versions=versions,
        embeds_training_rows=_may_embed_rows(contents),
        requirements=requirements,
    )


def changed_versions(versions: Mapping[str, str]) -> str:
    """A sentence on the model's libraries that are at another version here, if any are."""
    known = [name for _, *names in _LIBRARIES.values() for name in names if name in versions]
    changes = [
        f"{name} {versions[name]} (here: {here})"
        for name in known
        if (here := _version(name)) not in (None, versions[name])
    ]
    if not changes:
        return ""
    return (
        f"It was packed with {' and '.join(changes)}: install that version on the server, or fit "
        "the model again with the server's."
    )


def _source(fitted: Any, contents: Contents) -> str:
    if isinstance(contents.origin, RemoteSpec):
        return f"remote {contents.origin.protocol}"
    if isinstance(fitted, FunctionType):
        return f"Python function {fitted.__name__}"
    library = _LIBRARIES.get(_module_of(fitted), (_module_of(fitted),))[0]
    kind = "graph" if library == "ONNX" else type(fitted).__name__
    if library == "scikit-learn" and kind == "Pipeline":
        kind += f" ending in {type(fitted.steps[-1][1]).__name__}"
    return f"{library} {kind}"


def _may_embed_rows(contents: Contents) -> bool:
    """The boosters' own files hold only trees. Any other file may hold anything."""
    origin = contents.origin
    if contents.rest is not None and read_manifest(contents.rest).embeds_training_rows:
        return True
    return (
        isinstance(origin, LibraryFile) and origin.format in ("skops", "onnx", "pickle")
    ) or any(_has_support_vectors(scorer.head) for scorer in contents.portable.values())


def _has_support_vectors(head: object) -> bool:
    heads = [each for _, each in head.plain_heads()] if isinstance(head, Sum) else [head]
    return any(isinstance(each, RbfMachine) for each in heads)


def _module_of(each: Any) -> str:
    """Our own wrapper of a library's model counts as that library's."""
    return type(each).__module__.removeprefix("whyphi.models.adapters.").partition(".")[0]


def _distributions(name: str) -> tuple[str, ...]:
    return name, f"{name}-cpu"  # XGBoost comes under either name


def _version(name: str) -> str | None:
    for distribution in _distributions(name):
        with suppress(PackageNotFoundError):
            return version(distribution)
    return None
