"""A model, made ready for the server on its owner's side. Only here is a pickle ever opened."""

import io
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orjson

from whyphi.client.encoding import json_bytes, table_file
from whyphi.client.options import BackgroundOptions, given
from whyphi.models.formats import NO_LIMIT_MB, format_of, is_pickle
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.errors import ModelRefused, invalid_field
from whyphi.schemas.specs import ModelSpec
from whyphi.schemas.validation import validate
from whyphi.tables.table import as_table


def registration_parts(
    name: str, model: Any, background: Any, description: str, options: Mapping[str, Any]
) -> dict[str, bytes]:
    """The parts of `POST /models`."""
    spec = _spec(name, description, given(options))
    if (model is None) == (spec.remote is None):
        raise invalid_field("model", "Give either a model or `remote`.")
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
    data = path.read_bytes()
    if is_pickle(data):
        return _pack(_unpickle(data, path), background, spec)
    if format_of(data) != "skops":
        return data

    from whyphi.models.building import refusing
    from whyphi.models.package import skops

    policy = ModelPolicy(max_unpacked_mb=NO_LIMIT_MB)
    with refusing(f"{path} can't be loaded"):
        try:
            skops.check_version(data, policy)
            fitted = skops.load(data, policy)
        except ModelRefused:
            # The server may have its scikit-learn, or trust its types. Here they could run code.
            return data
    return _pack(fitted, background, spec)


def _unpickle(data: bytes, path: Path) -> Any:
    import joblib
    from sklearn.exceptions import InconsistentVersionWarning

    failure = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fitted = joblib.load(io.BytesIO(data))
        except Exception as error:  # a pickle runs its own code, which may raise anything
            failure = error
    for each in caught:
        if isinstance(each.message, InconsistentVersionWarning):
            _refuse_another_minor_version(each.message, path)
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
