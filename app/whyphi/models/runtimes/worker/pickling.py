"""Pickles a model with its owner's code, and finds the libraries that it needs.

Code from a package index is pickled by name, and that package is pinned. Any other code, such as
a notebook's, a project's own modules or an editable install, is pickled by value.
"""

import dis
import functools
import io
import pickle
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from whyphi.models.runtimes.worker.requirements import Requirements, requirements_of

_REGISTRY_LOCK = threading.Lock()  # cloudpickle has one list of modules to pickle by value
_NEVER_OWNERS = {*sys.stdlib_module_names, "whyphi", "__main__"}  # cloudpickle sees to the last
_CACHED_FUNCTION = type(functools.cache(len))


def dumps(
    value: Any, also: Iterable[str] = (), by_value: Iterable[ModuleType] = ()
) -> tuple[bytes, Requirements]:
    """Pickle a model with its owner's code, and list the projects that it requires.

    `also` names more projects, and the modules in `by_value` are saved as the owner's are. Raises
    whatever pickle does for a part that can't be saved.
    """
    projects = _projects_by_module()
    own = {
        name: module
        for name, module in list(sys.modules.items())
        if _is_owners(name, module, projects)
    }
    own |= {module.__name__: module for module in by_value}
    with _REGISTRY_LOCK, ExitStack() as registered:
        for name in own.keys() - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(own[name])
            registered.callback(cloudpickle.unregister_pickle_by_value, own[name])
        # Which modules and attributes the code uses is known only once it has been pickled.
        late: dict[str, ModuleType] = {}
        names: set[str] = set()
        while True:
            pickler = _Pickler(buffer := io.BytesIO(), own, names)
            pickler.dump((late, value))
            found = (pickler.imported_late & own.keys()) - late.keys()
            if not found and (pickler.names <= names or not pickler.has_own_module):
                break
            late |= {name: own[name] for name in sorted(found)}
            names |= pickler.names
    needed = {project for name in pickler.modules for project in _projects_of(name, projects)}
    return buffer.getvalue(), requirements_of({*needed, *also})


def loads(data: bytes) -> Any:
    """Runs the code in `data`, so only a worker calls this."""
    late, value = pickle.loads(data)
    sys.modules.update(late)
    return value


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the modules and names that the saved code uses.

    What restores an object here is a lambda, which is saved too: a stored pickle must not depend
    on the names of whyphi's own functions.
    """

    def __init__(self, file: io.BytesIO, own: Collection[str], kept_names: set[str]) -> None:
        super().__init__(file)
        self._own, self._kept_names = own, kept_names
        self.modules: set[str] = set()
        self.imported_late: set[str] = set()  # by a function, when it is called
        self.names: set[str] = set()
        self.has_own_module = False

    def reducer_override(self, each: Any) -> Any:
        self.modules.add(type(each).__module__)
        if isinstance(each, ModuleType):
            self.modules.add(each.__name__)
            if each.__name__ in self._own:
                return self._own_module(each)
        elif callable(each):
            self.modules.add(str(getattr(each, "__module__", "")))
        if isinstance(each, _CACHED_FUNCTION) and each.__module__ in (*self._own, "__main__"):
            size = each.cache_parameters()["maxsize"]  # pickle would save it by name
            return lambda inner: functools.lru_cache(size)(inner), (each.__wrapped__,)
        if _is_formula_part(each):
            restore = lambda part, state: part.__dict__.update(state)  # noqa: E731
            return object.__new__, (type(each),), vars(each), None, None, restore
        reduced = super().reducer_override(each)
        if isinstance(each, FunctionType) and reduced is not NotImplemented:
            for code in _with_nested(each.__code__):
                imported = _imports(code, each.__globals__.get("__package__"))
                self.imported_late |= sys.modules.keys() & imported
                self.names |= {*code.co_names}
            self.modules |= self.imported_late
        return reduced

    def _own_module(self, module: ModuleType) -> Any:
        """Only the attributes that some code names: the rest may be passwords, or connections."""
        self.has_own_module = True
        keeps_all = not self._kept_names.isdisjoint(("getattr", "vars"))
        kept = {
            name: each
            for name, each in vars(module).items()
            if not name.startswith("__") and (keeps_all or name in self._kept_names)
        }
        return ModuleType, (module.__name__,), kept


def _is_formula_part(each: Any) -> bool:
    """patsy refuses to be pickled, though its objects are plain ones.

    So statsmodels evaluates a formula again on loading, where the owner's functions are unknown.
    """
    kinds = type(each).__mro__[:-1]
    return type(each).__module__.startswith(("patsy.", "statsmodels.base.data")) and (
        any("__getstate__" in vars(kind) for kind in kinds) and hasattr(each, "__dict__")
    )


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _imports(code: CodeType, package: str | None) -> Iterator[str]:
    """The modules that a function's own import statements may load, and their parents."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (package or not level.argval):
            name = resolve_name("." * level.argval + step.argval, package)
            parts = name.split(".")
            yield from (".".join(parts[: count + 1]) for count in range(len(parts)))
            yield from (f"{name}.{member}" for member in members.argval or ())


def _projects_by_module() -> dict[str, list[metadata.Distribution]]:
    """For each top-level module, the installed projects that provide it and can be pinned."""
    found: dict[str, list[metadata.Distribution]] = {}
    for project in metadata.distributions():
        # Its `RECORD` is read as text, since `files` takes seconds on a large environment.
        paths = [line.partition(",")[0] for line in (project.read_text("RECORD") or "").split("\n")]
        if _can_be_pinned(project, paths):
            modules = [path for path in paths if path.endswith((".py", *EXTENSION_SUFFIXES))]
            names = {path.partition("/")[0].partition(".")[0] for path in modules}
            for name in names or (project.read_text("top_level.txt") or "").split():
                found.setdefault(name, []).append(project)
    return found


def _can_be_pinned(project: metadata.Distribution, paths: Iterable[str]) -> bool:
    """A project installed from a file or a repository may be on no index, so it goes by value."""
    if project.read_text("WHEEL") is None:  # a checkout's own `.egg-info` is not an installation
        return Path(str(project.locate_file(""))).name.endswith("-packages")
    is_from_source = project.read_text("direct_url.json") is not None
    is_by_conda = (project.read_text("INSTALLER") or "").strip() == "conda"
    is_compiled = any(path.endswith(tuple(EXTENSION_SUFFIXES)) for path in paths)
    return not is_from_source or is_by_conda or is_compiled


def _projects_of(module: str, projects: dict[str, list[metadata.Distribution]]) -> list[str]:
    top = module.partition(".")[0]
    candidates = [] if top == "whyphi" else projects.get(top, [])
    if len(candidates) > 1:  # they share a namespace, as `google` and `interpret` are shared
        path = module.replace(".", "/")
        records = [each.read_text("RECORD") or "" for each in candidates]
        candidates = [
            each
            for each, record in zip(candidates, records, strict=True)
            if f"{path}." in record or f"{path}/__init__." in record
        ]
    return [each.name for each in candidates]


def _is_owners(name: str, module: Any, projects: dict[str, list[metadata.Distribution]]) -> bool:
    top = name.partition(".")[0]
    if top in _NEVER_OWNERS or type(module) is not ModuleType:
        return False
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__") or ()), "")
    if module.__name__ != name or not file or file.endswith(tuple(EXTENSION_SUFFIXES)):
        return False
    # A project's `utils` or `tests` may hide an installed one of the same name.
    homes = (str(each.locate_file(top)) for each in projects.get(top, ()))
    return not any(file.startswith(home) for home in homes)
