"""The Python and libraries that a worker runs in: the server's own, or ones that uv installs."""

import fcntl
import hashlib
import os
import pkgutil
import re
import shutil
import site
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

import whyphi
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.worker.confinement import base_python
from whyphi.models.runtimes.worker.requirements import PYTHON, Requirements
from whyphi.schemas.errors import ModelRefused

_BUILD_SECONDS = 1800  # PyTorch with its GPU libraries is several gigabytes
_UNUSED_DAYS = 7


class Environment(NamedTuple):
    python: str  # never a virtual environment's, whose `.pth` files would run as it starts
    sites: Sequence[str]  # directories of installed packages
    modules: dict[str, str]  # the files of top-level modules that are in none of those

    def readable(self) -> list[str]:
        prefix = Path(self.python).parent.parent
        own = [file.removesuffix("/__init__.py") for file in self.modules.values()]
        return [self.python, str(prefix / "lib"), str(prefix / "lib64"), *self.sites, *own]


def environment_for(requirements: Requirements | None, policy: ModelPolicy) -> Environment:
    """Find or build the Python environment in which a model's code runs.

    A model without requirements gets the server's own, with the modules that the operator put
    there.
    """
    if requirements is None:
        return server_environment()
    # whyphi is on no index, so every worker imports the server's own copy.
    modules = {"whyphi": whyphi.__file__}
    if requirements.are_met_here():
        return Environment(base_python(), _own_sites(), modules)
    python = _find_python(requirements.python)
    return Environment(python, [str(_built(requirements, python, policy))], modules)


def server_environment() -> Environment:
    """All that the server can import.

    Outside the installed packages that is only the modules themselves, since a folder on
    `PYTHONPATH` may also hold settings or the data directory.
    """
    sites, modules = _own_sites(), dict[str, str]()
    standard = str(Path(os.__file__).parent.parent)
    others = [each for each in sys.path if each not in sites and not each.startswith(standard)]
    for found in pkgutil.iter_modules(others):
        spec = PathFinder.find_spec(found.name)  # an earlier folder may have one of that name
        if spec and spec.origin and found.name not in sys.stdlib_module_names:
            modules[found.name] = spec.origin
    return Environment(base_python(), sites, modules | {"whyphi": whyphi.__file__})


def remove_unused(needed: Iterable[Requirements], policy: ModelPolicy) -> None:
    """Mark the `needed` environments as used, and remove those that nobody has marked for a week.

    Servers that share the directory so keep each other's. `needed` is only read if a mark is due.
    """
    root = _root(policy)

    def unmarked(days: int) -> list[Path]:
        before = time.time() - days * 86400
        return [each for each in root.glob("[0-9a-f]" * 24) if each.stat().st_mtime < before]

    if not (os.access(root, os.W_OK) and unmarked(1)):
        return
    kept = {_directory_of(requirements, policy) for requirements in needed}
    for directory in kept:
        _mark_used(directory)
    removed = set(unmarked(_UNUSED_DAYS)) - kept
    for directory in removed:
        with _locked(directory), suppress(FileNotFoundError):  # another process was quicker
            # Renamed first, so that half of an environment is never taken for a whole one.
            shutil.rmtree(work := directory.with_suffix(".partial"), ignore_errors=True)
            shutil.rmtree(directory.rename(work), ignore_errors=True)
    if removed and (root / "wheels").exists():  # whose hard links would keep the files
        _uv(["cache", "clean"], {"UV_CACHE_DIR": str(root / "wheels")})


def _own_sites() -> list[str]:
    """The entries of `sys.path` that packages are installed in."""
    usual = {*site.getsitepackages(), site.getusersitepackages()}
    return [each for each in sys.path if each in usual or each.endswith("-packages")]


def _find_python(version: str) -> str:
    if version == PYTHON:
        return base_python()
    # pyenv, asdf and uv keep their versions side by side, and mostly off the PATH.
    beside = Path(sys.base_prefix).parent.glob(f"*{version}*/bin/python{version}")
    options = ["python", "find", "--system", "--no-project", "--no-python-downloads"]
    for wanted in (f"cpython@{version}", *sorted(map(str, beside), reverse=True)):
        if (found := _uv([*options, wanted], {})).returncode == 0:
            return os.path.realpath(found.stdout.strip())
    raise ModelRefused(
        f"The model was saved by Python {version}, which the server doesn't have. The operator can "
        f"add it with `uv python install {version}`.",
    )


