"""Loads and saves a model in its own library's format."""

from importlib import import_module
from types import ModuleType
from typing import Any, cast

from whyphi.models.adapters import library_of
from whyphi.models.building import refusing
from whyphi.models.formats import LibraryFormat
from whyphi.models.package.contents import LibraryFile
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.errors import ModelRefused


def module_for(format: LibraryFormat) -> ModuleType:
    """The module that reads a format. Importing it imports its library."""
    parent = "package" if format == "skops" else "adapters"
    try:
        return import_module(f"whyphi.models.{parent}.{format}")
    except (ImportError, OSError) as error:
        raise ModelRefused(
            f"The model needs {format}, which can't be imported here ({error}). Install it with "
            f"`pip install 'whyphi[{format}]'`, or run `whyphi register` on the model where it is "
            "installed: most models then need no library on the server."
        ) from error


def load(file: LibraryFile, policy: ModelPolicy) -> Any:
    module = module_for(file.format)
    with refusing(f"The {file.format} file can't be loaded"):
        return module.load(file.data, policy) if file.format == "skops" else module.load(file.data)


def dump(fitted: Any) -> LibraryFile:
    library = library_of(fitted)
    format = cast(LibraryFormat, "skops" if library == "scikit_learn" else library)
    with refusing(f"The model can't be saved as a {format} file"):
        return LibraryFile(format, module_for(format).dump(fitted))
