"""A model, made ready for the server on its owner's side. Its pickle is opened here."""

import io
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import orjson

from whyphi.client.encoding import json_bytes, table_file
from whyphi.client.options import BackgroundOptions, given
from whyphi.models.formats import NO_LIMIT_MB, format_of, is_pickle, is_torch_archive
from whyphi.schemas.errors import ModelRefused, invalid_field
from whyphi.schemas.specs import ModelSpec
from whyphi.schemas.validation import validate
from whyphi.tables.containers import as_pandas
from whyphi.tables.table import as_table, is_documents

_MLFLOW_FLAVORS = ("sklearn", "xgboost", "lightgbm", "catboost", "statsmodels", "pytorch")


def registration_parts(
    name: str, model: Any, background: Any, description: str, options: Mapping[str, Any]
) -> dict[str, bytes]:
    """The parts of `POST /models`."""
    spec = _spec(name, description, given(options))
    if (model is None) == (spec.remote is None):
        raise invalid_field("model", "Give either a model or `remote`.")
    if is_documents(as_pandas(background)):
        from whyphi.models.containers import background_table

        background = background_table(model, background)
    parts = {"spec": json_bytes(spec), "background": table_file(background)}
    if isinstance(model, str | os.PathLike):
        parts["model"] = _from_file(Path(model), background, spec)
    elif model is not None:
        parts["model"] = _pack(model, background, spec)
    return parts


def _spec(name: str, description: str, options: dict[str, Any]) -> ModelSpec:
    """Checked here, since it steers the conversion."""
    own = {key: options.pop(key, None) for key in BackgroundOptions.__annotations__}
    background = given({**own, "name": options.pop("background_name", None)})
    spec = {**options, "name": name, "background": {**background, "description": description}}
    return validate(ModelSpec, orjson.loads(json_bytes(spec)))


def _from_file(path: Path, background: Any, spec: ModelSpec) -> bytes:
    data = b"" if (path / "MLmodel").is_file() else path.read_bytes()
    if path.is_dir() or is_pickle(data) or is_torch_archive(data):
        with _importing_beside(path):
            return _pack(_unpickle(data, path), background, spec)
    if format_of(data) != "skops":
        return data

    from whyphi.models.building import refusing
    from whyphi.models.package import skops

    with refusing(f"{path} can't be loaded"):
        try:
            skops.check_version(data, NO_LIMIT_MB)
            fitted = skops.load(data, NO_LIMIT_MB)
        except ModelRefused:
            # The server may have its scikit-learn, and confines any code. Here it would not be.
            return data
    return _pack(fitted, background, spec)


@contextmanager
def _importing_beside(path: Path) -> Iterator[None]:
    """A pickle names its owner's modules, and a command's `sys.path` has neither of these."""
    folders = [str(path.resolve().parent), str(Path.cwd())]
    sys.path += folders
    try:
        yield
    finally:
        for folder in folders:
            del sys.path[-1 - sys.path[::-1].index(folder)]


def _load(data: bytes, path: Path) -> Any:
    if path.is_dir():
        # A library's own model has probabilities and may have a closed form. A pyfunc has neither.
        flavors = import_module("mlflow.models").Model.load(str(path)).flavors
        flavor = next((each for each in _MLFLOW_FLAVORS if each in flavors), "pyfunc")
        return import_module(f"mlflow.{flavor}").load_model(str(path))
    if is_torch_archive(data):
        return import_module("torch").load(io.BytesIO(data), "cpu", weights_only=False)
    return import_module("joblib").load(io.BytesIO(data))


def _unpickle(data: bytes, path: Path) -> Any:
    from sklearn.exceptions import InconsistentVersionWarning

    failure = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fitted = _load(data, path)
        except Exception as error:  # a pickle runs its own code, which may raise anything
            failure = error
    for each in caught:
        if isinstance(each.message, InconsistentVersionWarning):
            _refuse_another_minor_version(each.message, path)
    if isinstance(failure, AttributeError) and "__main__" in str(failure):
        raise ModelRefused(
            f"{path} names code from the script or notebook that saved it, and doesn't hold that "
            f"code ({failure}). Save it there with `cloudpickle.dump`, which does."
        ) from failure
    if failure is not None:
        raise ModelRefused(
            f"{path} can't be opened ({type(failure).__name__}: {failure}). Check that it is "
            "whole, and that the libraries and code that made it can be imported here."
        ) from failure
    return fitted


def _refuse_another_minor_version(warning: Any, path: Path) -> None:
    """The predictions that go along as a check would be this version's, and prove nothing."""
    theirs, ours = str(warning.original_sklearn_version), warning.current_sklearn_version
    if theirs.split(".")[:2] != ours.split(".")[:2]:
        raise ModelRefused(
            f"{path} was saved by scikit-learn {theirs}, and this is {ours}, where it could "
            "predict something else unnoticed. Register it from the environment that trained it."
        )


def _pack(fitted: Any, background: Any, spec: ModelSpec) -> bytes:
    from whyphi.models.package import pack

    table = as_table(background)  # not from its file, which has lost a frame's own dtypes
    if spec.background.weight_column is not None:
        table = table.without(spec.background.weight_column)
    return pack(fitted, table, spec)
