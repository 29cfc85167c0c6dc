"""Stores heads, encoders and links as JSON and plain arrays, guided by their annotations.

A form is stored under the names of its class and its fields, so those names are part of the
format: add new ones, with a default for any new field, and never rename one.
"""

import math
from collections.abc import Mapping
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from whyphi.models import encoders
from whyphi.models.links import Link
from whyphi.models.model import OffsetForest
from whyphi.models.sums import Curve, Member, Sum
from whyphi.shapley.forest import Forest
from whyphi.shapley.forms import Layer, Linear, Network, RbfMachine

PortableHead = Forest | OffsetForest | Linear | Network | RbfMachine | Sum

_ENCODING: list[Any] = [
    each
    for each in vars(encoders).values()
    if hasattr(each, "_fields") and each.__module__.startswith(encoders.__name__)
]
FORMS: dict[str, Any] = {
    form.__name__: form
    for form in (*get_args(PortableHead), Layer, Link, Member, Curve, *_ENCODING)
}


def dump(value: Any, kind: Any, members: dict[str, bytes]) -> Any:
    """JSON for `value`, which is annotated as `kind`. Its arrays are added to `members`."""
    if hasattr(value, "_fields") and FORMS.get(type(value).__name__) is type(value):
        fields = _field_kinds(type(value).__name__).items()
        stored = {name: dump(getattr(value, name), each, members) for name, each in fields}
        return {"form": type(value).__name__, "fields": stored}
    if get_origin(kind) is tuple:
        return [dump(item, get_args(kind)[0], members) for item in value]
    if (dtype := _dtype_of(kind)) is not None:
        name = f"arrays/{len(members)}"
        members[name] = np.asarray(value).astype(dtype, casting="same_kind").tobytes()
        return {"file": name, "dtype": dtype.str, "shape": list(np.shape(value))}
    if kind is float:
        return repr(float(value))  # as text, since JSON has no NaN or infinity
    if kind in (int, bool, str):
        return kind(value)
    if get_origin(kind) is Literal:
        return value
    raise TypeError(f"{type(value).__name__} has no stored form")


def load(stored: Any, kind: Any, members: Mapping[str, bytes]) -> Any:
    """The inverse of `dump`. Raises `ValueError`, `TypeError` or `KeyError` if it doesn't fit."""
    if get_origin(kind) is tuple:
        return tuple(load(item, get_args(kind)[0], members) for item in stored)
    if (dtype := _dtype_of(kind)) is not None:
        if stored["dtype"] != dtype.str:
            raise ValueError(f"an array holds {stored['dtype']} where {dtype.str} belongs")
        return _array(members[stored["file"]], dtype, stored["shape"])
    if kind is float:
        return float(stored)
    if kind in (int, bool, str) or get_origin(kind) is Literal:
        if type(stored) is not kind and stored not in get_args(kind):
            raise ValueError(f"{stored!r} is not a valid setting")
        return stored
    form: Any = FORMS.get(stored["form"])
    if form not in _forms_of(kind):
        raise ValueError(f"the form {stored['form']!r} is unknown here, or out of place")
    kinds = _field_kinds(form.__name__)
    return form(
        **{name: load(each, kinds[name], members) for name, each in stored["fields"].items()}
    )


def _array(content: bytes, dtype: np.dtype[Any], shape: list[int]) -> NDArray[Any]:
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(content):
        raise ValueError(f"an array of shape {shape} doesn't fit its {len(content)} bytes")
    if dtype == np.bool_:
        return np.frombuffer(content, np.uint8).reshape(shape).astype(np.bool_)
    # The copy is writable and aligned, as the kernels need.
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="))


def _forms_of(kind: Any) -> list[Any]:
    if kind is encoders.Step:
        return [form for form in _ENCODING if hasattr(form, "apply")]
    return list(get_args(kind)) if get_origin(kind) in (Union, UnionType) else [kind]


def _dtype_of(kind: Any) -> np.dtype[Any] | None:
    """The little-endian dtype of an annotation such as `NDArray[np.int32]`."""
    if get_origin(kind) is not get_origin(NDArray[np.float64]):
        return None
    element = get_args(kind)[-1]
    dtype: np.dtype[Any] = np.dtype((get_args(element) or (element,))[0])
    return dtype.newbyteorder("<")


@cache
def _field_kinds(name: str) -> dict[str, Any]:
    return get_type_hints(FORMS[name])
