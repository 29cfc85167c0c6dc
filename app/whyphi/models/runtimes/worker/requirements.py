"""The Python and the libraries that a model was saved with."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from typing import Annotated

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import Field, StringConstraints

from whyphi.schemas.base import Response

# These reach uv, so neither can hold an address, a path or an option.
Project = Annotated[str, StringConstraints(pattern=r"^[a-z0-9]+(-[a-z0-9]+)*$", max_length=100)]
Release = Annotated[str, StringConstraints(pattern=r"^\d+(\.\d+)*((a|b|rc|\.post|\.dev)\d+)*$")]

PYTHON = "{}.{}".format(*sys.version_info)
# What a worker needs to give a model its rows. Their versions can change its answers.
_ALWAYS = ("numpy", "pandas", "scipy", "scikit-learn")
# The rest of what whyphi imports in a worker, or uses there if it can.
_SUPPORT = ("cloudpickle", "numba", "orjson", "packaging", "pyarrow", "pydantic", "skops")


class Requirements(Response):
    python: str = Field(pattern=r"^3\.\d\d$")
    imported: list[Project] = Field(max_length=1000)  # by the model itself
    versions: dict[Project, Release] = Field(max_length=1000)  # of those, and all that they need
    support: dict[Project, Release] = Field(max_length=1000)  # what only whyphi needs

    def are_met_here(self) -> bool:
        """Whether this process has the same Python, and the same version of every library."""
        return self.python == PYTHON and all(
            installed_version(name) == version for name, version in self.versions.items()
        )

    def to_install(self) -> list[str]:
        """The installer adds what these need, which may differ from the owner's platform."""
        return sorted({*self.imported, *_ALWAYS, *_SUPPORT})


def requirements_of(projects: Iterable[str]) -> Requirements:
    """Pin those of these projects that are installed, and everything that they require."""
    imported = sorted(
        {str(canonicalize_name(name)) for name in projects if installed_version(name)}
    )
    versions = _closure([*imported, *_ALWAYS])
    support = {name: each for name, each in _closure(_SUPPORT).items() if name not in versions}
    return Requirements(python=PYTHON, imported=imported, versions=versions, support=support)


def installed_version(project: str) -> str | None:
    """The installed version or None, without a label such as `+cpu`, which public indexes lack."""
    with suppress(metadata.PackageNotFoundError, ValueError):
        return Version(metadata.version(project)).public
    return None


def _closure(projects: Iterable[str]) -> dict[str, str]:
    versions: dict[str, str] = {}
    waiting = [(name, "") for name in projects]
    seen = set(waiting)
    while waiting:
        name, extra = waiting.pop()
        if (version := installed_version(name)) is None:
            continue
        versions[name] = version
        for line in metadata.requires(name) or ():
            with suppress(InvalidRequirement):
                needed = Requirement(line)
                if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                    found = {
                        (canonicalize_name(needed.name), each) for each in ("", *needed.extras)
                    }
                    waiting += found - seen
                    seen |= found
    return dict(sorted(versions.items()))