def _built(requirements: Requirements, python: str, policy: ModelPolicy) -> Path:
    """Processes that need the same libraries wait for one build, and then share it."""
    target = _directory_of(requirements, policy)
    if target.exists():
        _mark_used(target)
        return target
    try:
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _locked(target):
            if not target.exists():
                _install(*_lists_of(requirements), python, target, policy)
    except OSError as error:
        raise ModelRefused(
            f"The model's libraries can't be installed in {target.parent} ({error.strerror}). The "
            "operator can set WHYPHI_ENVIRONMENT_DIR to a directory that the server can write."
        ) from error
    return target


def _root(policy: ModelPolicy) -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return (policy.environment_dir or user_cache / "whyphi/environments").expanduser().absolute()


def _lists_of(requirements: Requirements) -> tuple[str, str]:
    """The projects to install and their pins, one to a line."""
    versions = requirements.support | requirements.versions
    pins = "\n".join(f"{name}=={version}" for name, version in sorted(versions.items()))
    return "\n".join(requirements.to_install()), pins


def _directory_of(requirements: Requirements, policy: ModelPolicy) -> Path:
    text = "\n".join([requirements.python, *_lists_of(requirements)])
    return _root(policy) / hashlib.sha256(text.encode()).hexdigest()[:24]


def _mark_used(directory: Path) -> None:
    with suppress(OSError):  # it may not be built, or be mounted read-only
        os.utime(directory)


@contextmanager
def _locked(directory: Path) -> Iterator[None]:
    with directory.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _install(wanted: str, pins: str, python: str, target: Path, policy: ModelPolicy) -> None:
    """Only unpacks wheels, so none of their code runs. `target` appears when it is whole."""
    work = target.with_suffix(".partial")
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    try:
        (work / "wanted.txt").write_text(wanted)
        (work / "pins.txt").write_text(pins)
        # As overrides, the owner's versions hold even where a library declares others.
        arguments = ["pip", "install", "-q", "--only-binary", ":all:", "--no-python-downloads"]
        arguments += ["-r", f"{work}/wanted.txt", "--overrides", f"{work}/pins.txt"]
        arguments += ["--python", python, "--target", f"{work}/site"]
        variables = {"UV_CACHE_DIR": os.environ.get("UV_CACHE_DIR") or f"{target.parent}/wheels"}
        if policy.wheelhouse is not None:
            arguments += ["--find-links", str(policy.wheelhouse.absolute())]
        if policy.package_index is not None:  # not as an argument, which `ps` would show
            variables["UV_DEFAULT_INDEX"] = policy.package_index.get_secret_value()
        elif policy.wheelhouse is not None:
            arguments.append("--no-index")
        if (done := _uv(arguments, variables)).returncode:
            raise _not_installed(done.stderr, pins.split(), policy)
        # A worker can't write here, and would compile pandas again each time that it starts.
        compiling = ["-m", "compileall", "-qq", "-j0", "-x", "/(tests?|testing)/", f"{work}/site"]
        subprocess.run([python, "-I", "-S", *compiling], capture_output=True)
        (work / "site").rename(target)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _uv(arguments: list[str], variables: dict[str, str]) -> subprocess.CompletedProcess[str]:
    from uv import find_uv_bin

    inherited = {name: each for name, each in os.environ.items() if not name.startswith("WHYPHI_")}
    try:
        return subprocess.run(
            [find_uv_bin(), "--color", "never", *arguments],
            env=inherited | variables | {"UV_NO_WRAP": "1"},
            cwd="/",  # away from any project's settings
            capture_output=True,
            text=True,
            timeout=_BUILD_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ModelRefused(
            f"Installing the model's libraries took over {_BUILD_SECONDS // 60} minutes. Try "
            "again: what was downloaded is kept."
        ) from None


def _not_installed(output: str, pins: list[str], policy: ModelPolicy) -> ModelRefused:
    # An index's address may hold a token, and the uploader is not the operator.
    cause = " ".join(re.sub(r"\w+://\S+", "the index", output).split())
    cause = re.split(r"(?i) hint:", cause)[0][:500].rstrip(". ")
    places = {
        found.start(): pin
        for pin in pins
        if (found := re.search(rf"(?<![\w-]){pin.partition('=')[0]}(?![\w-])", output))
    }
    what = places[min(places)] if places else "its libraries"
    if policy.wheelhouse is not None:
        remedy = "The operator can add the missing wheel to WHYPHI_WHEELHOUSE."
    else:
        remedy = "The operator can set WHYPHI_PACKAGE_INDEX to an index that has the wheel."
    return ModelRefused(f"The model needs {what}, which can't be installed ({cause}). {remedy}")
