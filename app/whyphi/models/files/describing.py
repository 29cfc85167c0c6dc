"""Writes a package's manifest, and compares the versions in one with those installed."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from whyphi.models.files.contents import Contents, LibraryFile
from whyphi.models.files.manifest import FORMAT, Manifest
from whyphi.models.files.objects import objects_in
from whyphi.schemas.signature import Signature
from whyphi.schemas.specs import RemoteSpec
from whyphi.shapley.forms import RbfMachine

# For each top-level module, its name for people and the distributions that a model of it needs.
_LIBRARIES = {
    "xgboost": ("XGBoost", "xgboost"),
    "lightgbm": ("LightGBM", "lightgbm"),
    "catboost": ("CatBoost", "catboost"),
    "onnx": ("ONNX", "onnx", "onnxruntime"),
    "sklearn": ("scikit-learn", "scikit-learn"),
}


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
