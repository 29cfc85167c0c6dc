"""Walks the objects that a fitted model is made of."""

from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

_PLAIN = (str, bytes, int, float, type(None), np.generic)


def objects_in(root: Any, enter: Callable[[Any], bool] = lambda each: True) -> Iterator[Any]:
    """`root` and all that it refers to, once each, but nothing inside what `enter` rejects."""
    seen = {id(root): root}
    waiting = [root]
    while waiting:
        each = waiting.pop()
        yield each
        for part in _parts(each) if each is root or enter(each) else ():
            if not isinstance(part, _PLAIN) and id(part) not in seen:
                seen[id(part)] = part
                waiting.append(part)


def _parts(each: Any) -> list[Any]:
    if isinstance(each, type | FunctionType | ModuleType):
        return []
    parts = list(getattr(each, "__dict__", {}).values())
    if isinstance(each, dict):
        parts += each.values()
    elif isinstance(each, list | tuple | set):
        parts += each
    elif isinstance(each, np.ndarray) and each.dtype == object:
        parts += list(each.flat)
    elif isinstance(each, partial):
        parts += [each.func, each.args, each.keywords]
    return parts
