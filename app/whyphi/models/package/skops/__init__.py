"""skops files: scikit-learn's objects as JSON and arrays, loaded only if each type is trusted."""

import copy
import io
import json
from collections import UserList
from collections.abc import Mapping
from pathlib import PurePosixPath
from types import FunctionType
from typing import Any

import numpy as np
import pandas as pd
import sklearn
import skops.io
from sklearn.compose import ColumnTransformer
from sklearn.model_selection._search import BaseSearchCV
from sklearn.neighbors import BallTree, KDTree
from skops.io.exceptions import UntrustedTypesFoundException

from whyphi.models.adapters.scikit_learn.structure import has_user_code
from whyphi.models.formats import (
    NO_LIMIT_MB,
    REGISTER,
    SKOPS_SCHEMA,
    UnreviewedTypes,
    read_archive,
    write_archive,
)
from whyphi.models.package.objects import objects_in
from whyphi.models.package.skops.trust import make_safe, nodes_in, trusted_in
from whyphi.schemas.errors import ModelRefused

_PLAIN_MODULES = (
    *("sklearn", "numpy", "scipy", "xgboost", "lightgbm", "catboost", "_catboost"),
    *("builtins", "collections", "ctypes", "functools"),
)
# What a search needed only while it searched. It can hold anything: scorers, samplers, folds.
_SEARCH_SETTINGS = ("estimator", "param_grid", "param_distributions", "cv", "scoring", "scorer_")
_SEARCH_RESULTS = ("cv_results_", "best_params_")


def load(data: bytes, max_unpacked_mb: int, *, trust_all: bool = False) -> Any:
    """Load a model from a skops file.

    Raises `UnreviewedTypes` for any type that could run code, unless `trust_all` allows that.
    """
    members = read_archive(data, max_unpacked_mb)
    # skops reads an archive without limits, so it gets one that is known to be within them.
    data = write_archive(members, compress=False)
    if trust_all:
        return skops.io.loads(data, trusted=skops.io.get_untrusted_types(data=data))
    trusted = trusted_in(json.loads(members[SKOPS_SCHEMA]))
    try:
        fitted = skops.io.loads(data, trusted=sorted(trusted))
    except UntrustedTypesFoundException:
        untrusted = sorted(set(skops.io.get_untrusted_types(data=data)) - trusted)
        raise UnreviewedTypes(f"The model holds {', '.join(untrusted[:10])}.") from None
    make_safe(fitted)
    return fitted


def dump(fitted: Any) -> bytes:
    """Save a scikit-learn model as a skops file.

    Raises `UnreviewedTypes` for other libraries' objects, some of which crash skops.
    """
    if has_user_code(fitted):
        raise UnreviewedTypes("The model has steps of its own.")
    fitted = saveable(fitted)
    for each in objects_in(fitted):
        module = (each if isinstance(each, type | FunctionType) else type(each)).__module__
        if str(module).partition(".")[0] not in _PLAIN_MODULES:
            raise UnreviewedTypes(f"The model holds something from {module}.")
    members = read_archive(skops.io.dumps(fitted), NO_LIMIT_MB)
    return write_archive(renumbered(members), compress=False)


def check_version(data: bytes, max_unpacked_mb: int) -> None:
    """Across minor versions a model can load without an error, and then predict something else."""
    schema = json.loads(read_archive(data, max_unpacked_mb)[SKOPS_SCHEMA])
    for node in nodes_in(schema):
        if node["__loader__"] == "DictNode" and "_sklearn_version" in node["content"]:
            theirs = str(json.loads(node["content"]["_sklearn_version"]["content"]))
            if theirs.split(".")[:2] != sklearn.__version__.split(".")[:2]:
                raise ModelRefused(
                    f"The file was saved by scikit-learn {theirs[:20]} and the server has "
                    f"{sklearn.__version__}, where it could predict something else unnoticed. "
                    f"Run {REGISTER} where the model was trained: that sends its own predictions "
                    "along, as a check."
                )


def saveable(fitted: Any) -> Any:
    """A copy that predicts the same, without what skops can't save or load."""
    fitted = copy.deepcopy(fitted)
    for each in objects_in(fitted):
        if isinstance(each, ColumnTransformer):
            _list_columns(each)
        elif isinstance(each, BaseSearchCV):
            vars(each).update(dict.fromkeys(vars(each).keys() & _SEARCH_SETTINGS))
            vars(each).update({name: {} for name in _SEARCH_RESULTS}, refit=bool(each.refit))
            # The search's tags and methods are those of its `estimator`.
            each.estimator = each.best_estimator_
        elif isinstance(each, KDTree | BallTree):
            _forget_queries(each)
    return fitted


def _forget_queries(tree: Any) -> None:
    """After four arrays and three sizes, the integers in its state count past queries' work."""
    state = tree.__getstate__()
    tree.__setstate__((*state[:7], *(0 if type(each) is int else each for each in state[7:])))


def _list_columns(transformer: Any) -> None:
    def listed(columns: Any) -> Any:
        if isinstance(columns, UserList):  # scikit-learn 1.6's own, which later versions lack
            return columns.data
        return columns.tolist() if isinstance(columns, pd.Index | pd.Series) else columns

    state = vars(transformer)
    for name in state.keys() & {"transformers", "transformers_"}:
        state[name] = [(label, step, listed(columns)) for label, step, columns in state[name]]
    if "_columns" in state:
        state["_remainder"] = (*state["_remainder"][:2], listed(state["_remainder"][2]))
        # The fitted selection is in `_columns`, so a function that made it is needed no longer.
        state["_columns"] = [listed(columns) for columns in state["_columns"]]
        state["transformers"] = [
            (label, step, columns)
            for (label, step, _), columns in zip(
                state["transformers"], state["_columns"], strict=True
            )
        ]


def renumbered(members: Mapping[str, bytes]) -> dict[str, bytes]:
    """skops names objects and files by memory address, and lists a set in any order."""
    schema = json.loads(members[SKOPS_SCHEMA])
    numbers: dict[int, int] = {}
    files: dict[str, str] = {}
    for node in nodes_in(schema):
        # Whether equal scalars are one object is an accident, and makes no difference.
        if node["__loader__"] == "JsonNode":
            node.pop("__id__", None)
        elif "__id__" in node:
            node["__id__"] = numbers.setdefault(node["__id__"], len(numbers) + 1)
        if node["__loader__"] == "SetNode":
            node["content"].sort(key=lambda member: str(member.get("content")))
        if "file" in node:
            suffix = PurePosixPath(node["file"]).suffix
            node["file"] = files.setdefault(node["file"], f"{len(files)}{suffix}")
    renamed = {new: _settled(new, members[old]) for old, new in files.items()}
    return {SKOPS_SCHEMA: json.dumps(schema).encode(), **renamed}


def _settled(name: str, content: bytes) -> bytes:
    """Without the time in a nested archive, or leftover memory between a record's fields."""
    if name.endswith(".npz"):
        return write_archive(read_archive(content, NO_LIMIT_MB))
    if not name.endswith(".npy") or not (records := np.load(io.BytesIO(content))).dtype.names:
        return content
    clean = np.zeros(records.shape, records.dtype)
    for field in records.dtype.names:
        clean[field] = records[field]
    return content[: len(content) - clean.nbytes] + clean.data.tobytes()
