"""A package's manifest: its signature, its source and the library versions that made it."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from pydantic import ValidationError

from whyphi.models.formats import MANIFEST, open_archive, read_member
from whyphi.models.package.contents import Contents, LibraryFile
from whyphi.models.package.objects import objects_in
from whyphi.schemas.base import Response
from whyphi.schemas.errors import ModelRefused
from whyphi.schemas.signature import Signature
from whyphi.schemas.specs import RemoteSpec
from whyphi.shapley.forms import RbfMachine

FORMAT = 1
"""Raised when an older release would misread a package. Every earlier format stays readable."""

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


def read_manifest(data: bytes) -> Manifest:
    """Loads no model and imports no library."""
    with open_archive(data) as archive:
        try:
            return Manifest.model_validate_json(read_member(archive, MANIFEST))
        except (KeyError, ValidationError) as error:
            raise ModelRefused(f"The package has no valid {MANIFEST}. Make it again.") from error


def describe(fitted: Any, signature: Signature, contents: Contents) -> Manifest:
    modules = {_module_of(each) for each in objects_in(fitted)} & _LIBRARIES.keys()
    names = {"whyphi", "numpy", *(name for each in modules for name in _LIBRARIES[each][1:])}
    versions = {name: found for name in sorted(names) if (found := _version(name))}
    return Manifest(
        format=FORMAT,
        signature=signature,
        source=_source(fitted, contents),
        library_versions=versions,
        embeds_training_rows=_may_embed_rows(contents),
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
    library = _LIBRARIES.get(_module_of(fitted), (_module_of(fitted),))[0]
    kind = "graph" if library == "ONNX" else type(fitted).__name__
    if library == "scikit-learn" and kind == "Pipeline":
        kind += f" ending in {type(fitted.steps[-1][1]).__name__}"
    return f"{library} {kind}"


def _may_embed_rows(contents: Contents) -> bool:
    """The boosters' own files hold only trees. Any other file may hold anything."""
    origin = contents.origin
    return (isinstance(origin, LibraryFile) and origin.format in ("skops", "onnx")) or any(
        isinstance(scorer.head, RbfMachine) for scorer in contents.portable.values()
    )


def _module_of(each: Any) -> str:
    """Our own wrapper of a library's model counts as that library's."""
    return type(each).__module__.removeprefix("whyphi.models.adapters.").partition(".")[0]


def _version(name: str) -> str | None:
    for distribution in (name, f"{name}-cpu"):  # XGBoost comes under either name
        with suppress(PackageNotFoundError):
            return version(distribution)
    return None
